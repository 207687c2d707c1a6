"""Moves tokens to their experts, and back."""

from narrowgauge.compat._missing import missing
from narrowgauge.jax.permutation import sort_chunks_by_index, token_combine, token_dispatch

__all__ = ["sort_chunks_by_index", "token_combine", "token_dispatch"]
__getattr__ = missing(__name__)
