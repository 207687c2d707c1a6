"""Kernels that are called without a module, and without autograd."""

from transformer_engine_torch import DType  # type: ignore[import-not-found]

from narrowgauge.compat._missing import missing

from ._norm import rmsnorm_fwd
from .gemm import general_gemm, general_grouped_gemm

__all__ = ["DType", "general_gemm", "general_grouped_gemm", "rmsnorm_fwd"]
__getattr__ = missing(__name__)
