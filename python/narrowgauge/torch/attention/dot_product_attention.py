"""DotProductAttention."""

from collections.abc import Callable
from typing import Any

import torch

from narrowgauge import _arguments, _specs
from narrowgauge.torch._call import Call, ForwardDescription, autocast_dtype
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._module import Module, refuse_parallelism
from narrowgauge.torch.attention import _options

__all__ = ["DotProductAttention"]


class DotProductAttention(Module):
    """`softmax(query @ key.T * softmax_scale) @ value`, in memory that is linear in the length.

    Inputs are [sequence, batch, heads, size] ("sbhd") or [batch, sequence, heads, size] ("bshd"), with any
    strides; the result has its heads merged. Keys and values have `num_gqa_groups` heads. `kv_channels` is the
    head size, or a pair of those of keys and values. The mask is "causal" (top-left) or "no_mask".
    """

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
    ) -> None:
        super().__init__(dtype=torch.float32)
        op = self._op
        refuse_parallelism(op, locals())
        _arguments.only(op, "cp_comm_type", cp_comm_type, "p2p")
        _arguments.refuse(op, return_max_logit=return_max_logit)
        _arguments.choose(op, "softmax_type", softmax_type, ("vanilla",), ("off-by-one", "learnable"))
        _arguments.choose(op, "attention_type", attention_type, ("self", "cross"))
        _options.is_causal(op, "attn_mask_type", attn_mask_type, window_size)
        _options.is_sequence_first(op, "qkv_format", qkv_format)
        self.num_gqa_groups = _options.kv_head_count(op, num_attention_heads, num_gqa_groups)
        self.num_attention_heads = int(num_attention_heads)
        sizes: Any = kv_channels
        key_size, value_size = sizes if isinstance(sizes, tuple | list) and len(sizes) == 2 else (sizes, sizes)
        self.hidden_size_per_attention_head_k = _arguments.count(op, "kv_channels", key_size, least=1)
        self.hidden_size_per_attention_head_v = _arguments.count(op, "kv_channels", value_size, least=1)
        self.attention_dropout = _arguments.probability(op, "attention_dropout", attention_dropout)
        self.softmax_scale = (
            key_size**-0.5 if softmax_scale is None else _arguments.number(op, "softmax_scale", softmax_scale)
        )
        self.qkv_format = qkv_format
        self.attn_mask_type = attn_mask_type
        self.attention_type = attention_type
        self.layer_number = layer_number

    def _describe(self, description: ForwardDescription, causal: bool, deterministic: bool) -> _specs.Attention:
        dropout = description.dropout(self.attention_dropout, self.training)
        return _specs.Attention(causal, float(self.softmax_scale), dropout, deterministic)

    @not_compiled
    def forward(
        self,
        query_layer: torch.Tensor,
        key_layer: torch.Tensor,
        value_layer: torch.Tensor,
        attention_mask: Any = None,
        qkv_format: str | None = None,
        cu_seqlens_q: torch.Tensor | None = None,
        cu_seqlens_kv: torch.Tensor | None = None,
        cu_seqlens_q_padded: torch.Tensor | None = None,
        cu_seqlens_kv_padded: torch.Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: Any = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
        num_splits: int = 1,
    ) -> torch.Tensor:
        op = self._op
        _options.check_forward(op, locals())
        _arguments.only(op, "num_splits", num_splits, 1)
        causal = _options.is_causal(op, "attn_mask_type", attn_mask_type or self.attn_mask_type, window_size)
        sequence_first = _options.is_sequence_first(op, "qkv_format", qkv_format or self.qkv_format)
        call = Call(op, "query_layer", query_layer)
        key, value = call.add("key_layer", key_layer), call.add("value_layer", value_layer)
        for name, tensor, heads, size in (
            ("query_layer", query_layer, self.num_attention_heads, self.hidden_size_per_attention_head_k),
            ("key_layer", key_layer, self.num_gqa_groups, self.hidden_size_per_attention_head_k),
            ("value_layer", value_layer, self.num_gqa_groups, self.hidden_size_per_attention_head_v),
        ):
            if tensor.shape[2:] != (heads, size):
                leading = "sequence, batch" if sequence_first else "batch, sequence"
                raise ValueError(
                    f"{op}: {name} has shape {list(tensor.shape)}. Pass one of [{leading}, {heads}, {size}]."
                )
        attention = self._describe(call, causal, torch.are_deterministic_algorithms_enabled())
        return call(_specs.AttentionPass(0, key, value, attention, sequence_first, autocast_dtype(query_layer)))

    def extra_repr(self) -> str:
        return f"heads={self.num_attention_heads}, groups={self.num_gqa_groups}, mask={self.attn_mask_type}"
