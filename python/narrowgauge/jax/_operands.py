"""The arrays of a pass, and the slots through which its description names them."""

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from narrowgauge import _arguments
from narrowgauge._specs import Slot


class Role(enum.Enum):
    INPUT = enum.auto()  # It is read, and may have a gradient.
    CONSTANT = enum.auto()
    STAND_IN = enum.auto()  # It gives a shape and a dtype and may have a gradient, but is not read.
    RANDOM_STATE = enum.auto()  # Four words that are read as two of 64 bits, which JAX's arrays seldom have.
    STATE = enum.auto()  # It is read and written, and its new value is returned.
    GAUGE = enum.auto()  # It is raised to a maximum, and its new value is its gradient.


class View(NamedTuple):
    """One slot, as src/bindings/xla_plans.cpp reads it."""

    name: str
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]
    operand: int
    offset: int = 0


class Operand(NamedTuple):
    """How a pass sees an array. Neither option copies it."""

    name: str
    role: Role
    axes: tuple[int, ...] | None = None  # It is transposed by these,
    unstacked: bool = False  # and then each entry of its first axis is a slot.
    derive: Callable[[jax.Array], jax.Array] | None = None  # A backward pass's may follow from its first gradient.

    @property
    def is_written(self) -> bool:
        return self.role in (Role.STATE, Role.GAUGE)

    @property
    def is_differentiable(self) -> bool:
        return self.role in (Role.INPUT, Role.STAND_IN)

    def views(self, array: jax.Array, index: int) -> list[View]:
        """The slots of the array, which is the call's operand `index`."""
        if self.role is Role.RANDOM_STATE:
            return [View(self.name, "int64", [2], [1], index)]
        if self.role is Role.STAND_IN:
            return [View(self.name, array.dtype.name, array.shape, [0] * array.ndim, index)]
        axes = self.axes or range(array.ndim)
        shape = [array.shape[axis] for axis in axes]
        strides = [math.prod(array.shape[axis + 1 :]) for axis in axes]
        if not self.unstacked:
            return [View(self.name, array.dtype.name, shape, strides, index)]
        step = strides[0] * array.dtype.itemsize
        return [View(self.name, array.dtype.name, shape[1:], strides[1:], index, i * step) for i in range(shape[0])]


def views_of(operands: Sequence[Operand], arrays: Sequence[jax.Array], first: int = 0) -> list[View]:
    each = map(Operand.views, operands, arrays, itertools.count(first))
    return list(itertools.chain.from_iterable(each))


def as_array(op: str, name: str, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        raise TypeError(f"{op}: {name} is of type {type(value).__name__}. Pass a jax.Array.")
    if any(map(jax.export.is_symbolic_dim, value.shape)):
        raise NotImplementedError(f"{op}: {name} has the symbolic shape {value.shape}. Export for fixed shapes.")
    return jnp.asarray(value)


def key_words(op: str, name: str, key: Any) -> jax.Array:
    is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    words: jax.Array = jax.random.key_data(key) if is_typed else key
    if getattr(words, "dtype", None) != jnp.uint32 or words.shape not in ((2,), (4,)):
        raise TypeError(f"{op}: {name} is {_arguments.show(key)}. Pass one key from jax.random.key.")
    return words


class Operands:
    """Collects the arrays of one direction of a pass."""

    def __init__(self, op: str) -> None:
        self.op = op
        self.operands: list[Operand] = []
        self.arrays: list[jax.Array] = []
        self._slots = 0

    def _add(self, operand: Operand, value: Any) -> tuple[Slot, ...]:
        array = as_array(self.op, operand.name, value)
        first = self._slots
        self._slots += len(operand.views(array, 0))
        self.operands.append(operand)
        self.arrays.append(array)
        return tuple(range(first, self._slots))

    def add(self, name: str, array: Any, axes: tuple[int, ...] | None = None, role: Role = Role.INPUT) -> Slot:
        """The slot of `array.transpose(axes)`."""
        return self._add(Operand(name, role, axes), array)[0]

    def add_optional(
        self, name: str, array: Any, axes: tuple[int, ...] | None = None, role: Role = Role.INPUT
    ) -> Slot | None:
        return None if array is None else self.add(name, array, axes, role)

    def add_constant(self, name: str, array: Any) -> Slot:
        return self.add(name, array, role=Role.CONSTANT)

    def add_derived(self, name: str, like: jax.Array, derive: Callable[[jax.Array], jax.Array]) -> Slot:
        return self._add(Operand(name, Role.CONSTANT, derive=derive), like)[0]

    def add_unstacked(self, name: str, array: Any, axes: tuple[int, ...] | None = None) -> tuple[Slot, ...]:
        """A slot for each entry of the first axis of `array.transpose(axes)`."""
        return self._add(Operand(name, Role.INPUT, axes, True), array)

    def add_random_state(self, name: str, key: Any) -> Slot:
        """`key` is one of JAX's, typed or raw. Equal keys draw equal noise."""
        words = key_words(self.op, name, key)
        return self.add(name, jnp.pad(words, (0, 4 - words.size)), role=Role.RANDOM_STATE)
