"""MultiHeadAttention."""

from functools import partial
from typing import Any

import paddle

from narrowgauge import _arguments, _attention, _specs
from narrowgauge.paddle import rope
from narrowgauge.paddle._blocks import Blocks
from narrowgauge.paddle._layer import NATIVE, Attribute, Layer
from narrowgauge.paddle._parallel import Ranks
from narrowgauge.paddle._plans import plain
from narrowgauge.paddle._products import as_sequences, run_block
from narrowgauge.paddle._recompute import recompute
from narrowgauge.paddle.dot_product_attention import DotProductAttention, Scores
from narrowgauge.paddle.linear import LayerNormLinear, Linear

__all__ = ["MultiHeadAttention"]

_OP = "MultiHeadAttention"


class MultiHeadAttention(Layer):
    """An optional norm, the projections of queries, keys and values, RoPE, attention and the output projection.

    The input is [batch, length, hidden], or [batch * max_sequence_length, hidden]. The QKV weight holds all queries,
    all keys and all values. Cross-attention projects keys and values from `encoder_output`, with a weight of their
    own. `set_parallel_mode` gives each rank a share of the heads, and dropout then draws from the generator
    `rng_state_name`. On one rank the layer is one native pass, unless a child is hooked or replaced, in which case it
    calls its children.
    """

    @_arguments.on_behalf_of(_OP)
    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        max_sequence_length: int | None = None,
        attn_mask_type: str = "causal",
        params_dtype: Any = None,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        set_parallel_mode: bool = False,
        sequence_parallel: bool = False,
        tp_group: Any = None,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        rng_state_name: str = "local_seed",
        backend: str = NATIVE,
    ) -> None:
        super().__init__(backend, params_dtype)
        _arguments.number(_OP, "layernorm_epsilon", layernorm_epsilon, least=0)
        _arguments.choose(_OP, "attention_type", attention_type, ("self", "cross"))
        _arguments.choose(_OP, "normalization", normalization, ("LayerNorm", "RMSNorm"))
        if return_layernorm_output and not input_layernorm:
            raise ValueError(
                f"{_OP}: return_layernorm_output is True, but there is no norm. Pass input_layernorm=True."
            )
        if max_sequence_length is not None:
            _arguments.count(_OP, "max_sequence_length", max_sequence_length, least=1)
        groups = _attention.kv_head_count(_OP, num_attention_heads, num_gqa_groups)
        size, rest = divmod(_arguments.count(_OP, "hidden_size", hidden_size, least=1), num_attention_heads)
        if rest:
            raise ValueError(
                f"{_OP}: hidden_size is {hidden_size}. Pass a multiple of the {num_attention_heads} heads."
            )
        self._ranks = ranks = Ranks.of(_OP, "set_parallel_mode=True", set_parallel_mode, tp_group, sequence_parallel)
        self.max_sequence_length = max_sequence_length
        self.attention_type = attention_type
        self.input_layernorm = input_layernorm
        self.return_layernorm_output = return_layernorm_output

        core = DotProductAttention(
            num_attention_heads, size, groups, attention_dropout, attn_mask_type, attention_type, ranks.size, backend
        )
        core._generator = ranks.generator(rng_state_name)
        shared: dict[str, Any] = {
            "weight_attr": weight_attr,
            "bias_attr": bias_attr,
            "sequence_parallel": sequence_parallel,
            "tp_group": ranks.group,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "backend": backend,
            "params_dtype": params_dtype,
        }
        projection: dict[str, Any] = shared | {"parallel_mode": "column" if ranks.size > 1 else None}
        cross, key_value_size = attention_type == "cross", 2 * groups * size
        outputs = hidden_size if cross else hidden_size + key_value_size
        first: Layer
        if input_layernorm:
            first = LayerNormLinear(
                hidden_size,
                outputs,
                layernorm_epsilon,
                normalization=normalization,
                return_layernorm_output=return_layernorm_output,
                zero_centered_gamma=zero_centered_gamma,
                **projection,
            )
            self._first = "layernorm_query" if cross else "layernorm_qkv"
        else:
            first = Linear(hidden_size, outputs, **projection)
            self._first = "query_layer" if cross else "qkv"
        self.add_sublayer(self._first, first)
        if cross:
            self.key_value = Linear(hidden_size, key_value_size, **projection)
        self._heads = core._heads
        self.core_attention = core
        self.proj = Linear(hidden_size, hidden_size, parallel_mode="row" if ranks.size > 1 else None, **shared)

    @property
    def _opening(self) -> Any:
        """The child that reads the input."""
        return self._sub_layers[self._first]

    def _fuses(self) -> bool:
        children = self._sub_layers
        return (
            self._may_fuse(self._opening, LayerNormLinear if self.input_layernorm else Linear)
            and self._may_fuse(children["core_attention"], DotProductAttention)
            and self._may_fuse(children["proj"], Linear)
            and (self.attention_type == "self" or self._may_fuse(children["key_value"], Linear))
        )

    def _describe(
        self, blocks: Blocks, scores: Scores, angles: paddle.Tensor | None, encoder_output: paddle.Tensor | None
    ) -> _specs.Block:
        """All but the norm."""
        children = (self._opening, self.proj) if encoder_output is None else (self._opening, self.key_value, self.proj)
        linears = tuple(child._describe_product(blocks) for child in children)
        table = blocks.add_optional("rotary_pos_emb", angles)
        stage = _specs.MultiHeadAttention(
            self.core_attention._describe(blocks, scores),
            blocks.add_optional("encoder_output", encoder_output),
            None if table is None else _specs.Rope(table, table, False, False),
        )
        return _specs.Block(linears, attention=stage)

    def forward(
        self,
        hidden_states: paddle.Tensor,
        attention_mask: paddle.Tensor | None = None,
        encoder_output: paddle.Tensor | None = None,
        rotary_pos_emb: rope.Tables | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: paddle.Tensor | None = None,
        set_zero: bool = True,
        recompute_core_attention: bool = False,
        is_first_microbatch: bool | None = None,
    ) -> Any:
        """Returns the output, and then the norm's output if that is asked for."""
        if (encoder_output is None) == (self.attention_type == "cross"):
            remedy = "Pass what keys and values come from" if encoder_output is None else "Leave it out"
            raise ValueError(
                f"{_OP}: encoder_output is {_arguments.show(encoder_output)}, but attention_type is "
                f"'{self.attention_type}'. {remedy}."
            )
        scores = Scores(
            attention_mask, core_attention_bias_type, core_attention_bias, set_zero, recompute_core_attention
        )
        angles = None if rotary_pos_emb is None else rope.angles_of(_OP, rotary_pos_emb)
        if not self._fuses():
            return self._call_children(hidden_states, scores, angles, encoder_output, is_first_microbatch)
        if encoder_output is not None and self._ranks.size > 1:
            encoder_output = self._ranks.enter(_OP, plain(_OP, "encoder_output", encoder_output))
        describe = partial(self._describe, scores=scores, angles=angles, encoder_output=encoder_output)
        arrange = partial(as_sequences, _OP, length=self.max_sequence_length)
        return run_block(self, hidden_states, is_first_microbatch, describe, (self._opening, self.proj), arrange)

    def _call_children(
        self,
        x: paddle.Tensor,
        scores: Scores,
        angles: paddle.Tensor | None,
        encoder_output: paddle.Tensor | None,
        is_first_microbatch: bool | None,
    ) -> Any:
        # A replacement, such as a plain Linear, may not know this keyword.
        microbatch = {} if is_first_microbatch is None else {"is_first_microbatch": is_first_microbatch}
        returned = self._opening(x, **microbatch)
        projected, *norm_output = returned if self.return_layernorm_output else (returned,)
        queries, keys, size, _ = self._heads
        heads = as_sequences(_OP, projected, self.max_sequence_length).unflatten(-1, [-1, size])
        if encoder_output is None:
            query, heads = heads[:, :, :queries], heads[:, :, queries:]
        else:
            query, heads = heads, self.key_value(encoder_output, **microbatch).unflatten(-1, [-1, size])
        key, value = heads[:, :, :keys], heads[:, :, keys:]
        if angles is not None:
            query, key = rope.rotate(_OP, "the queries", query, angles), rope.rotate(_OP, "the keys", key, angles)
        attend = partial(recompute, self.core_attention) if scores.recompute else self.core_attention
        context = attend(query, key, value, *scores[:4]).reshape([*projected.shape[:-1], queries * size])
        out = self.proj(context, **microbatch)
        return (out, *norm_output) if norm_output else out
