"""narrowgauge's operations, each with an `_extra_state` in its state dict."""

from typing import Any

from narrowgauge.compat._missing import missing
from narrowgauge.torch import ops

from .._extra_state import RecipeState
from .op import BasicOperation

__all__ = [
    "GEGLU",
    "GELU",
    "QGEGLU",
    "QGELU",
    "AddExtraInput",
    "AllGather",
    "AllReduce",
    "BasicLinear",
    "Bias",
    "ClampedSwiGLU",
    "ConstantScale",
    "Dropout",
    "Identity",
    "L2Normalization",
    "LayerNorm",
    "MakeExtraOutput",
    "Quantize",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "ReduceScatter",
    "Reshape",
    "SReGLU",
    "SReLU",
    "SiLU",
    "SwiGLU",
]
__getattr__ = missing(__name__)


class _Quantizing(RecipeState):
    """Its pickle has a dictionary for each direction, with only the slots that the operation uses."""

    def _used_slots(self) -> tuple[int, int]:
        raise NotImplementedError

    def _arranged(self, state: dict[str, Any]) -> dict[str, Any]:
        shared = {name: state[name] for name in ("recipe", "extra_fp8_variables")}
        directions = zip(("forward", "backward"), ("_fwd", "_bwd"), self._used_slots(), strict=True)
        return {
            direction: shared | {name: state[name][..., :slots].clone() for name in state if name.endswith(suffix)}
            for direction, suffix, slots in directions
            if slots
        }


class BasicLinear(_Quantizing, BasicOperation, ops.BasicLinear):
    def _used_slots(self) -> tuple[int, int]:
        return 2, 1


class Quantize(_Quantizing, BasicOperation, ops.Quantize):
    def _used_slots(self) -> tuple[int, int]:
        return int(self.quantize_forward), int(self.quantize_backward)


class LayerNorm(BasicOperation, ops.LayerNorm): ...


class RMSNorm(BasicOperation, ops.RMSNorm): ...


class AddExtraInput(BasicOperation, ops.AddExtraInput): ...


class AllGather(BasicOperation, ops.AllGather): ...


class AllReduce(BasicOperation, ops.AllReduce): ...


class Bias(BasicOperation, ops.Bias): ...


class ClampedSwiGLU(BasicOperation, ops.ClampedSwiGLU): ...


class ConstantScale(BasicOperation, ops.ConstantScale): ...


class Dropout(BasicOperation, ops.Dropout): ...


class GEGLU(BasicOperation, ops.GEGLU): ...


class GELU(BasicOperation, ops.GELU): ...


class Identity(BasicOperation, ops.Identity): ...


class L2Normalization(BasicOperation, ops.L2Normalization): ...


class MakeExtraOutput(BasicOperation, ops.MakeExtraOutput): ...


class QGEGLU(BasicOperation, ops.QGEGLU): ...


class QGELU(BasicOperation, ops.QGELU): ...


class ReGLU(BasicOperation, ops.ReGLU): ...


class ReLU(BasicOperation, ops.ReLU): ...


class ReduceScatter(BasicOperation, ops.ReduceScatter): ...


class Reshape(BasicOperation, ops.Reshape): ...


class SReGLU(BasicOperation, ops.SReGLU): ...


class SReLU(BasicOperation, ops.SReLU): ...


class SiLU(BasicOperation, ops.SiLU): ...


class SwiGLU(BasicOperation, ops.SwiGLU): ...
