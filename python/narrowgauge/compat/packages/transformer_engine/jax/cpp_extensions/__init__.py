"""What clients name of Transformer Engine's primitives: the options that they pass to the functions."""

from narrowgauge.compat._missing import missing

from .activation import ActivationParams, ClampedSwigluParams
from .gemm import (
    CollectiveOp,
    CollectiveOpSet,
    collective_gemm_bootstrap,
    noop_collective_op_set,
)

__all__ = [
    "ActivationParams",
    "ClampedSwigluParams",
    "CollectiveOp",
    "CollectiveOpSet",
    "collective_gemm_bootstrap",
    "noop_collective_op_set",
]
__getattr__ = missing(__name__)

# The original has a function under this name, which is not offered. The submodule can still be imported.
del globals()["gemm"]
