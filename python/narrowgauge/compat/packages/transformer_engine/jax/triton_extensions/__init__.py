"""Runs a user's Triton kernel inside `jit`."""

from narrowgauge.compat._missing import missing

from .utils import triton_call_lowering

__all__ = ["triton_call_lowering"]
__getattr__ = missing(__name__)
