"""The bases of quantizers and of what they make."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.tensor import (
    QuantizedTensor,
    QuantizedTensorStorage,
    Quantizer,
    prepare_for_saving,
    restore_from_saved,
)

__all__ = ["QuantizedTensor", "QuantizedTensorStorage", "Quantizer", "prepare_for_saving", "restore_from_saved"]
__getattr__ = missing(__name__)
