"""JAX functions with Transformer Engine's names and defaults. The public surface is `__all__`."""

import importlib as _importlib
import typing as _typing

try:
    import jax as _jax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "narrowgauge.jax needs JAX, which is not installed. Run `pip install 'narrowgauge[jax]'`.", name=error.name
    ) from error

from narrowgauge import recipe
from narrowgauge.jax import (
    activation,
    attention,
    collectives,
    conv,
    dense,
    layernorm,
    layernorm_dense,
    layernorm_mlp,
    permutation,
    quantize,
    rope,
    sharding,
    softmax,
)
from narrowgauge.jax._autocast import NVTE_FP8_COLLECTION_NAME, autocast, fp8_autocast, update_collections
from narrowgauge.jax.sharding import MeshResource

if _typing.TYPE_CHECKING:
    from narrowgauge.jax import flax

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "MeshResource",
    "activation",
    "attention",
    "autocast",
    "collectives",
    "conv",
    "dense",
    "flax",
    "fp8_autocast",
    "layernorm",
    "layernorm_dense",
    "layernorm_mlp",
    "permutation",
    "quantize",
    "recipe",
    "rope",
    "sharding",
    "softmax",
    "update_collections",
]


def __getattr__(name: str) -> object:
    """Flax is slow to import, and the functions do without it."""
    if name == "flax":
        return _importlib.import_module(f"{__name__}.flax")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
