"""LayerNormMLP."""

from collections.abc import Mapping
from typing import Any

import paddle

from narrowgauge import _activations, _arguments, _specs
from narrowgauge.paddle._blocks import Blocks
from narrowgauge.paddle._layer import NATIVE, Attribute
from narrowgauge.paddle._parallel import Ranks
from narrowgauge.paddle._products import ProductLayer, run_block

__all__ = ["LayerNormMLP"]


class LayerNormMLP(ProductLayer):
    """Norm, linear, activation, linear. The norm and the activation write their results quantized.

    A gated activation, such as "swiglu", doubles the outputs of `fc1_weight`, and activates the first half.
    `set_parallel_mode` gives each rank a share of `ffn_hidden_size`. The other options, and the results, are those of
    `LayerNormLinear`.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        return_layernorm_output: bool = False,
        zero_centered_gamma: bool = False,
        set_parallel_mode: bool = False,
        sequence_parallel: bool = False,
        tp_group: Any = None,
        fuse_wgrad_accumulation: bool = False,
        backend: str = NATIVE,
        *,
        params_dtype: Any = None,
        activation_params: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(2, backend, params_dtype, fuse_wgrad_accumulation)
        op = self._op
        self._ranks = Ranks.of(op, "set_parallel_mode=True", set_parallel_mode, tp_group, sequence_parallel)
        self.activation = activation
        self.activation_params = _activations.checked_params(op, activation, activation_params)
        self.hidden_size = _arguments.count(op, "hidden_size", hidden_size)
        self.ffn_hidden_size = _arguments.count(op, "ffn_hidden_size", ffn_hidden_size)
        share = self._ranks.share(op, "ffn_hidden_size", self.ffn_hidden_size)
        fc1_outputs = share * (2 if activation in _activations.GATED else 1)
        self._add_layer_norm(self.hidden_size, eps, normalization, zero_centered_gamma, return_layernorm_output)
        self._add_product("fc1_", self.hidden_size, fc1_outputs, weight_attr, bias_attr, "column")
        self._add_product("fc2_", share, self.hidden_size, weight_attr, bias_attr, "row")

    def _describe(self, blocks: Blocks) -> _specs.Block:
        linears = self._describe_product(blocks, 0), self._describe_product(blocks, 1)
        return _specs.Block(linears, activation=_specs.Activation(self.activation, **self.activation_params))

    def forward(self, inp: paddle.Tensor, is_first_microbatch: bool | None = None) -> Any:
        return run_block(self, inp, is_first_microbatch, self._describe, (self, self))

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.ffn_hidden_size}, {self.normalization}, {self.activation}"
