"""LayerNormMLP."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from narrowgauge import _arguments, _specs
from narrowgauge.torch import _activations
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._module import Device, Initializer, check_warm_up_shape
from narrowgauge.torch._products import ProductModule, with_bias

__all__ = ["LayerNormMLP"]


class LayerNormMLP(ProductModule):
    """Norm, linear, activation, linear. The norm and the activation write their results quantized.

    A gated activation doubles the rows of `fc1_weight`, and activates the first half. `activation_params` sets
    the "limit" and "alpha" of "clamped_swiglu". With `checkpoint` it keeps only its input for backward, which computes
    all but the last product again. `set_parallel_mode` gives each rank of `tp_group` a share of `ffn_hidden_size`. The
    other options, and the results, are those of `LayerNormLinear`.
    """

    fc2_bias: torch.Tensor

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        init_method: Initializer | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        output_layer_init_method: Initializer | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: Device = None,
        ub_overlap_ag: bool = False,
        name: str | None = None,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        checkpoint: bool = False,
    ) -> None:
        super().__init__(2, device, params_dtype, fuse_wgrad_accumulation, delay_wgrad_compute, name)
        op = self._op
        parallelism = self._share_among_ranks(op, locals())
        parallelism.require_parallel_mode(op, set_parallel_mode)
        self._track_rng(get_rng_state_tracker)
        check_warm_up_shape(op, seq_length, micro_batch_size)
        _arguments.functions(op, init_method=init_method, output_layer_init_method=output_layer_init_method)
        self.activation = activation
        self.activation_params = _activations.checked_params(op, activation, activation_params)
        self.use_bias = bias
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self.set_parallel_mode = set_parallel_mode
        self.checkpoint = checkpoint

        hidden_size = _arguments.count(op, "hidden_size", hidden_size)
        ffn_hidden_size = parallelism.share(
            op, "ffn_hidden_size", _arguments.count(op, "ffn_hidden_size", ffn_hidden_size)
        )
        fc1_rows = ffn_hidden_size * (2 if activation in _activations.GATED else 1)
        self._add_layer_norm(hidden_size, eps, normalization, zero_centered_gamma)
        self._add_weight("fc1_weight", (fc1_rows, hidden_size), init_method)
        self._add_bias("fc1_bias", fc1_rows, bias)
        self._add_weight("fc2_weight", (hidden_size, ffn_hidden_size), output_layer_init_method, product=1)
        self._add_bias("fc2_bias", hidden_size, bias)
        self._mark_product(("fc1_weight",), ("fc1_bias",), "column")
        self._mark_product(("fc2_weight",), ("fc2_bias",), "row")

    def _describe(self, blocks: Blocks, add_bias: bool) -> _specs.Block:
        first, second = ("fc1_bias",) if self.use_bias else (), ("fc2_bias",) if self.use_bias and add_bias else ()
        linears = (
            self._describe_product(blocks, 0, ("fc1_weight",), first, split="column", ub_name="fc1"),
            self._describe_product(blocks, 1, ("fc2_weight",), second, split="row", ub_name="fc2"),
        )
        activation = _specs.Activation(self.activation, **self.activation_params)
        block = _specs.Block(
            linears,
            None,
            bool(self.return_layernorm_output),
            activation,
            recompute=bool(self.checkpoint),
            gathers_norm_output=bool(self.return_layernorm_output_gathered),
        )
        return self._after_layer_norm(blocks, block)

    def forward(self, inp: torch.Tensor, is_first_microbatch: bool | None = None) -> Any:
        return with_bias(
            self._run_blocks(self._inputs(inp), is_first_microbatch), self.fc2_bias if self.return_bias else None
        )

    def _describe_blocks(self, blocks: Blocks, *options: Any) -> Sequence[_specs.Block]:
        return (self._describe(blocks, not self.return_bias),)

    def extra_repr(self) -> str:
        return f"normalization={self.normalization}, activation={self.activation}, bias={self.use_bias}"
