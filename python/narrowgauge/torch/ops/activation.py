"""Activations. A gated one splits the last axis into halves `a` and `b`, and returns `f(a) * b`."""

from typing import ClassVar

from narrowgauge import _arguments, _specs
from narrowgauge._specs import chain
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch.ops.op import NativeOperation

__all__ = ["GEGLU", "GELU", "QGEGLU", "QGELU", "ClampedSwiGLU", "ReGLU", "ReLU", "SReGLU", "SReLU", "SiLU", "SwiGLU"]


class _Activation(NativeOperation):
    """With `cache_quantized_input`, backward reads the input from an E4M3 copy, inside `autocast` or not."""

    _name: ClassVar[str]

    def __init__(self, *, cache_quantized_input: bool = False) -> None:
        super().__init__()
        self.cache_quantized_input = cache_quantized_input

    def _activation(self) -> _specs.Activation:
        return _specs.Activation(self._name)

    def _stage(self, blocks: Blocks) -> chain.Options:
        return chain.Activate(self._activation(), bool(self.cache_quantized_input))


class GELU(_Activation):
    """GELU in its tanh form."""

    _name = "gelu"


class GEGLU(_Activation):
    """`GELU(a) * b`."""

    _name = "geglu"


class QGELU(_Activation):
    """`x * sigmoid(1.702 * x)`."""

    _name = "qgelu"


class QGEGLU(_Activation):
    """`QGELU(a) * b`."""

    _name = "qgeglu"


class ReLU(_Activation):
    """`max(x, 0)`."""

    _name = "relu"


class ReGLU(_Activation):
    """`ReLU(a) * b`."""

    _name = "reglu"


class SReLU(_Activation):
    """`max(x, 0) ** 2`."""

    _name = "srelu"


class SReGLU(_Activation):
    """`SReLU(a) * b`."""

    _name = "sreglu"


class SiLU(_Activation):
    """`x * sigmoid(x)`."""

    _name = "silu"


class SwiGLU(_Activation):
    """`SiLU(a) * b`."""

    _name = "swiglu"


class ClampedSwiGLU(_Activation):
    """`a * sigmoid(alpha * a) * (b + 1)`, with `a` cut off above `limit`, and `b` at `limit` on both sides."""

    def __init__(self, *, limit: float = 7.0, alpha: float = 1.702, cache_quantized_input: bool = False) -> None:
        super().__init__(cache_quantized_input=cache_quantized_input)
        self.limit = _arguments.number(self._op, "limit", limit, least=0)
        self.alpha = _arguments.number(self._op, "alpha", alpha)

    def _activation(self) -> _specs.Activation:
        return _specs.Activation("clamped_swiglu", float(self.limit), float(self.alpha))
