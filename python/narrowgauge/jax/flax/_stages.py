"""What a module computes, as values that hold its arrays. _passes.py runs them.

A module takes the stages of its children and does not call them, which is how a whole layer becomes one pass.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import linen as nn

from narrowgauge import _arguments, _specs
from narrowgauge.jax import activation
from narrowgauge.jax._cuts import Cut
from narrowgauge.jax._mesh import Axes
from narrowgauge.jax.flax._attention_stage import Attention
from narrowgauge.jax.flax._dropout import Dropout
from narrowgauge.jax.quantize import QuantizerSet

# The output, and that of the norm if a block asks for it. Without a norm, that is the block's input.
Outputs = tuple[jax.Array, jax.Array | None]


class Norm(NamedTuple):
    gamma: jax.Array
    beta: jax.Array | None
    norm_type: str
    zero_centered_gamma: bool
    epsilon: float


class Adapter(NamedTuple):
    """LoRA for each of the `count` matrices that lie side by side in a kernel."""

    down: jax.Array  # [inputs, count * rank]
    up: jax.Array  # [count, rank, outputs of each]
    factor: float


class Weights(NamedTuple):
    kernel: jax.Array  # [inputs, *features]
    bias: jax.Array | None  # [*features]
    adapter: Adapter | None
    kernel_axes: Axes


class Product(NamedTuple):
    """Its parts are quantized as one matrix, and their outputs lie side by side in one axis."""

    parts: tuple[Weights, ...]
    quantizer_set: QuantizerSet
    input_axes: Axes

    @property
    def is_adapted(self) -> bool:
        return self.parts[0].adapter is not None

    @property
    def measures(self) -> bool:
        """Whether devices join its amaxes before it runs, so that it is a pass of its own."""
        return bool(self.quantizer_set.amax_axes)

    def beside(self, *parts: Weights) -> Self:
        return self._replace(parts=self.parts + parts)


Function = str | Callable[[jax.Array], jax.Array]


class Activation(NamedTuple):
    """The product of each function on its own share of the last axis."""

    functions: tuple[Function, ...]
    params: Mapping[str, float] | None
    spec: _specs.Activation | None  # Unless the functions are ones that no kernel has.

    @classmethod
    def checked(cls, op: str, name: str, given: Sequence[Function], params: Mapping[str, float] | None) -> Self:
        if not isinstance(given, tuple | list) or not given:
            raise ValueError(f"{op}: {name} is {given!r}. Pass a tuple, such as ('gelu',) or ('silu', 'linear').")
        functions = tuple(each.lower() if isinstance(each, str) else each for each in given)
        # In Transformer Engine's checkpoints the activated half comes first, whichever is named first.
        for order in (functions, functions[::-1]):
            if order in activation._NAMES:
                return cls(order, params, activation._describe(op, order, params))
        if params or not all(callable(_resolved(each)) for each in functions):
            _arguments.choose(op, name, functions, activation._NAMES)
        return cls(functions, None, None)

    def __call__(self, x: jax.Array) -> jax.Array:
        count = len(self.functions)
        if self.spec:
            names: Any = self.functions
            return activation.activation(
                x.reshape(*x.shape[:-1], count, x.shape[-1] // count), names, None, self.params
            )
        factors = [_resolved(each)(own) for each, own in zip(self.functions, jnp.split(x, count, -1), strict=True)]
        product: jax.Array = functools.reduce(operator.mul, factors)
        return product.astype(x.dtype)


def _resolved(function: Function) -> Any:
    if function == "linear":
        return lambda x: x
    return getattr(nn.activation, function, None) if isinstance(function, str) else function


class Block(NamedTuple):
    """The shape of src/layers/block.h, which lacks only `inner_dropout`:

    [norm] -> product -> [middle -> [inner dropout] -> product] -> [dropout] -> [+ input]
    """

    products: tuple[Product, ...]  # Cross-attention has three: of queries, of keys and values, and of the output.
    norm: Norm | None = None
    input_axes: Axes = None
    return_norm_output: bool = False
    middle: Activation | Attention | None = None
    inner_dropout: Dropout | None = None
    dropout: Dropout | None = None
    residual: bool = False
    residual_after_norm: bool = False
    sequence_first: bool = False  # For an input that has no logical axes.
    cut: Cut | None = None  # Where it is a device's share.

    @property
    def has_collectives(self) -> bool:
        cut = self.cut
        return bool(cut and (cut.rows or cut.gathers or (cut.columns and self.return_norm_output)))

    @property
    def is_native(self) -> bool:
        """Whether a block of C++ holds all of it."""
        return not (
            self.has_collectives
            or any(product.is_adapted or product.measures for product in self.products)
            or (isinstance(self.middle, Activation) and self.middle.spec is None)
            or (isinstance(self.middle, Attention) and self.middle.context)
            or self.inner_dropout
            or (self.dropout and not self.dropout.is_one_kernel)
        )
