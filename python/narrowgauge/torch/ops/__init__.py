"""Fusible operations, and the `Sequential` that runs each stretch of them as one native pass."""

from narrowgauge.torch.ops.activation import (
    GEGLU,
    GELU,
    QGEGLU,
    QGELU,
    ClampedSwiGLU,
    ReGLU,
    ReLU,
    SiLU,
    SReGLU,
    SReLU,
    SwiGLU,
)
from narrowgauge.torch.ops.basic import AddExtraInput, ConstantScale, Dropout, Identity, MakeExtraOutput, Reshape
from narrowgauge.torch.ops.communication import AllGather, AllReduce, ReduceScatter
from narrowgauge.torch.ops.linear import BasicLinear, Bias, Linear
from narrowgauge.torch.ops.norm import L2Normalization, LayerNorm, RMSNorm
from narrowgauge.torch.ops.op import BasicOperation, FusedOperation, FusibleOperation, OperationContext
from narrowgauge.torch.ops.quantize import Quantize
from narrowgauge.torch.ops.sequential import Sequential

__all__ = [
    "GEGLU",
    "GELU",
    "QGEGLU",
    "QGELU",
    "AddExtraInput",
    "AllGather",
    "AllReduce",
    "BasicLinear",
    "BasicOperation",
    "Bias",
    "ClampedSwiGLU",
    "ConstantScale",
    "Dropout",
    "FusedOperation",
    "FusibleOperation",
    "Identity",
    "L2Normalization",
    "LayerNorm",
    "Linear",
    "MakeExtraOutput",
    "OperationContext",
    "Quantize",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "ReduceScatter",
    "Reshape",
    "SReGLU",
    "SReLU",
    "Sequential",
    "SiLU",
    "SwiGLU",
]
