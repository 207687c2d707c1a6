"""TransformerLayer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from narrowgauge import _arguments, _specs
from narrowgauge.torch._blocks import Blocks, BlocksModule
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._module import Device, Initializer, is_fusable, refuse_parallelism
from narrowgauge.torch._residual import add_residual
from narrowgauge.torch.attention import _options
from narrowgauge.torch.attention.multi_head_attention import Angles, MultiheadAttention, angle_tables
from narrowgauge.torch.layernorm_mlp import LayerNormMLP

__all__ = ["TransformerLayer"]

_OP = "TransformerLayer"


class TransformerLayer(BlocksModule):
    """A pre-norm layer: `x += dropout(self_attention(x))`, then `x += dropout(layernorm_mlp(x))`.

    The input is [sequence, batch, hidden], or [batch, sequence, hidden] with `attn_input_format="bshd"`. The
    options are those of `MultiheadAttention` and `LayerNormMLP`. The layer is one native pass and one autograd
    node, unless a child is hooked or replaced, in which case it calls its children.
    """

    _op = _OP

    @_arguments.on_behalf_of(_OP)
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_window_size: tuple[int, int] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool = False,
        ub_overlap_ag: bool = True,
        ub_overlap_rs: bool = True,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = True,
        ub_bulk_wgrad: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: Device = None,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        # The other ub_ options only choose what ub_tp_comm_overlap overlaps.
        refuse_parallelism(_OP, {name: value for name, value in locals().items() if not name.startswith("ub_")})
        _arguments.refuse(
            _OP,
            ub_tp_comm_overlap=ub_tp_comm_overlap,
            enc_dec_window_size=enc_dec_window_size,
            apply_residual_connection_post_layernorm=apply_residual_connection_post_layernorm,
            output_layernorm=output_layernorm,
            parallel_attention_mlp=parallel_attention_mlp,
        )
        _arguments.choose(_OP, "layer_type", layer_type, ("encoder",), ("decoder",))
        _arguments.only(_OP, "enc_dec_attn_mask_type", enc_dec_attn_mask_type, "no_mask")
        _arguments.only(_OP, "drop_path_rate", drop_path_rate, 0.0)
        _options.is_causal(_OP, "self_attn_mask_type", self_attn_mask_type, window_size)
        _options.is_sequence_first(_OP, "attn_input_format", attn_input_format)
        self.name = name
        self.layer_number = layer_number
        self.self_attn_mask_type = self_attn_mask_type
        self.hidden_dropout = _arguments.probability(_OP, "hidden_dropout", hidden_dropout)

        shared: dict[str, Any] = {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "params_dtype": params_dtype,
            "set_parallel_mode": set_parallel_mode,
            "zero_centered_gamma": zero_centered_gamma,
            "bias": bias,
            "return_bias": True,
            "normalization": normalization,
            "device": device,
            "seq_length": seq_length,
            "micro_batch_size": micro_batch_size,
        }
        self.self_attention = MultiheadAttention(
            hidden_size,
            num_attention_heads,
            kv_channels,
            attention_dropout,
            layernorm_epsilon,
            layer_number=layer_number,
            attn_mask_type=self_attn_mask_type,
            num_gqa_groups=num_gqa_groups,
            input_layernorm=True,
            fuse_qkv_params=fuse_qkv_params,
            qkv_weight_interleaved=qkv_weight_interleaved,
            rotary_pos_interleaved=rotary_pos_interleaved,
            qkv_format=attn_input_format,
            qk_norm_type=qk_norm_type,
            qk_norm_eps=qk_norm_eps,
            qk_norm_before_rope=qk_norm_before_rope,
            softmax_type=softmax_type,
            **shared,
        )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            activation=activation,
            activation_params=activation_params,
            **shared,
        )

    @not_compiled
    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: Any = None,
        self_attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        encoder_output: torch.Tensor | None = None,
        enc_dec_attn_mask: Any = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: tuple[int, int] | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: Any = None,
        rotary_pos_emb: Angles = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        cu_seqlens_q: torch.Tensor | None = None,
        cu_seqlens_kv: torch.Tensor | None = None,
        cu_seqlens_q_padded: torch.Tensor | None = None,
        cu_seqlens_kv_padded: torch.Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
    ) -> torch.Tensor:
        _options.check_forward(_OP, locals())
        mask_type = self_attn_mask_type or self.self_attn_mask_type
        causal = _options.is_causal(_OP, "self_attn_mask_type", mask_type, window_size)
        attention, mlp = self.self_attention, self.layernorm_mlp
        fuses = is_fusable(attention, MultiheadAttention) and attention._fuses()
        if not (fuses and is_fusable(mlp, LayerNormMLP) and not mlp.delay_wgrad_compute):
            out = attention(
                hidden_states,
                attn_mask_type=mask_type,
                is_first_microbatch=is_first_microbatch,
                rotary_pos_emb=rotary_pos_emb,
            )
            hidden_states = self._add_residual(out, hidden_states)
            return self._add_residual(mlp(hidden_states, is_first_microbatch=is_first_microbatch), hidden_states)

        tables = angle_tables(_OP, rotary_pos_emb)
        options = len(tables), causal, torch.are_deterministic_algorithms_enabled()
        children = attention, mlp, *attention._modules.values()
        return self._run_blocks(hidden_states, is_first_microbatch, tables, options, children)[0]

    def _describe_blocks(self, blocks: Blocks, *options: Any) -> Sequence[_specs.Block]:
        first = self.self_attention._describe(blocks, True, *options)
        first = first._replace(dropout=blocks.dropout(self.hidden_dropout, self.training), residual=True)
        return first, self.layernorm_mlp._describe(
            blocks, True, blocks.dropout(self.hidden_dropout, self.training), True
        )

    def _add_residual(self, returned: Any, residual: torch.Tensor) -> torch.Tensor:
        return add_residual(_OP, returned, residual, self.hidden_dropout, self.training)
