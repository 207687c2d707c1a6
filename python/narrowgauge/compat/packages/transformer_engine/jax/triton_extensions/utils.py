"""The lowering rule of a Triton kernel."""

from narrowgauge.compat._missing import missing
from narrowgauge.jax.triton_extensions import triton_call_lowering

__all__ = ["triton_call_lowering"]
__getattr__ = missing(__name__)
