"""Codes and scales, apart from any tensor that stands for them."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.tensor import (
    Float8BlockwiseQTensorStorage,
    Float8TensorStorage,
    MXFP8TensorStorage,
    NVFP4TensorStorage,
)

__all__ = ["Float8BlockwiseQTensorStorage", "Float8TensorStorage", "MXFP8TensorStorage", "NVFP4TensorStorage"]
__getattr__ = missing(__name__)
