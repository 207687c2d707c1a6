"""narrowgauge's quantizers, which here also take a `transformer_engine_torch.DType`."""

from typing import Any

from narrowgauge.torch import tensor
from narrowgauge.torch.tensor.quantizers import NativeQuantizer

from ..constants import TE_DType_To_Torch


class _StandsForItsOriginal(type):
    """The quantizer that a layer gives its weight is of narrowgauge's own class, and is to pass for one of these."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__bases__[0]) if cls.__module__ == __name__ else cls in type(instance).__mro__


class _TakesDType(NativeQuantizer):
    """It lies between a quantizer's own class and their base, which is where the dtype is checked."""

    def __init__(self, dtype: Any, rowwise: bool, columnwise: bool) -> None:
        super().__init__(TE_DType_To_Torch.get(dtype, dtype), rowwise, columnwise)


class Float8Quantizer(tensor.Float8Quantizer, _TakesDType, metaclass=_StandsForItsOriginal):
    pass


class Float8CurrentScalingQuantizer(tensor.Float8CurrentScalingQuantizer, _TakesDType, metaclass=_StandsForItsOriginal):
    pass


class Float8BlockQuantizer(tensor.Float8BlockQuantizer, _TakesDType, metaclass=_StandsForItsOriginal):
    pass


class MXFP8Quantizer(tensor.MXFP8Quantizer, _TakesDType, metaclass=_StandsForItsOriginal):
    pass


class NVFP4Quantizer(tensor.NVFP4Quantizer, _TakesDType, metaclass=_StandsForItsOriginal):
    pass
