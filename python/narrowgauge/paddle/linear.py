"""Linear and LayerNormLinear."""

from typing import Any

import paddle

from narrowgauge import _arguments, _specs
from narrowgauge.paddle._blocks import Blocks
from narrowgauge.paddle._layer import NATIVE, Attribute
from narrowgauge.paddle._parallel import Ranks
from narrowgauge.paddle._products import ProductLayer, run_block

__all__ = ["LayerNormLinear", "Linear"]


class _SingleProduct(ProductLayer):
    """What Linear and LayerNormLinear share. `in_features` and `out_features` are this rank's."""

    def _shard(
        self, in_features: int, out_features: int, parallel_mode: str | None, sequence_parallel: bool, tp_group: Any
    ) -> None:
        op = self._op
        _arguments.choose(op, "parallel_mode", parallel_mode, (None, "column", "row"))
        self._ranks = ranks = Ranks.of(op, "parallel_mode", parallel_mode is not None, tp_group, sequence_parallel)
        self.parallel_mode = parallel_mode
        self.in_features = _arguments.count(op, "in_features", in_features)
        self.out_features = _arguments.count(op, "out_features", out_features)
        if parallel_mode == "column":
            self.out_features = ranks.share(op, "out_features", self.out_features)
        elif parallel_mode == "row":
            self.in_features = ranks.share(op, "in_features", self.in_features)

    def _describe(self, blocks: Blocks) -> _specs.Block:
        return _specs.Block((self._describe_product(blocks),))

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class Linear(_SingleProduct):
    """`y = x @ weight.T + bias`, quantized inside `fp8_autocast`. With `bias_attr=False` there is no bias.

    `parallel_mode` "column" gives each rank of `tp_group` a share of the outputs, which `gather_output` joins. "row"
    gives it a share of the inputs, and sums the ranks' outputs. `fuse_wgrad_accumulation` adds the weight's gradient
    to `weight.main_grad`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        parallel_mode: str | None = None,
        sequence_parallel: bool = False,
        tp_group: Any = None,
        fuse_wgrad_accumulation: bool = False,
        gather_output: bool = False,
        backend: str = NATIVE,
        *,
        params_dtype: Any = None,
    ) -> None:
        super().__init__(1, backend, params_dtype, fuse_wgrad_accumulation)
        self._shard(in_features, out_features, parallel_mode, sequence_parallel, tp_group)
        if gather_output and parallel_mode != "column":
            raise ValueError(
                f"{self._op}: gather_output is True, but parallel_mode is {parallel_mode!r}. Pass 'column', or leave "
                "it out."
            )
        self.gather_output = gather_output
        self._add_product("", self.in_features, self.out_features, weight_attr, bias_attr, parallel_mode)

    def forward(self, inp: paddle.Tensor, is_first_microbatch: bool | None = None) -> paddle.Tensor:
        """`is_first_microbatch=True` caches the quantized weight and overwrites `main_grad`; False reuses the cache."""
        out = run_block(self, inp, is_first_microbatch, self._describe, (self, self))
        return self._ranks.join_columns(self._op, out) if self.gather_output and self.tp_size > 1 else out


class LayerNormLinear(_SingleProduct):
    """A LayerNorm or RMSNorm that writes its result quantized, and then a `Linear`, whose options it shares.

    With `return_layernorm_output`, it returns a pair whose second is the norm's output.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        normalization: str = "LayerNorm",
        return_layernorm_output: bool = False,
        zero_centered_gamma: bool = False,
        parallel_mode: str | None = None,
        sequence_parallel: bool = False,
        tp_group: Any = None,
        fuse_wgrad_accumulation: bool = False,
        backend: str = NATIVE,
        *,
        params_dtype: Any = None,
    ) -> None:
        super().__init__(1, backend, params_dtype, fuse_wgrad_accumulation)
        self._shard(in_features, out_features, parallel_mode, sequence_parallel, tp_group)
        if parallel_mode == "row" and self.tp_size > 1:
            raise ValueError(
                f"{self._op}: parallel_mode is 'row', but a norm needs all of a token's features. Pass 'column'."
            )
        self._add_layer_norm(self.in_features, eps, normalization, zero_centered_gamma, return_layernorm_output)
        self._add_product("", self.in_features, self.out_features, weight_attr, bias_attr, parallel_mode)

    def forward(self, inp: paddle.Tensor, is_first_microbatch: bool | None = None) -> Any:
        return run_block(self, inp, is_first_microbatch, self._describe, (self, self))
