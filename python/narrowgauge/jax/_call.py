"""Turns the description of a pass and its arrays into a differentiable call.

call = Call("softmax")
(y,) = call(SoftmaxPass(call.add("logits", x), 1.0, None, None, None))
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from narrowgauge import _specs
from narrowgauge.jax import _manual, _mesh
from narrowgauge.jax._operands import Operand, Operands, Role, views_of
from narrowgauge.jax._request import Request, gpu_for

Arrays = Sequence[jax.Array]


class Call(Operands):
    """One call of a pass. Its first array decides the device."""

    def __init__(self, op: str, checkpoint_name: str | None = None) -> None:
        """`checkpoint_name` lets a policy of `jax.checkpoint` keep what the pass returns and saves."""
        super().__init__(op)
        self.checkpoint_names = [checkpoint_name]
        # What only the backward pass takes. Its incoming gradients are added when it runs.
        self.backward = Operands(op)
        self.backward_spec = _specs.BackwardPass((), ())
        self.backward_fault: str | None = None  # What is wrong with the arguments, should there be a backward pass.

    def __call__(self, spec: tuple[Any, ...]) -> list[jax.Array]:
        """The results; then the reports and the new value of each state, which have no gradient."""
        forward, backward = tuple(self.operands), tuple(self.backward.operands)
        gpu = gpu_for(self.op, self.arrays[0])
        described = _Pass(
            self.op,
            gpu,
            spec,
            forward,
            self.backward_spec,
            backward,
            self.backward_fault,
            tuple(dict.fromkeys(filter(None, self.checkpoint_names))),
        )
        arrays = list(map(_mesh.whole, self.arrays + self.backward.arrays))
        axes = _manual.varying_axes(*arrays)
        arrays = [
            array if operand.role is Role.GAUGE else _manual.vary(array, axes)
            for operand, array in zip(forward + backward, arrays, strict=True)
        ]
        results, others = _apply(described, arrays[: len(forward)], arrays[len(forward) :])
        return [*results, *map(jax.lax.stop_gradient, others)]


class _Pass(NamedTuple):
    op: str
    gpu: int | None
    spec: Any
    operands: tuple[Operand, ...]
    backward_spec: _specs.BackwardPass
    backward_operands: tuple[Operand, ...]
    backward_fault: str | None
    checkpoint_names: tuple[str, ...]

    def named(self, array: jax.Array) -> jax.Array:
        return functools.reduce(checkpoint_name, self.checkpoint_names, array)

    def request(self, arrays: Arrays, differentiated: Sequence[bool]) -> Request:
        views = views_of(self.operands, arrays)
        flags = [differentiated[view.operand] for view in views]
        return Request(self.gpu, self.spec, views, op=self.op, differentiated=flags)


class _Residuals(NamedTuple):
    """JAX remembers one structure for these, and which of them are arguments, however often it differentiates.

    So neither may depend on what wants a gradient. Compiling drops the arguments that backward does not read.
    """

    arrays: Arrays
    backward_arrays: Arrays
    written: Arrays  # By operand, like the next two. What is not needed is empty.
    differentiated: Arrays  # Empty arrays, of two axes for yes.
    produced: Arrays  # The outputs, and then the saved arena.


def _forward(described: _Pass, arrays: Arrays, differentiated: Sequence[bool]) -> tuple[Any, Arrays, Arrays]:
    """What is returned, and the residuals `written` and `produced`."""
    request = described.request(arrays, differentiated)
    outcome = request.run(described.operands, arrays)
    produced = [described.named(array) for array in (*outcome.outputs, outcome.saved)]
    nothing: Any = np.empty(0, np.uint8)
    written = [
        described.named(array) if operand.is_written else nothing
        for operand, array in zip(described.operands, outcome.operands, strict=True)
    ]
    returned = [request.outputs[index].restore(produced[index]) for index in request.returned]
    returned += [
        array for operand, array in zip(described.operands, written, strict=True) if operand.role is Role.STATE
    ]
    kept = [array if slot in request.kept_slots else nothing for slot, array in enumerate(produced, len(request.views))]
    return (returned[: request.result_count], returned[request.result_count :]), written, kept


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(described: _Pass, arrays: Arrays, backward_arrays: Arrays) -> Any:
    return _forward(described, arrays, [False] * len(arrays))[0]


def _apply_forward(
    described: _Pass, primals: Sequence[CustomVJPPrimal], backward_primals: Sequence[CustomVJPPrimal]
) -> tuple[Any, _Residuals]:
    arrays = [primal.value for primal in primals]
    differentiated = [
        primal.perturbed and operand.is_differentiable and jnp.issubdtype(primal.value.dtype, jnp.floating)
        for operand, primal in zip(described.operands, primals, strict=True)
    ]
    returned, written, produced = _forward(described, arrays, differentiated)
    marks: list[Any] = [np.empty((0, 0) if flag else 0, np.uint8) for flag in differentiated]
    return returned, _Residuals(arrays, [primal.value for primal in backward_primals], written, marks, produced)


def _apply_backward(described: _Pass, residuals: _Residuals, cotangents: Any) -> tuple[list[Any], list[Any]]:
    gradients: list[Any] = [None] * len(described.operands)
    backward_written = residuals.backward_arrays
    differentiated = [mark.ndim == 2 for mark in residuals.differentiated]
    if any(differentiated):
        gradients, backward_written = _backward(described, residuals, differentiated, cotangents[0])
    backward_gradients: list[Any] = [None] * len(described.backward_operands)
    for operands, before, after, found in (
        (described.operands, residuals.arrays, residuals.written, gradients),
        (described.backward_operands, residuals.backward_arrays, backward_written, backward_gradients),
    ):
        for index, operand in enumerate(operands):
            if operand.role is Role.GAUGE:
                found[index] = _reading(before[index], after[index])
    return gradients, backward_gradients


_apply.defvjp(_apply_forward, _apply_backward, symbolic_zeros=True)


def _backward(
    described: _Pass, residuals: _Residuals, differentiated: Sequence[bool], upstream: Sequence[Any]
) -> tuple[list[Any], Arrays]:
    """The gradient of each operand or None, and the backward pass's own operands as it leaves them."""
    if described.backward_fault:
        raise ValueError(described.backward_fault)
    earlier = described.request(residuals.arrays, differentiated)
    upstream = [jnp.zeros(each.shape, each.dtype) if isinstance(each, SymbolicZero) else each for each in upstream]
    operands = [*described.backward_operands, *[Operand("the incoming gradient", Role.CONSTANT)] * len(upstream)]
    given = [*residuals.backward_arrays, *upstream]
    arrays = [own.derive(upstream[0]) if own.derive else array for own, array in zip(operands, given, strict=True)]
    views = views_of(operands, arrays)
    spec = described.backward_spec._replace(gradients=tuple(range(len(views) - len(upstream), len(views))))

    sources = [
        after if operand.is_written else before
        for operand, before, after in zip(described.operands, residuals.arrays, residuals.written, strict=True)
    ]
    places = [(view.operand, view.offset) for view in earlier.views]
    places += [(index, 0) for index, _ in enumerate(residuals.produced, len(sources))]
    sources += residuals.produced
    taken = sorted({places[slot][0] for slot in earlier.kept_slots})
    kept = {
        slot: {"operand": len(arrays) + taken.index(places[slot][0]), "offset": places[slot][1]}
        for slot in earlier.kept_slots
    }
    request = Request(described.gpu, spec, views, earlier=earlier.text, kept=kept)
    outcome = request.run(operands, arrays, [sources[index] for index in taken])

    outputs = [output.restore(array) for output, array in zip(request.outputs, outcome.outputs, strict=True)]
    gradients: list[Any] = [None] * len(described.operands)
    for index, slots in itertools.groupby(range(len(earlier.views)), lambda slot: earlier.views[slot].operand):
        parts = [request.gradients[slot] for slot in slots if slot in request.gradients]
        if parts:
            gradients[index] = _gradient(described.operands[index], residuals.arrays[index], outputs, parts)
    return gradients, outcome.operands


def _gradient(operand: Operand, array: jax.Array, outputs: Arrays, parts: Sequence[Sequence[int]]) -> jax.Array:
    """Undoes the view that the pass had of `array`."""
    axes = operand.axes or tuple(range(array.ndim))
    shape = [array.shape[axis] for axis in axes]
    whole = outputs[parts[0][0]]
    if whole.size != array.size:
        whole = jnp.stack([outputs[at] if rows < 0 else outputs[at][first : first + rows] for at, first, rows in parts])
    gradient = whole.reshape(shape).transpose(np.argsort(axes).tolist()).astype(array.dtype)
    return _manual.vary(gradient, _manual.varying_axes(array))


def _reading(before: jax.Array, after: jax.Array) -> jax.Array:
    """The largest value among the shards and mapped examples that share a gauge. JAX would take their sum."""
    if shared := _manual.varying_axes(after) - _manual.varying_axes(before):
        after = jax.lax.pmax(after, _manual.in_order(shared))
    reading: jax.Array = _largest_if_shared(before, after)
    return reading


@jax.custom_batching.custom_vmap
def _largest_if_shared(before: jax.Array, after: jax.Array) -> jax.Array:
    return after


@_largest_if_shared.def_vmap
def _over_examples(size: int, mapped: Sequence[bool], before: jax.Array, after: jax.Array) -> tuple[jax.Array, bool]:
    if mapped[0]:
        return _largest_if_shared(before, jnp.broadcast_to(after, before.shape)), True
    return _largest_if_shared(before, after.max(0, initial=0) if mapped[1] else after), False
