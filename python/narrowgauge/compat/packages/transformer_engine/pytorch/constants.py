"""Transformer Engine's names for dtypes, and the sizes of its formats' blocks."""

import torch
from transformer_engine_torch import _TORCH_DTYPES, DType  # type: ignore[import-not-found]

from narrowgauge.compat._missing import missing

__all__ = [
    "MXFP8_BLOCK_SCALING_SIZE",
    "NVFP4_BLOCK_SCALING_SIZE",
    "AttnBiasTypes",
    "AttnMaskTypes",
    "AttnTypes",
    "GemmParallelModes",
    "LayerTypes",
    "TE_DType",
    "TE_DType_To_Torch",
    "dist_group_type",
]
__getattr__ = missing(__name__)

TE_DType = {dtype: DType[name] for name, dtype in _TORCH_DTYPES.items()}
TE_DType_To_Torch = {theirs: ours for ours, theirs in TE_DType.items()}

MXFP8_BLOCK_SCALING_SIZE = 32
NVFP4_BLOCK_SCALING_SIZE = 16

AttnMaskTypes = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)
AttnTypes = "self", "cross"
AttnBiasTypes = "pre_scale_bias", "post_scale_bias", "no_bias", "alibi"
LayerTypes = "encoder", "decoder"
GemmParallelModes = "row", "column", None

dist_group_type = torch.distributed.ProcessGroup
