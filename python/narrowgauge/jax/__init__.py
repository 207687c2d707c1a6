"""JAX functions with Transformer Engine's names and defaults. The public surface is `__all__`."""

try:
    import jax as _jax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "narrowgauge.jax needs JAX, which is not installed. Run `pip install 'narrowgauge[jax]'`.", name=error.name
    ) from error

from narrowgauge import recipe
from narrowgauge.jax import dense, quantize, sharding
from narrowgauge.jax._autocast import NVTE_FP8_COLLECTION_NAME, autocast, fp8_autocast, update_collections
from narrowgauge.jax.sharding import MeshResource

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "MeshResource",
    "autocast",
    "dense",
    "fp8_autocast",
    "quantize",
    "recipe",
    "sharding",
    "update_collections",
]
