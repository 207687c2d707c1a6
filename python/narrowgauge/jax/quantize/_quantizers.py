"""How one tensor is quantized."""

import enum
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp

from narrowgauge import _specs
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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantizer:
    """A pytree whose leaves are its state. Under delayed scaling, its gradient is its next state."""

    spec: _specs.Quantizer = field(metadata={"static": True})
    delayed: DelayedScaling | None = field(default=None, metadata={"static": True})
    scale: jax.Array | None = None  # [1], or [groups].
    amax_history: jax.Array | None = None  # [length], or [length, groups].
    key: jax.Array | None = None  # For stochastic rounding.

    @classmethod
    def new(cls, spec: _specs.Quantizer, recipe: Recipe | None, groups: int | None = None, key: Any = None) -> Self:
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
