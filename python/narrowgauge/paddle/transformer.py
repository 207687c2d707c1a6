"""TransformerLayer."""

from typing import Any

import paddle

from narrowgauge import _arguments, _attention, _specs
from narrowgauge.paddle import _masks, rope
from narrowgauge.paddle._call import Call
from narrowgauge.paddle._layer import NATIVE, Attribute, Layer
from narrowgauge.paddle._parallel import Ranks
from narrowgauge.paddle._products import ProductLayer, as_sequences
from narrowgauge.paddle.dot_product_attention import Scores
from narrowgauge.paddle.layernorm_mlp import LayerNormMLP
from narrowgauge.paddle.multi_head_attention import MultiHeadAttention
from narrowgauge.paddle.norm import LayerNorm, RMSNorm

__all__ = ["TransformerLayer"]

_OP = "TransformerLayer"
_SELF_NAMES = _attention.MaskNames(type="self_attn_mask_type")
_CROSS_NAMES = _attention.MaskNames("enc_dec_attn_mask")


class TransformerLayer(Layer):
    """`x += dropout(self_attention(x))`, then `x += dropout(layernorm_mlp(x))`, where each child begins with a norm.

    A decoder has `x += dropout(inter_attention(x, encoder_output))` between the two; RoPE and the attention bias are
    its self-attention's alone. `apply_residual_connection_post_layernorm` adds each child's normalized input in place
    of `x`, and `output_layernorm` moves the first norm to the layer's end. The input and the other options are those
    of `MultiHeadAttention` and `LayerNormMLP`.

    On one rank the layer is one native pass and one autograd node, unless a child is hooked or replaced, in which
    case it calls its children. On several, each dropout draws from the generator that its `*_rng_state_name` names.
    """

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
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        max_sequence_length: int | None = None,
        self_attn_mask_type: str = "causal",
        params_dtype: Any = None,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        layer_type: str = "encoder",
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        activation: str = "gelu",
        set_parallel_mode: bool = False,
        sequence_parallel: bool = False,
        tp_group: Any = None,
        fuse_wgrad_accumulation: bool = False,
        attention_dropout_rng_state_name: str = "local_seed",
        hidden_dropout_rng_state_name: str = "global_seed",
        backend: str = NATIVE,
    ) -> None:
        super().__init__(backend, params_dtype)
        _arguments.choose(_OP, "layer_type", layer_type, ("encoder", "decoder"))
        _masks.mask_type(_OP, "self_attn_mask_type", self_attn_mask_type)
        self._ranks = ranks = Ranks.of(_OP, "set_parallel_mode=True", set_parallel_mode, tp_group, sequence_parallel)
        if ranks.sequence_parallel and hidden_dropout_rng_state_name == "global_seed":
            hidden_dropout_rng_state_name = "local_seed"  # The ranks hold different tokens, so their masks must differ.
        self.hidden_dropout_rng_state_name = hidden_dropout_rng_state_name
        self.hidden_dropout = _arguments.probability(_OP, "hidden_dropout", hidden_dropout)
        self.layer_type = layer_type
        self.max_sequence_length = max_sequence_length
        self.apply_residual_connection_post_layernorm = after_norm = apply_residual_connection_post_layernorm
        self.output_layernorm = output_layernorm

        norm: dict[str, Any] = {
            "zero_centered_gamma": zero_centered_gamma,
            "sequence_parallel": ranks.sequence_parallel,
            "backend": backend,
            "params_dtype": params_dtype,
        }
        shared: dict[str, Any] = norm | {
            "weight_attr": weight_attr,
            "bias_attr": bias_attr,
            "normalization": normalization,
            "set_parallel_mode": ranks.size > 1,
            "tp_group": ranks.group,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
        }
        attention: dict[str, Any] = shared | {
            "hidden_size": hidden_size,
            "num_attention_heads": num_attention_heads,
            "attention_dropout": attention_dropout,
            "layernorm_epsilon": layernorm_epsilon,
            "max_sequence_length": max_sequence_length,
            "num_gqa_groups": num_gqa_groups,
            "rng_state_name": attention_dropout_rng_state_name,
        }
        self.self_attention = MultiHeadAttention(
            attn_mask_type=self_attn_mask_type,
            input_layernorm=not output_layernorm,
            return_layernorm_output=after_norm and not output_layernorm,
            **attention,
        )
        if layer_type == "decoder":
            self.inter_attention = MultiHeadAttention(
                attn_mask_type="padding",
                input_layernorm=True,
                return_layernorm_output=after_norm,
                attention_type="cross",
                **attention,
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            activation=activation,
            return_layernorm_output=after_norm,
            **shared,
        )
        if output_layernorm:
            self.layernorm = (RMSNorm if normalization == "RMSNorm" else LayerNorm)(
                hidden_size, layernorm_epsilon, **norm
            )

    def forward(
        self,
        hidden_states: paddle.Tensor,
        attention_mask: paddle.Tensor | None = None,
        encoder_output: paddle.Tensor | None = None,
        enc_dec_attn_mask: paddle.Tensor | None = None,
        rotary_pos_emb: rope.Tables | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: paddle.Tensor | None = None,
        set_zero: bool = True,
        recompute_core_attention: bool = False,
        is_first_microbatch: bool | None = None,
    ) -> paddle.Tensor:
        self._check_cross_arguments(encoder_output=encoder_output, enc_dec_attn_mask=enc_dec_attn_mask)
        both = set_zero, recompute_core_attention
        scores = Scores(attention_mask, core_attention_bias_type, core_attention_bias, *both, _SELF_NAMES)
        cross_scores = Scores(enc_dec_attn_mask, "no_bias", None, *both, _CROSS_NAMES)
        if self._fuses():
            return self._run(hidden_states, scores, rotary_pos_emb, cross_scores, encoder_output, is_first_microbatch)

        after_norm, x = self.apply_residual_connection_post_layernorm, hidden_states
        shared = recompute_core_attention, is_first_microbatch
        returned = self.self_attention(x, attention_mask, None, rotary_pos_emb, *scores[1:4], *shared)
        x = self._add_residual(*(returned if after_norm and not self.output_layernorm else (returned, x)))
        if encoder_output is not None:
            returned = self.inter_attention(x, enc_dec_attn_mask, encoder_output, None, *cross_scores[1:4], *shared)
            x = self._add_residual(*(returned if after_norm else (returned, x)))
        returned = self.layernorm_mlp(x, *([] if is_first_microbatch is None else [is_first_microbatch]))
        x = self._add_residual(*(returned if after_norm else (returned, x)))
        return self.layernorm(x) if self.output_layernorm else x

    def _check_cross_arguments(self, **arguments: paddle.Tensor | None) -> None:
        if self.layer_type == "decoder":
            _attention.check_encoder_output(_OP, arguments["encoder_output"])
            return
        for name, value in arguments.items():
            _attention.refuse_in_encoder(_OP, name, value)

    def _fuses(self) -> bool:
        children = self._sub_layers
        attentions = [children[name] for name in ("self_attention", "inter_attention") if name in children]
        return (
            self._ranks.size == 1
            and all(self._may_fuse(child, MultiHeadAttention) and child._fuses() for child in attentions)
            and self._may_fuse(children["layernorm_mlp"], LayerNormMLP)
            and (not self.output_layernorm or any(self._may_fuse(self.layernorm, of) for of in (LayerNorm, RMSNorm)))
        )

    def _dropout(self, call: Call) -> _specs.Dropout | None:
        return call.dropout(
            self.hidden_dropout, self.training, self._ranks.generator(self.hidden_dropout_rng_state_name)
        )

    def _add_residual(self, out: paddle.Tensor, residual: paddle.Tensor) -> paddle.Tensor:
        call = Call(_OP, "a child's output", out)
        return call(_specs.BiasDropoutAddPass(0, None, self._dropout(call), call.add("the input", residual)))[0]

    def _run(
        self,
        x: paddle.Tensor,
        scores: Scores,
        tables: rope.Tables | None,
        cross_scores: Scores,
        encoder_output: paddle.Tensor | None,
        is_first_microbatch: bool | None,
    ) -> paddle.Tensor:
        """The whole layer, as one pass."""
        sequences = as_sequences(_OP, x, self.max_sequence_length)
        blocks = self._start(sequences, is_first_microbatch)

        def with_residual(block: _specs.Block, opening: ProductLayer) -> _specs.Block:
            norm = opening._describe_layer_norm(blocks)
            after_norm = bool(self.apply_residual_connection_post_layernorm and norm)
            return block._replace(
                norm=norm, dropout=self._dropout(blocks), residual=True, residual_after_norm=after_norm
            )

        attention, mlp = self.self_attention, self.layernorm_mlp
        angles = None if tables is None else rope.angles_of(_OP, tables)
        chain = [with_residual(attention._describe(blocks, scores, angles, None), attention._opening)]
        if encoder_output is not None:
            cross = self.inter_attention
            chain.append(with_residual(cross._describe(blocks, cross_scores, None, encoder_output), cross._opening))
        chain.append(with_residual(mlp._describe(blocks), mlp))
        if self.output_layernorm:
            chain.append(_specs.Block((), self.layernorm._describe(blocks)))
        (out,) = blocks.run_chain(chain)
        return out if sequences is x else out.flatten(0, 1)
