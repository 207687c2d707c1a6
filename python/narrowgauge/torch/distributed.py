"""Activation recomputation, random streams and work across ranks, where Transformer Engine has them."""

from narrowgauge.torch._amax_reduction import update_gradient_scales
from narrowgauge.torch._checkpoint import checkpoint
from narrowgauge.torch._context_shares import (
    context_parallel_share,
    pad_thd_sequences_for_cp,
    thd_get_partitioned_indices,
)
from narrowgauge.torch._data_parallel.checkpoints import load_checkpoint, save_checkpoint
from narrowgauge.torch._data_parallel.wrappers import accumulate_into_grad, prepare_te_modules_for_fsdp
from narrowgauge.torch._expert_parallel import TokenRoutes, combine_tokens, dispatch_tokens
from narrowgauge.torch._overlap import UserBufferQuantizationMode, destroy_ub, initialize_ub
from narrowgauge.torch._pipeline import prepare_pipeline_stage
from narrowgauge.torch._replicas import sum_sequence_parallel_gradients
from narrowgauge.torch._rng import CudaRNGStatesTracker, get_all_rng_states

__all__ = [
    "CudaRNGStatesTracker",
    "TokenRoutes",
    "UserBufferQuantizationMode",
    "accumulate_into_grad",
    "checkpoint",
    "combine_tokens",
    "context_parallel_share",
    "destroy_ub",
    "dispatch_tokens",
    "get_all_rng_states",
    "initialize_ub",
    "load_checkpoint",
    "pad_thd_sequences_for_cp",
    "prepare_pipeline_stage",
    "prepare_te_modules_for_fsdp",
    "save_checkpoint",
    "sum_sequence_parallel_gradients",
    "thd_get_partitioned_indices",
    "update_gradient_scales",
]
