"""Dropout and drop path, with the residual that follows them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import linen as nn

from narrowgauge import _arguments, _specs
from narrowgauge.jax import _mesh
from narrowgauge.jax._call import Call
from narrowgauge.jax._operands import Operands


class Dropout(NamedTuple):
    rate: float
    key: jax.Array
    shared_axes: tuple[int, ...] = ()  # The mask is the same along these.
    path_rate: float = 0.0
    sequence_first: bool = False
    split: _mesh.Split = ()  # Of the array, if it is a device's share. Each share draws its own mask.

    @property
    def of_samples(self) -> _mesh.Split:
        """The part of `split` that tells samples apart."""
        return self.split[1:2] if self.sequence_first else self.split[:1]

    @property
    def is_one_kernel(self) -> bool:
        """Not if a draw is shared along some axes, or by several devices."""
        return not (
            self.shared_axes or (self.path_rate and _mesh.axes_in(self.split) != _mesh.axes_in(self.of_samples))
        )

    def own_key(self) -> jax.Array:
        return _mesh.own_key(self.key, _mesh.axes_in(self.split))

    def describe(self, call: Operands) -> _specs.Dropout:
        state = call.add_random_state("the dropout's key", self.own_key())
        return _specs.Dropout(self.rate, state, self.path_rate, self.sequence_first)


def checked_axes(op: str, name: str, axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """Counted from the front, in order."""
    if not isinstance(axes, tuple | list) or not all(axis in range(-rank, rank) for axis in axes):
        raise ValueError(f"{op}: {name} is {axes!r}. Pass a tuple of axes, from {-rank} to {rank - 1}.")
    return tuple(sorted({axis % rank for axis in axes}))


def draw(
    module: nn.Module,
    stream: str,
    deterministic: bool,
    rate: float,
    shared_axes: tuple[int, ...] = (),
    path_rate: float = 0.0,
    sequence_first: bool = False,
) -> Dropout | None:
    """None if nothing is dropped. Otherwise it has the next key of `stream`."""
    op = type(module).__name__
    if isinstance(deterministic, jax.core.Tracer):
        raise TypeError(f"{op}: deterministic is traced. Pass a bool, as a static argument of jit or remat.")
    if deterministic or not (rate or path_rate):
        return None
    if not (module.has_rng(stream) or module.has_rng("params")):
        raise ValueError(
            f"{op}: the dropout rate is {_arguments.show(rate or path_rate)}, but rngs has no {stream!r}. Pass "
            f"rngs={{{stream!r}: key}} to apply, or deterministic=True."
        )
    return Dropout(rate, module.make_rng(stream), shared_axes if rate else (), path_rate, sequence_first)


def apply(
    op: str, x: jax.Array, dropout: Dropout | None, residual: jax.Array | None = None, bias: jax.Array | None = None
) -> jax.Array:
    """`dropout(x + bias) + residual`."""
    if dropout and not dropout.is_one_kernel:
        key, path_key = jax.random.split(dropout.key)
        of_elements = dropout._replace(key=key, path_rate=0.0)
        if dropout.shared_axes:
            x, bias = _with_shared_mask(op, apply(op, x, None, None, bias), of_elements), None
        elif dropout.rate:
            x, bias = apply(op, x, of_elements, None, bias), None
        path_key = _mesh.own_key(path_key, _mesh.axes_in(dropout.of_samples))
        dropout = Dropout(0.0, path_key, (), dropout.path_rate, dropout.sequence_first) if dropout.path_rate else None
    if dropout is None and residual is None and bias is None:
        return x
    call = Call(op)
    slot, spec = call.add("the input", x), dropout.describe(call) if dropout else None
    added = call.add_optional("bias", bias), call.add_optional("the residual", residual)
    return call(_specs.BiasDropoutAddPass(slot, added[0], spec, added[1]))[0]


def _with_shared_mask(op: str, x: jax.Array, dropout: Dropout) -> jax.Array:
    """It is drop path, of samples that each hold the elements which share a draw."""
    own = [axis for axis in range(x.ndim) if axis not in dropout.shared_axes]
    order = [*own, *dropout.shared_axes]
    moved = x.transpose(order)
    samples = moved.reshape(math.prod(moved.shape[: len(own)]), 1, math.prod(moved.shape[len(own) :]))
    key = _mesh.own_key(dropout.key, _mesh.axes_in(axes for axis, axes in enumerate(dropout.split) if axis in own))
    dropped = apply(op, samples, Dropout(0.0, key, path_rate=dropout.rate))
    return dropped.reshape(moved.shape).transpose(np.argsort(order).tolist())
