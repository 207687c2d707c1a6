"""DotProductAttention."""

from typing import NamedTuple

import paddle

from narrowgauge import _arguments, _attention, _modes, _specs
from narrowgauge.paddle import _masks, _settings
from narrowgauge.paddle._blocks import Blocks
from narrowgauge.paddle._layer import NATIVE, RecipeLayer
from narrowgauge.paddle._parallel import Ranks

__all__ = ["DotProductAttention"]


class Scores(NamedTuple):
    """What one call does to attention's scores."""

    attention_mask: paddle.Tensor | None
    core_attention_bias_type: str
    core_attention_bias: paddle.Tensor | None
    set_zero: bool
    recompute: bool = False  # Whether backward attends again, so that only the inputs are kept.
    names: _attention.MaskNames = _attention.MaskNames()


class DotProductAttention(RecipeLayer):
    """`softmax(query @ key.T / sqrt(kv_channels) + bias) @ value`, in memory that is linear in the length.

    Inputs and the result are [batch, length, heads, size], with any strides. Keys and values have `num_gqa_groups`
    heads. With `tp_size`, the tensors hold one rank's share of the heads. A mask broadcasts to [batch, heads, queries,
    keys], is True where a key is hidden, and needs a padding type or "arbitrary". Under the former, one of [batch, 1,
    1, keys] marks padding, which costs no work. Padding, and a query that sees no key, give zeros.

    The attribute `attention_backend` may force "cudnn" or "tiled". With `repeatable_gradients`, those repeat bit for
    bit whatever Paddle's flag says.
    """

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int,
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.1,
        attn_mask_type: str = "causal",
        attention_type: str = "self",
        tp_size: int = 1,
        backend: str = NATIVE,
    ) -> None:
        super().__init__(3, backend, "float32")  # src/layers/fp8_attention.h has the slots.
        op = self._op
        _masks.mask_type(op, "attn_mask_type", attn_mask_type)
        _arguments.choose(op, "attention_type", attention_type, ("self", "cross"))
        self.num_gqa_groups = _attention.kv_head_count(op, num_attention_heads, num_gqa_groups)
        self.num_attention_heads = int(num_attention_heads)
        self.hidden_size_per_attention_head = size = _arguments.count(op, "kv_channels", kv_channels, least=1)
        self.tp_size = _arguments.count(op, "tp_size", tp_size, least=1)
        ranks = Ranks(size=self.tp_size)
        queries = ranks.share(op, "num_attention_heads", self.num_attention_heads)
        self._heads = _specs.Heads(queries, ranks.share(op, "num_gqa_groups", self.num_gqa_groups), size, size)
        self.attention_dropout = _arguments.probability(op, "attention_dropout", attention_dropout)
        self.attn_mask_type = attn_mask_type
        self.attention_type = attention_type
        self.attention_backend = "fastest"
        self.repeatable_gradients = False
        self._generator: str | None = None  # Of its dropout. A tensor-parallel parent names one.

    def _describe(self, blocks: Blocks, scores: Scores) -> _specs.Attention:
        op, (mask, bias_type, bias, set_zero, recompute, names) = blocks.op, scores
        _arguments.choose(op, "set_zero", set_zero, (True, False))  # Padding is always zeroed.
        _attention.check_bias(op, bias_type, bias)
        kind = _masks.mask_type(op, "attn_mask_type", self.attn_mask_type)
        hidden = None if mask is None else _masks.add_mask(blocks, names.tensor, mask)
        _attention.check_mask(op, names, self.attn_mask_type, mask)
        padding = None
        if kind.padding and mask is not None and self._marks_tokens(mask, blocks):
            padding, hidden = _specs.Extents(padding=hidden), None
        return _specs.Attention(
            "bshd",
            _attention.describe_window(kind, _attention.UNBOUNDED, bias_type),
            padding if self.attention_type == "self" else None,
            padding,
            mask_name=names.tensor,
            hidden=hidden,
            bias=blocks.add_optional("core_attention_bias", bias),
            bias_before_scale=bias_type == "pre_scale_bias",
            alibi=bias_type == "alibi",
            deterministic=bool(self.repeatable_gradients) or _settings.is_deterministic(blocks.place),
            backend=_attention.checked_backend(op, "attention_backend", self.attention_backend),
            heads=self._heads,
            scale=self._heads.key_size**-0.5,
            dropout=blocks.dropout(self.attention_dropout, self.training, self._generator),
            fp8=self._describe_fp8(blocks),
            recompute=bool(recompute),
        )

    @staticmethod
    def _marks_tokens(mask: paddle.Tensor, blocks: Blocks) -> bool:
        return mask.ndim == 4 and list(mask.shape[:3]) == [*blocks.shape[:1], 1, 1]

    def _describe_fp8(self, blocks: Blocks) -> _specs.Fp8Attention | None:
        self._check_recomputation(blocks.mode if blocks.mode.attention else _modes.PLAIN)
        if (attention := blocks.mode.attention) is None:
            return None
        state, backward_state = self._add_states(blocks)
        if backward_state is None:
            return attention._replace(state=state)
        blocks.backward.attention_states.append(backward_state)
        return attention._replace(state=state, state_index=len(blocks.backward.attention_states) - 1)

    def forward(
        self,
        query_layer: paddle.Tensor,
        key_layer: paddle.Tensor,
        value_layer: paddle.Tensor,
        attention_mask: paddle.Tensor | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: paddle.Tensor | None = None,
        set_zero: bool = True,
    ) -> paddle.Tensor:
        blocks = self._start(query_layer, name="query_layer")
        key, value = blocks.add("key_layer", key_layer), blocks.add("value_layer", value_layer)
        scores = Scores(attention_mask, core_attention_bias_type, core_attention_bias, set_zero)
        (merged,) = blocks(_specs.AttentionPass(0, key, value, self._describe(blocks, scores), _settings.amp_dtype()))
        return merged.reshape(query_layer.shape)

    def extra_repr(self) -> str:
        return f"heads={self.num_attention_heads}, groups={self.num_gqa_groups}, mask={self.attn_mask_type}"
