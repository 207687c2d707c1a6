"""Transformer Engine 2.11's JAX front end, served by `narrowgauge.jax`."""

from narrowgauge.compat._missing import missing
from narrowgauge.jax import NVTE_FP8_COLLECTION_NAME, MeshResource, autocast, fp8_autocast, update_collections

from . import (
    activation,
    attention,
    cpp_extensions,
    dense,
    flax,
    layernorm,
    layernorm_dense,
    layernorm_mlp,
    permutation,
    quantize,
    sharding,
    softmax,
)

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "MeshResource",
    "activation",
    "attention",
    "autocast",
    "cpp_extensions",
    "dense",
    "flax",
    "fp8_autocast",
    "layernorm",
    "layernorm_dense",
    "layernorm_mlp",
    "permutation",
    "quantize",
    "sharding",
    "softmax",
    "update_collections",
]
__getattr__ = missing(__name__)
