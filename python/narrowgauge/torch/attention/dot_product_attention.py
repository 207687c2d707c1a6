"""DotProductAttention."""

from collections.abc import Callable
from typing import Any

import torch

from narrowgauge import _arguments, _attention, _specs
from narrowgauge._specs.parallel import AlibiSlopesPass
from narrowgauge.torch import _recompute, _repeats, _rng
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._compiler import is_tracing, own_arguments, run_eagerly
from narrowgauge.torch._plans import Description
from narrowgauge.torch._sharding import shard_marks
from narrowgauge.torch.attention import _fp8, inference_layers
from narrowgauge.torch.attention._base import AttentionModule
from narrowgauge.torch.attention._context_parallel import ContextParallelism
from narrowgauge.torch.tensor._encoded import Encoded

__all__ = ["DotProductAttention"]

_NAMES = _attention.MaskNames()


class DotProductAttention(_fp8.Fp8AttentionModule, AttentionModule):
    """`softmax(query @ key.T * softmax_scale + bias) @ value`, in memory that is linear in the length.

    Inputs are [sequence, batch, heads, size] ("sbhd"), [batch, sequence, heads, size] ("bshd") or packed sequences,
    [tokens, heads, size] ("thd"), with any strides; the result has its heads merged. Keys and values have
    `num_gqa_groups` heads. `kv_channels` is the head size, or a pair of those of keys and values. Masks are True
    where a key is hidden. Padding, and a query that sees no key, give zeros. With `tp_size`, the tensors hold one
    rank's share of the heads, and with `cp_group` its share of the tokens: see `set_context_parallel_group`.

    The attribute `backend` is "fastest", or forces "cudnn" or "tiled". `deterministic` asks for repeatable gradients,
    as `torch.use_deterministic_algorithms` does of all modules. With `fp8_backward` False, attention that is FP8
    forward has an ordinary backward pass on the values of its codes.
    """

    softmax_offset: torch.Tensor | None
    running_max_logit: torch.Tensor | None = None  # Set by `track_max_logit`.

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
        super().__init__()
        op = self._op
        parallelism = self._share_among_ranks(op, locals())
        _rng.check_tracker(op, get_rng_state_tracker)
        _arguments.choose(op, "softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        _arguments.choose(op, "attention_type", attention_type, ("self", "cross"))
        self.window_size = _attention.window_size(op, _NAMES, attn_mask_type, window_size)
        self.qkv_format = _attention.layout(op, "qkv_format", qkv_format)
        self._read_heads(num_attention_heads, num_gqa_groups)
        sizes: Any = kv_channels
        key_size, value_size = sizes if isinstance(sizes, tuple | list) and len(sizes) == 2 else (sizes, sizes)
        self.hidden_size_per_attention_head_k = _arguments.count(op, "kv_channels", key_size, least=1)
        self.hidden_size_per_attention_head_v = _arguments.count(op, "kv_channels", value_size, least=1)
        self.attention_dropout = _arguments.probability(op, "attention_dropout", attention_dropout)
        self.softmax_scale = (
            key_size**-0.5 if softmax_scale is None else _arguments.number(op, "softmax_scale", softmax_scale)
        )
        self.attn_mask_type = attn_mask_type
        self.attention_type = attention_type
        self.layer_number = None if layer_number is None else _arguments.count(op, "layer_number", layer_number)
        self.softmax_type = softmax_type
        self.return_max_logit = return_max_logit
        self.get_rng_state_tracker = get_rng_state_tracker  # Dropout draws from its default stream.
        self.backend = "fastest"
        self.deterministic = False
        if softmax_type == "learnable":
            self._add_parameter("softmax_offset", (self.num_attention_heads_per_partition,), torch.nn.init.zeros_)
            self._mark("softmax_offset", shard_marks(0))
        else:
            self.register_parameter("softmax_offset", None)
        # Not by the public method, which a subclass may have overridden with one that needs its own attributes.
        AttentionModule.set_context_parallel_group(self, cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def _sharing_ranks(self) -> int:
        return super()._sharing_ranks() * self._context.size

    def _check_context(self, op: str, context: ContextParallelism) -> None:
        context.check_heads(op, self.num_attention_heads_per_partition, self.num_gqa_groups_per_partition)

    def _describe(self, blocks: Blocks, attention: _specs.Attention) -> _specs.Attention:
        """Adds the module's own options to those of a call."""
        _attention.checked_backend(blocks.op, "backend", self.backend)
        sizes = self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v
        if attention.alibi and attention.alibi_slopes is None and self.tp_size > 1:
            attention = attention._replace(alibi_slopes=blocks.add("alibi_slopes", self._own_slopes(blocks)))
        dropout = largest = None
        if self.training and self.attention_dropout:
            dropout = _specs.Dropout(float(self.attention_dropout), blocks.random_state(self.get_rng_state_tracker))
        if self.training and self.running_max_logit is not None:
            largest = blocks.repeating(_repeats.discarded, blocks.add("max_logit", self.running_max_logit))
        fp8 = self._describe_fp8(blocks)
        return attention._replace(
            heads=_specs.Heads(self.num_attention_heads_per_partition, self.num_gqa_groups_per_partition, *sizes),
            scale=float(self.softmax_scale),
            has_sink=self.softmax_type != "vanilla",
            sink_logits=blocks.add_parameter(self, "softmax_offset") if self.softmax_type == "learnable" else None,
            dropout=dropout,
            wants_max_logit=bool(self.return_max_logit),
            running_max_logit=largest,
            backend=self.backend,
            deterministic=attention.deterministic or bool(self.deterministic),
            fp8=fp8,
            context=self._context.describe(blocks.op, self._own_mode(blocks.mode), fp8),
        )

    def _own_slopes(self, blocks: Blocks) -> torch.Tensor:
        """ALiBi's default slopes depend on a head's place among those of all ranks."""
        description = Description(blocks.op, ["the input"])
        description.spec = AlibiSlopesPass(self.num_attention_heads)
        with torch.inference_mode(False):
            plan, slots = description.run((torch.empty(1, device=blocks.device),))
        slopes: torch.Tensor = plan.results(slots)[0]
        return slopes.chunk(self.tp_size)[self._parallelism.rank(blocks.op)]

    def _describe_pass(self, blocks: Blocks, dtype: str | None, tf32: bool, *options: Any) -> tuple[Any, ...]:
        attention, *codes = options
        return _specs.AttentionPass(0, 1, 2, self._describe(blocks, attention), dtype, *codes)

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
        num_splits: int | None = None,
    ) -> Any:
        """With `return_max_logit`, the result is a pair whose second is each head's largest score.

        `num_splits` sets into how many parts decoding splits the keys; None and 0 leave that to the library. Under a
        recipe with `fp8_dpa` or `fp8_mha`, a `Float8Tensor` is read as it is, and `fp8_output` returns one.
        """
        arguments = own_arguments()
        op, heads = self._op, (query_layer, key_layer, value_layer)
        if is_tracing() and (inference_params is not None or fp8_output or any(isinstance(t, Encoded) for t in heads)):
            feature = f"{op}: it has inference_params, fp8_output or a quantized input"
            return run_eagerly(DotProductAttention.forward, arguments, feature)
        request = self._read_request(arguments, _NAMES, self.attn_mask_type, self.window_size)
        layout = self.qkv_format if qkv_format is None else _attention.layout(op, "qkv_format", qkv_format)
        context, cross = self._context, self.attention_type == "cross"
        takes_codes = inference_params is None and context.size == 1  # Each rank's would have a scale of their own.
        inputs, codes = _fp8.read_inputs(op, self, _recompute.mode_for(self), heads, takes_codes, fp8_output)
        if context.is_on:
            context.check_call(op, request, layout, (query_layer, key_layer), cross)
        if inference_params is None:
            attention = request.describe(inputs, layout, key_layer, cross, context.size)
        else:
            attention = inference_layers.describe_attention(request, inputs, layout, self)
        if num_splits is not None:
            attention = attention._replace(splits=_arguments.count(op, "num_splits", num_splits))
        results = self._run_blocks(inputs, None, (attention, *codes))
        if fp8_output:
            results = _fp8.with_quantized_output(results)
        return results if self.return_max_logit else results[0]

    def extra_repr(self) -> str:
        return f"heads={self.num_attention_heads}, groups={self.num_gqa_groups}, mask={self.attn_mask_type}"
