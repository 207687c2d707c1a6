"""Transformer Engine's names for dtypes, and the sizes of its formats' blocks."""

import torch
from transformer_engine_torch import DType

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

TE_DType = {
    torch.uint8: DType.kByte,
    torch.int32: DType.kInt32,
    torch.float32: DType.kFloat32,
    torch.float16: DType.kFloat16,
    torch.bfloat16: DType.kBFloat16,
    torch.float8_e4m3fn: DType.kFloat8E4M3,
    torch.float8_e5m2: DType.kFloat8E5M2,
    torch.float4_e2m1fn_x2: DType.kFloat4E2M1,
}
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
