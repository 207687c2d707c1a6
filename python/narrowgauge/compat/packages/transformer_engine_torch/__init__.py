"""The names that clients take from Transformer Engine's native module."""

from enum import IntEnum

import torch

from narrowgauge.compat._missing import missing
from narrowgauge.torch.distributed import thd_get_partitioned_indices

__all__ = ["CommOverlapType", "DType", "FP8BwdTensors", "FP8FwdTensors", "thd_get_partitioned_indices"]
__getattr__ = missing(__name__)

_TORCH_DTYPES = {
    "kByte": torch.uint8,
    "kInt32": torch.int32,
    "kFloat32": torch.float32,
    "kFloat16": torch.float16,
    "kBFloat16": torch.bfloat16,
    "kFloat8E4M3": torch.float8_e4m3fn,
    "kFloat8E5M2": torch.float8_e5m2,
    "kFloat4E2M1": torch.float4_e2m1fn_x2,
}


class DType(IntEnum):
    """A member equals PyTorch's dtype too, also as a key, since that is what a tensor's `_fp8_dtype` is here."""

    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat4E2M1 = 10

    def __eq__(self, other: object) -> bool:
        return other is _TORCH_DTYPES[self.name] if isinstance(other, torch.dtype) else super().__eq__(other)

    __ne__ = object.__ne__

    def __hash__(self) -> int:
        return hash(_TORCH_DTYPES[self.name])


class CommOverlapType(IntEnum):
    """`general_gemm`'s `ub_type`: a reduce-scatter, or an all-gather."""

    RS = 0
    AG = 1


class FP8FwdTensors(IntEnum):
    """The slots of `fp8_meta["scaling_fwd"]`."""

    GEMM1_INPUT = 0
    GEMM1_WEIGHT = 1
    GEMM1_OUTPUT = 2
    GEMM2_INPUT = 3
    GEMM2_WEIGHT = 4
    GEMM2_OUTPUT = 5
    GEMM3_INPUT = 6
    GEMM3_WEIGHT = 7
    GEMM3_OUTPUT = 8


class FP8BwdTensors(IntEnum):
    """The slots of `fp8_meta["scaling_bwd"]`."""

    GRAD_OUTPUT1 = 0
    GRAD_INPUT1 = 1
    GRAD_OUTPUT2 = 2
    GRAD_INPUT2 = 3
    GRAD_OUTPUT3 = 4
    GRAD_INPUT3 = 5
