"""How one tensor is quantized."""

import enum
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp

from narrowgauge import _arguments, _specs
from narrowgauge._specs.tensor import StorePass
from narrowgauge.jax._call import Call
from narrowgauge.jax._operands import as_array
from narrowgauge.jax.quantize._tensors import Lines, ScaledTensor, matrix_shape
from narrowgauge.recipe import DelayedScaling, Recipe


class ScalingMode(enum.Enum):
    """Each value is the kind of scaling, and whether its blocks are square."""

    NO_SCALING = "none", False
    DELAYED_TENSOR_SCALING = "delayed", False
    CURRENT_TENSOR_SCALING = "current", False
    BLOCK_1D_SCALING = "block", False
    BLOCK_2D_SCALING = "block", True
    MXFP8_1D_SCALING = "mxfp8", False
    NVFP4_1D_SCALING = "nvfp4", False
    NVFP4_2D_SCALING = "nvfp4", True


def usable_scale(scale: jax.Array) -> jax.Array:
    """A state that no gradient reached has zeros for its next value, and so starts over."""
    return jnp.where(scale == 0, 1, scale)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantizer:
    """A pytree whose leaves are its state. Under delayed scaling, its gradient is its next state."""

    spec: _specs.Quantizer = field(metadata={"static": True})
    delayed: DelayedScaling | None = field(default=None, metadata={"static": True})
    scale: jax.Array | None = None  # [1], or [groups].
    amax_history: jax.Array | None = None  # [length], or [length, groups].
    key: jax.Array | None = None  # For stochastic rounding.
    # For a policy of `jax.checkpoint`: the name of what a pass that uses this quantizer returns and saves.
    checkpoint_name: str | None = field(default=None, metadata={"static": True})

    @classmethod
    def _new(cls, spec: _specs.Quantizer, recipe: Recipe | None, groups: int | None = None, key: Any = None) -> Self:
        if not isinstance(recipe, DelayedScaling):
            return cls(spec, key=key if spec.stochastic else None)
        shape = (recipe.amax_history_len,) if groups is None else (recipe.amax_history_len, groups)
        return cls(spec, recipe, jnp.ones(groups or 1, jnp.float32), jnp.zeros(shape, jnp.float32))

    @property
    def scaling_mode(self) -> ScalingMode:
        return ScalingMode((self.spec.scaling, self.spec.square))

    @property
    def q_dtype(self) -> Any:
        return jnp.dtype(self.spec.format)

    def _add_scale(self, call: Call) -> _specs.Slot | None:
        return None if self.scale is None else call.add_constant("scale", usable_scale(self.scale))

    def quantize(
        self,
        x: jax.Array,
        is_rowwise: bool = True,
        is_colwise: bool = True,
        dq_dtype: Any = None,
        flatten_axis: int = -1,
    ) -> ScaledTensor:
        """Codes for products over the last axes, the first, or both. Delayed scaling's state is only read."""
        op = "Quantizer.quantize"
        x, call = as_array(op, "the input", x), Call(op, self.checkpoint_name)
        if not (is_rowwise or is_colwise):
            raise ValueError(f"{op}: is_rowwise and is_colwise are both False. Set one.")
        _arguments.choose(op, "flatten_axis", flatten_axis, range(-x.ndim, x.ndim))
        spec = StorePass(
            call.add_constant("the input", x.reshape(matrix_shape(x.shape, flatten_axis))),
            self.spec,
            self._add_scale(call),
            None,
            call.add_random_state("the quantizer's key", self.key) if self.spec.stochastic else None,
            bool(is_rowwise),
            bool(is_colwise),
        )
        results = map(jax.lax.stop_gradient, call(spec))
        rowwise = Lines.take(results, self.spec) if spec.rowwise else None
        columnwise = Lines.take(results, self.spec) if spec.columnwise else None
        dtype = jnp.dtype(dq_dtype or x.dtype)
        return ScaledTensor(self.spec, x.shape, flatten_axis, dtype, rowwise, columnwise, next(results, None))


def checked_quantizer(op: str, quantizer: object) -> Quantizer:
    if not isinstance(quantizer, Quantizer):
        raise TypeError(
            f"{op}: quantizer is of type {type(quantizer).__name__}. Pass one from QuantizerFactory.create, or one of "
            "a set's."
        )
    return quantizer
