"""Makes a module's parameters, each in a box that names its logical axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from narrowgauge import _arguments
from narrowgauge.jax import _norms
from narrowgauge.jax.flax._stages import Adapter, Norm

Initializer = Callable[..., jax.Array]  # Of a key, a shape and a dtype.
Axes = tuple[str | None, ...]

truncated_normal: Initializer = nn.initializers.variance_scaling(1.0, "fan_in", "truncated_normal")


def parameter(
    module: nn.Module, name: str, init: Initializer, shape: Sequence[int], axes: Axes, dtype: Any
) -> jax.Array:
    if not callable(init):
        raise TypeError(f"{type(module).__name__}: the initializer of {name} is {init!r}. Pass a function.")
    if isinstance(axes, str) or len(axes) > len(shape):
        raise ValueError(
            f"{type(module).__name__}: {name} has shape {list(shape)}, but its logical axes are {axes!r}. Pass a "
            "tuple with a name or None for each axis."
        )

    def draw(key: jax.Array, shape: Sequence[int], dtype: Any) -> Any:
        """JAX's draws in BF16 have only 128 values, and a mean that is 2% of a deviation off, which layers amplify."""
        wide = init(key, shape, jnp.promote_types(dtype, jnp.float32))
        return jax.tree.map(lambda values: jnp.asarray(values, dtype), wide)

    boxed: Initializer = nn.with_logical_partitioning(draw, tuple(axes))  # type: ignore[assignment]
    return module.param(name, boxed, tuple(shape), dtype)


def stacked(*inits: Initializer) -> Initializer:
    """For [inputs, len(inits), outputs]: each matrix is drawn by itself, and so with its own fan-in."""

    def init(key: jax.Array, shape: Sequence[int], dtype: Any) -> jax.Array:
        keys = jax.random.split(key, len(inits))
        matrices = [each(own, (shape[0], shape[-1]), dtype) for each, own in zip(inits, keys, strict=True)]
        return jnp.stack(matrices, 1, dtype=dtype)

    return init


def norm(module: Any, width: int, bias_init: Initializer, bias_axes: Axes) -> Norm:
    """From the module's `layernorm_type`, `epsilon`, `zero_centered_gamma`, `scale_init`, `scale_axes` and `dtype`."""
    kind = _norms.canonical_type(type(module).__name__, "layernorm_type", module.layernorm_type)
    scale_init = module.scale_init or (nn.initializers.zeros if module.zero_centered_gamma else nn.initializers.ones)
    gamma = parameter(module, "scale", scale_init, [width], module.scale_axes, module.dtype)
    beta = parameter(module, "ln_bias", bias_init, [width], bias_axes, module.dtype) if kind == "layernorm" else None
    return Norm(gamma, beta, kind, module.zero_centered_gamma, module.epsilon)


def adapter(
    module: Any, prefix: str, init: Initializer, inputs: Sequence[int], features: Sequence[int]
) -> Adapter | None:
    """From the module's `enable_low_rank_adaptation`, `low_rank_adaptation_dim` and `_alpha`, and `dtype`."""
    if not module.enable_low_rank_adaptation:
        return None
    op, alpha = type(module).__name__, module.low_rank_adaptation_alpha
    rank = _arguments.count(op, "low_rank_adaptation_dim", module.low_rank_adaptation_dim, least=1)
    factor = 1.0 if alpha is None else _arguments.number(op, "low_rank_adaptation_alpha", alpha) / rank

    def replicated(name: str, init: Initializer, *shape: int) -> jax.Array:
        return parameter(module, prefix + name, init, shape, (None,) * len(shape), module.dtype)

    down = replicated("lora_a_kernel", init, *inputs, *features[:-1], rank)
    up = replicated("lora_b_kernel", nn.initializers.zeros, *features[:-1], rank, features[-1])
    count = math.prod(features[:-1])
    return Adapter(down.reshape(math.prod(inputs), count * rank), up.reshape(count, rank, features[-1]), factor)
