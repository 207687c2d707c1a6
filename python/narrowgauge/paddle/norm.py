"""LayerNorm and RMSNorm."""

from typing import Any

import paddle

from narrowgauge import _arguments, _specs
from narrowgauge.paddle import _parallel, _settings
from narrowgauge.paddle._call import Call
from narrowgauge.paddle._layer import NATIVE, Attribute, Layer

__all__ = ["LayerNorm", "RMSNorm"]


class _Norm(Layer):
    def _add_weight(self, hidden_size: int, eps: float, attribute: Attribute, zero_centered: bool) -> None:
        self.hidden_size = _arguments.count(self._op, "hidden_size", hidden_size)
        self.eps = _arguments.number(self._op, "eps", eps, least=0)
        self.zero_centered_gamma = zero_centered
        self.weight = self._constant(self.hidden_size, 0.0 if zero_centered else 1.0, attribute)

    def _describe(self, call: Call) -> _specs.Norm:
        gamma, beta = call.add("weight", self.weight), call.add_optional("bias", self.bias)
        return _specs.Norm(isinstance(self, RMSNorm), gamma, beta, self.eps, bool(self.zero_centered_gamma))

    def forward(self, inp: paddle.Tensor) -> paddle.Tensor:
        """The result has the dtype of `paddle.amp.auto_cast` if that is on, and otherwise that of the weight."""
        call = Call(self._op, "the input", inp)
        return call(_specs.NormPass(0, self._describe(call), _settings.amp_dtype(), *self._sm_margins))[0]

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}, zero_centered_gamma={self.zero_centered_gamma}"


class LayerNorm(_Norm):
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last axis.

    With `zero_centered_gamma` the factor is `1 + weight`. An attribute of False keeps its parameter constant.
    `sequence_parallel` marks the parameters for Paddle's hooks, which sum their gradients across ranks.
    """

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        zero_centered_gamma: bool = False,
        sequence_parallel: bool = False,
        backend: str = NATIVE,
        *,
        params_dtype: Any = None,
    ) -> None:
        super().__init__(backend, params_dtype)
        self._add_weight(hidden_size, eps, weight_attr, zero_centered_gamma)
        self.bias = self._constant(self.hidden_size, 0.0, bias_attr)
        if sequence_parallel:
            _parallel.mark_sequence_parallel(self.weight, self.bias)


class RMSNorm(_Norm):
    """`x / sqrt(mean(x**2) + eps) * weight`, with the options of `LayerNorm`."""

    bias = None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        weight_attr: Attribute = None,
        zero_centered_gamma: bool = False,
        sequence_parallel: bool = False,
        backend: str = NATIVE,
        *,
        params_dtype: Any = None,
    ) -> None:
        super().__init__(backend, params_dtype)
        self._add_weight(hidden_size, eps, weight_attr, zero_centered_gamma)
        if sequence_parallel:
            _parallel.mark_sequence_parallel(self.weight)
