"""Refuses to differentiate a delayed-scaling state where JAX would add its next values, as it adds gradients."""

import functools
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
from jax.extend.core import take_current_trace

from narrowgauge.jax import _manual

Tree = TypeVar("Tree")

_LOOPS = frozenset(("scan", "fori_loop"))
_BRANCHES = frozenset(("cond", "switch"))
_SUMMED = "JAX would add its next values, since they are its gradient"


@dataclass(eq=False)
class _Use:
    """A state in one call. Sharing one is harmless until it is differentiated, so the backward pass raises."""

    op: str
    fault: str | None = None
    differentiated: set["_Use"] = field(default_factory=set)  # Among the uses of its state.


_differentiated: dict[int, set[_Use]] = {}  # By the identity of a living tracer.


def _entered_since(tracer: Any) -> set[Any]:
    """The transformations whose functions close over the tracer. JAX's traces are private, so they may not say."""
    entered = set()
    with take_current_trace() as innermost:
        trace: Any = innermost
        while trace is not None and trace is not getattr(tracer, "_trace", None):
            entered.add(getattr(getattr(getattr(trace, "frame", None), "debug_info", None), "traced_for", None))
            trace = getattr(trace, "parent_trace", None)
    return set() if trace is None else entered


def _use(op: str, scale: jax.Array) -> _Use:
    if not _manual.tracks_variation():
        return _Use(
            op,
            "is differentiated in a shard_map with check_vma=False, or a pmap, where devices cannot join their amaxes. "
            "Use shard_map with check_vma=True",
        )
    entered = _entered_since(scale)
    if entered & _LOOPS:
        return _Use(op, f"is shared by the steps of a scan, and {_SUMMED}. Scan over a stack of states")
    if entered & _BRANCHES:  # Only one of them runs.
        return _Use(op)
    if id(scale) not in _differentiated:
        _differentiated[id(scale)] = set()
        weakref.finalize(scale, _differentiated.pop, id(scale))
    return _Use(op, None, _differentiated[id(scale)])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _guard(use: _Use, scale: jax.Array) -> jax.Array:
    return scale


def _guard_backward(use: _Use, _: None, gradient: Any) -> tuple[Any]:
    if isinstance(gradient, jax.custom_derivatives.SymbolicZero):
        return (None,)
    use.differentiated.add(use)
    if use.fault or len(use.differentiated) > 1:
        shared = f"is shared with another product, and {_SUMMED}. Give each a quantizer set, or a module, of its own"
        raise ValueError(f"{use.op}: delayed scaling's state {use.fault or shared}, or use a recipe without state.")
    return (gradient,)


_guard.defvjp(lambda use, scale: (scale.value, None), _guard_backward, symbolic_zeros=True)


def _is_quantizer(node: object) -> bool:
    return hasattr(node, "amax_history")  # The class's module imports this one.


def guarded(op: str, tree: Tree) -> Tree:
    """`tree`, whose quantizers count as used by one call."""

    def guard(leaf: Any) -> Any:
        if not (_is_quantizer(leaf) and isinstance(leaf.scale, jax.core.Tracer)):
            return leaf
        return replace(leaf, scale=_guard(_use(op, leaf.scale), leaf.scale))

    result: Tree = jax.tree.map(guard, tree, is_leaf=_is_quantizer)
    return result
