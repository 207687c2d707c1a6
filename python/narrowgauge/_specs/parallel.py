"""The ranks that share a pass's tensors. See src/layers/sharding.h and src/bindings/parallel_specs.cpp."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Ranks(NamedTuple):
    size: int
    rank: int
    # Takes a collective's name; its vectors, which are None if empty, as is the first if it works in place; the rank at
    # its root, or the one to send to; the one to receive from; and a key for `wait`, or None to wait at once.
    start: Callable[[str, Any, Any, int, int, int | None], None]
    wait: Callable[[int], None]
    # Takes the op, a tensor's name, the index of its GPU or -1, and its shape.
    compare: Callable[[str, str, int, Sequence[int]], None]
    sums_products: bool = True  # Otherwise each rank returns its terms, and the framework sums them.


class Sharding(NamedTuple):
    ranks: Ranks
    mode: str  # "column" or "row"
    sequence: bool
    forward_pieces: int = 0
    backward_pieces: int = 0


class Context(NamedTuple):
    """See src/layers/context.h. The first level that is present compares the shapes of all ranks."""

    heads: Ranks | None
    keys: Ranks | None
    gathers: bool


class AlibiSlopesPass(NamedTuple):
    """The default slopes of all ranks' heads. Its one tensor only names the device."""

    heads: int
