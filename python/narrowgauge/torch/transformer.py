"""TransformerLayer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from narrowgauge import _arguments, _attention, _specs
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._call import ForwardDescription
from narrowgauge.torch._compiler import is_tracing, own_arguments, run_eagerly
from narrowgauge.torch._inspection import child_name
from narrowgauge.torch._module import Device, Initializer, is_fusable
from narrowgauge.torch._residual import add_residual
from narrowgauge.torch.attention import inference_layers
from narrowgauge.torch.attention._base import AttentionModule
from narrowgauge.torch.attention._request import Request
from narrowgauge.torch.attention.multi_head_attention import Angles, MultiheadAttention
from narrowgauge.torch.layernorm_mlp import LayerNormMLP
from narrowgauge.torch.norm import LayerNorm, RMSNorm, is_fusable_norm

__all__ = ["TransformerLayer"]

_OP = "TransformerLayer"
_SELF_NAMES = _attention.MaskNames("attention_mask", "self_attn_mask_type", "window_size")
_CROSS_NAMES = _attention.MaskNames("enc_dec_attn_mask", "enc_dec_attn_mask_type", "enc_dec_window_size")


def _refuse_in_encoder(arguments: Mapping[str, Any]) -> None:
    """Among those of the constructor or of `forward`, refuses any that asks something of cross-attention."""
    for name in ("encoder_output", *_CROSS_NAMES):
        value = arguments.get(name)
        if not (isinstance(value, str | tuple) and value in ("no_mask", _attention.UNBOUNDED)):
            _attention.refuse_in_encoder(_OP, name, value)


def _check_parallel(**contradictions: Any) -> None:
    for name, value in contradictions.items():
        if value and value != "encoder":
            raise ValueError(
                f"{_OP}: parallel_attention_mlp is True and {name} is {value!r}, but attention and the MLP are "
                "parallel only in a pre-norm encoder layer. Leave one out."
            )


class TransformerLayer(AttentionModule):
    """`x += dropout(self_attention(x))`, then `x += dropout(layernorm_mlp(x))`, where each child begins with a norm.

    A decoder has `x += dropout(inter_attention(x, encoder_output))` between the two. With `parallel_attention_mlp`
    both children read the layer's input. `apply_residual_connection_post_layernorm` adds each child's normalized
    input in place of `x`, and `output_layernorm` moves the first norm to the layer's end. Drop path drops whole
    samples of the self-attention's and the MLP's outputs.

    The input is [sequence, batch, hidden], or what `attn_input_format` says: [batch, sequence, hidden] for "bshd" and
    [tokens, hidden] for "thd". The other options are those of `MultiheadAttention` and `LayerNormMLP`, whose
    `checkpoint` is `checkpoint_mlp` here. The layer is one native pass and one autograd node, unless a child is hooked
    or replaced, in which case it calls its children.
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
        *,
        checkpoint_mlp: bool = False,
    ) -> None:
        super().__init__()
        # The other ub_ options only choose what ub_tp_comm_overlap overlaps.
        options = {name: value for name, value in locals().items() if ub_tp_comm_overlap or not name.startswith("ub_")}
        parallelism = self._share_among_ranks(_OP, options)
        _arguments.choose(_OP, "layer_type", layer_type, ("encoder", "decoder"))
        self.name = name
        self.layer_number = layer_number
        self.layer_type = layer_type
        self.attn_input_format = _attention.layout(_OP, "attn_input_format", attn_input_format)
        self.self_attn_mask_type = self_attn_mask_type
        self.window_size = _attention.window_size(_OP, _SELF_NAMES, self_attn_mask_type, window_size)
        self.enc_dec_attn_mask_type = enc_dec_attn_mask_type
        self.enc_dec_window_size = _attention.window_size(
            _OP, _CROSS_NAMES, enc_dec_attn_mask_type, enc_dec_window_size
        )
        self.hidden_dropout = _arguments.probability(_OP, "hidden_dropout", hidden_dropout)
        self.drop_path_rate = _arguments.probability(_OP, "drop_path_rate", drop_path_rate)
        self.apply_residual_connection_post_layernorm = after_norm = apply_residual_connection_post_layernorm
        self.output_layernorm = output_layernorm
        self.parallel_attention_mlp = parallel_attention_mlp
        if layer_type == "encoder":
            _refuse_in_encoder(locals())
        if parallel_attention_mlp:
            _check_parallel(
                layer_type=layer_type,
                apply_residual_connection_post_layernorm=after_norm,
                output_layernorm=output_layernorm,
            )

        shared: dict[str, Any] = parallelism.keywords() | {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "params_dtype": params_dtype,
            "get_rng_state_tracker": get_rng_state_tracker,
            "set_parallel_mode": set_parallel_mode,
            "zero_centered_gamma": zero_centered_gamma,
            "bias": bias,
            "return_bias": not parallel_attention_mlp,
            "normalization": normalization,
            "device": device,
            "seq_length": seq_length,
            "micro_batch_size": micro_batch_size,
        }
        attention: dict[str, Any] = shared | {
            "hidden_size": hidden_size,
            "num_attention_heads": num_attention_heads,
            "kv_channels": kv_channels,
            "attention_dropout": attention_dropout,
            "layernorm_epsilon": layernorm_epsilon,
            "layer_number": layer_number,
            "num_gqa_groups": num_gqa_groups,
            "fuse_qkv_params": fuse_qkv_params,
            "qkv_weight_interleaved": qkv_weight_interleaved,
            "rotary_pos_interleaved": rotary_pos_interleaved,
            "qkv_format": attn_input_format,
            "qk_norm_type": qk_norm_type,
            "qk_norm_eps": qk_norm_eps,
            "qk_norm_before_rope": qk_norm_before_rope,
            "softmax_type": softmax_type,
        }
        self.self_attention = self._child_class(MultiheadAttention)(
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            input_layernorm=not output_layernorm,
            return_layernorm_output=after_norm and not output_layernorm,
            name=child_name(name, "self_attention"),
            **attention,
        )
        if layer_type == "decoder":
            self.inter_attention = self._child_class(MultiheadAttention)(
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                input_layernorm=True,
                return_layernorm_output=after_norm,
                attention_type="cross",
                name=child_name(name, "inter_attention"),
                **attention,
            )
        self.layernorm_mlp = self._child_class(LayerNormMLP)(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            activation=activation,
            activation_params=activation_params,
            return_layernorm_output=after_norm,
            checkpoint=checkpoint_mlp,
            name=child_name(name, "layernorm_mlp"),
            **shared,
        )
        if output_layernorm:
            self.layernorm = self._child_class(RMSNorm if normalization == "RMSNorm" else LayerNorm)(
                hidden_size,
                layernorm_epsilon,
                parallelism.sequence,
                zero_centered_gamma=zero_centered_gamma,
                device=device,
                dtype=params_dtype,
            )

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
        arguments = own_arguments()
        if inference_params is not None and is_tracing():
            return run_eagerly(TransformerLayer.forward, arguments, f"{_OP}: inference_params is given")
        request = self._read_request(arguments, _SELF_NAMES, self.self_attn_mask_type, self.window_size)
        cross_request = None
        if self.layer_type == "decoder":
            _attention.check_encoder_output(_OP, encoder_output)
            cross_request = self._read_request(
                arguments, _CROSS_NAMES, self.enc_dec_attn_mask_type, self.enc_dec_window_size
            )
            request = request.among_queries()
        elif enc_dec_attn_mask_type or enc_dec_window_size or not (encoder_output is enc_dec_attn_mask is None):
            _refuse_in_encoder(arguments)
        if inference_params is not None and self.training and self.drop_path_rate:
            raise ValueError(
                f"{_OP}: drop_path_rate is {self.drop_path_rate} and the layer is training, but inference_params is "
                "given, and a sequence cannot be dropped step by step. Call eval()."
            )
        if not (self._fuses() and inference_layers.appends_natively(inference_params)):
            shared = {"is_first_microbatch": is_first_microbatch, "rotary_pos_emb": rotary_pos_emb}
            return self._call_children(hidden_states, request, cross_request, encoder_output, shared)

        modules: Any = self._modules
        inputs, attention = self._inputs(hidden_states), modules["self_attention"]
        calls: tuple[Any, ...] = (attention._describe_call(inputs, request, rotary_pos_emb, None),)
        children = *modules.values(), *attention._modules.values()
        if cross_request:
            cross = modules["inter_attention"]
            calls += (cross._describe_call(inputs, cross_request, rotary_pos_emb, encoder_output),)
            children += (*cross._modules.values(),)
        return self._run_blocks(inputs, is_first_microbatch, calls, children)[0]

    def _fuses(self) -> bool:
        children: Any = self._modules
        attention, cross, mlp = children["self_attention"], children.get("inter_attention"), children["layernorm_mlp"]
        return (
            is_fusable(attention, MultiheadAttention)
            and attention._fuses()
            and (cross is None or (is_fusable(cross, MultiheadAttention) and cross._fuses()))
            and is_fusable(mlp, LayerNormMLP)
            and not mlp.delay_wgrad_compute
            and (not self.output_layernorm or is_fusable_norm(children["layernorm"]))
        )

    def _dropout(self, description: ForwardDescription) -> _specs.Dropout | None:
        dropout = description.dropout(self.hidden_dropout, self.training)
        return self._context.dropout(self._parallelism.dropout(_OP, dropout))

    def _dropout_and_path(self, description: ForwardDescription, starts: _specs.Slot | None) -> _specs.Dropout | None:
        """`starts` are those of packed sequences."""
        dropout = description.dropout(self.hidden_dropout, self.training, self.drop_path_rate)
        dropout = self._context.dropout(self._parallelism.dropout(_OP, dropout))
        if dropout is None or not dropout.path_probability:
            return dropout
        return dropout._replace(sequence_first=self.attn_input_format == "sbhd", starts=starts)

    def _describe_blocks(self, blocks: Blocks, *options: Any) -> Sequence[_specs.Block]:
        def with_residual(block: _specs.Block, dropout: _specs.Dropout | None) -> _specs.Block:
            after_norm = bool(self.apply_residual_connection_post_layernorm and block.norm)
            return block._replace(
                return_norm_output=False, dropout=dropout, residual=True, residual_after_norm=after_norm
            )

        extents = options[0].attention.query_extents
        starts = extents.starts if extents else None
        attention = self.self_attention._describe(blocks, True, options[0])
        chain = [with_residual(attention, self._dropout_and_path(blocks, starts))]
        if self.layer_type == "decoder":
            cross = self.inter_attention._describe(blocks, True, options[1])
            chain.append(with_residual(cross, self._dropout(blocks)))
        mlp = self.layernorm_mlp._describe(blocks, True)
        if self.parallel_attention_mlp:  # One mask serves the sum of both.
            chain.append(with_residual(mlp, chain[0].dropout)._replace(parallel=True))
        else:
            chain.append(with_residual(mlp, self._dropout_and_path(blocks, starts)))
        if self.output_layernorm:
            chain.append(_specs.Block((), self.layernorm._describe(blocks)))
        return chain

    def _call_children(
        self,
        x: torch.Tensor,
        request: Request,
        cross_request: Request | None,
        encoder_output: torch.Tensor | None,
        shared: dict[str, Any],
    ) -> torch.Tensor:
        """`shared` are the keywords that both attentions take."""

        def dropout_and_path(call: ForwardDescription) -> _specs.Dropout | None:
            packed = self.attn_input_format == "thd" and self.drop_path_rate
            queries = request.sequences(_OP, "thd", False)[0] if packed else None
            starts = call.add("cu_seqlens_q", queries.starts_on(_OP, call.device)) if queries else None
            return self._dropout_and_path(call, starts)

        after_norm, microbatch = self.apply_residual_connection_post_layernorm, shared["is_first_microbatch"]
        returned = self.self_attention(x, **request.keywords(), **shared)
        if self.parallel_attention_mlp:
            both = add_residual(_OP, self.layernorm_mlp(x, is_first_microbatch=microbatch), returned)
            return add_residual(_OP, both, x, dropout_and_path)
        x = add_residual(_OP, *_with_residual(returned, x, after_norm and not self.output_layernorm), dropout_and_path)
        if cross_request:
            returned = self.inter_attention(x, encoder_output=encoder_output, **cross_request.keywords(), **shared)
            x = add_residual(_OP, *_with_residual(returned, x, after_norm), self._dropout)
        returned = self.layernorm_mlp(x, is_first_microbatch=microbatch)
        x = add_residual(_OP, *_with_residual(returned, x, after_norm), dropout_and_path)
        return self.layernorm(x) if self.output_layernorm else x


def _with_residual(returned: Any, x: torch.Tensor, after_norm: bool) -> tuple[Any, torch.Tensor]:
    """A child's output, and what is added to it: its input `x`, or its norm's output, which it `returned` last."""
    if not after_norm:
        return returned, x
    return returned[:-1] if len(returned) > 2 else returned[0], returned[-1]
