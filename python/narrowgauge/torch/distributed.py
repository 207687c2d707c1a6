"""Activation recomputation and random streams, where Transformer Engine has them."""

from narrowgauge.torch._amax_reduction import update_gradient_scales
from narrowgauge.torch._checkpoint import checkpoint
from narrowgauge.torch._rng import CudaRNGStatesTracker, get_all_rng_states

__all__ = ["CudaRNGStatesTracker", "checkpoint", "get_all_rng_states", "update_gradient_scales"]
