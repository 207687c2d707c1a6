"""What a traced graph holds of a pass. It has no shapes, so one outline serves every batch and length.

The operator that is given an outline also takes tensors, `numbers` for the integers in it that are known only when
the graph runs, and the `sizes` of everything that it returns.
"""

from typing import Any, NamedTuple

from narrowgauge._specs import BackwardPass, Slot


class Number(NamedTuple):
    """Stands for one of the operator's `numbers`."""

    position: int


class PowerOfTwo(NamedTuple):
    """Stands for the least power of two that is not below `least`, or for 0."""

    least: Any


class Local(NamedTuple):
    """Stands for an object of the process that traced the graph."""

    position: int


class Member(NamedTuple):
    """Stands for a module within the one that is called."""

    path: tuple[str, ...]


class Layout(NamedTuple):
    dtype: str
    rank: int
    order: tuple[int, ...] | None = None  # The axes from the outermost in memory, unless it is contiguous.
    hollow: bool = False  # All its strides are 0.


class Part(NamedTuple):
    tensor: int
    first_row: int
    rows: int


class Gradient(NamedTuple):
    """That of one of the operator's tensors; or, if it has a `shape`, those of several, stacked."""

    layout: Layout
    parts: tuple[Part, ...]
    shape: tuple[int, ...] | None = None


class Fixed(NamedTuple):
    """A tensor of a graph that has no symbolic size."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Arena(NamedTuple):
    """Lets the graph hold all that a pass saves, and a backward operator find its forward plan without help."""

    given: tuple[Fixed, ...]
    saved: tuple[Fixed, ...]  # What the pass keeps that is no output otherwise. These follow the outputs.


class Differentiation(NamedTuple):
    wanted: tuple[int, ...]  # The tensors that require gradients. Some may get theirs elsewhere, as in `main_grad`.
    kept: tuple[int, ...]  # What backward reads, among the tensors and then the outputs.
    gradients: tuple[Gradient, ...]
    outlives_backward: bool = False  # Delayed weight gradients read the backward pass's tensors later.
    arena: Arena | None = None


class WholePass(NamedTuple):
    """A pass that needs nothing but the operator's tensors, which are its slots."""

    spec: Any
    backward: BackwardPass | None  # None if that would need state.
    scratch: tuple[Slot, ...] = ()  # It would record something in these, which is dropped.
    written: Slot | None = None


class ModuleCall(NamedTuple):
    """A pass that its module describes when the graph runs. The operator's tensors are its inputs and parameters."""

    parameters: tuple[tuple[tuple[str, ...], str], ...]  # The path to each one's module, and its name there.
    mode: Any
    dtype: str | None  # That of the framework's autocast.
    grad_enabled: bool
    is_first_microbatch: bool | None
    options: tuple[Any, ...]
    part: int
    has_members: bool = False  # Among its options.


class Outline(NamedTuple):
    op: str
    names: tuple[str, ...]
    work: WholePass | ModuleCall
    outputs: tuple[Layout, ...] = ()
    results: int = 0  # The other outputs are reports, which have no gradient.
    differentiation: Differentiation | None = None
