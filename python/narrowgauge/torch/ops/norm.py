"""The norms, as fusible operations. They take the arguments of the modules of the same names."""

from typing import Any

from narrowgauge import _arguments
from narrowgauge._specs import chain
from narrowgauge.torch import norm
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._module import check_warm_up_shape
from narrowgauge.torch.ops._deferred import materialize
from narrowgauge.torch.ops.op import NativeOperation

__all__ = ["L2Normalization", "LayerNorm", "RMSNorm"]


class _Norm(norm._Norm, NativeOperation):
    forward: Any = NativeOperation.forward
    _fusable_forward = NativeOperation.forward

    def _stage(self, blocks: Blocks) -> chain.Normalize:
        materialize(self, blocks.device)
        return super()._stage(blocks)


class LayerNorm(_Norm):
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the trailing `normalized_shape`."""

    _rms = False


class RMSNorm(_Norm):
    """`x / sqrt(mean(x**2) + eps) * weight` over the trailing `normalized_shape`."""

    _rms = True


class L2Normalization(NativeOperation):
    """`x / sqrt(sum(x**2) + eps)` over the last axis."""

    def __init__(
        self, *, eps: float = 1e-6, seq_length: int | None = None, micro_batch_size: int | None = None
    ) -> None:
        super().__init__()
        check_warm_up_shape(self._op, seq_length, micro_batch_size)
        self.eps = _arguments.number(self._op, "eps", eps, least=0)

    def _stage(self, blocks: Blocks) -> chain.Options:
        return chain.L2Normalize(float(self.eps))

    def extra_repr(self) -> str:
        return f"eps={self.eps}"
