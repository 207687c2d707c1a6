"""MultiheadAttention."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from narrowgauge import _arguments, _specs
from narrowgauge.torch._blocks import Blocks, BlocksModule
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._module import Device, Initializer, is_fusable, refuse_parallelism
from narrowgauge.torch._plans import plain
from narrowgauge.torch._products import with_bias
from narrowgauge.torch.attention import _options
from narrowgauge.torch.attention.dot_product_attention import DotProductAttention
from narrowgauge.torch.attention.rope import apply_rotary_pos_emb
from narrowgauge.torch.linear import LayerNormLinear, Linear

__all__ = ["MultiheadAttention"]

# One table of angles, or one for queries and one for keys.
Angles = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None


def _angle_pair(op: str, angles: Angles) -> tuple[Any, Any]:
    if not isinstance(angles, tuple | list):
        return angles, angles
    if len(angles) != 2:
        raise ValueError(f"{op}: rotary_pos_emb has {len(angles)} entries. Pass one tensor, or a (query, key) pair.")
    if angles[0] is None or angles[1] is None:
        raise TypeError(f"{op}: rotary_pos_emb has an entry of type NoneType. Pass angles for queries and for keys.")
    return angles[0], angles[1]


def angle_tables(op: str, angles: Angles) -> tuple[torch.Tensor, ...]:
    """None, one for both queries and keys, or one for each."""
    if angles is None:
        return ()
    query, key = _angle_pair(op, angles)
    return tuple([plain(op, "rotary_pos_emb", table) for table in ((query,) if key is query else (query, key))])


class MultiheadAttention(BlocksModule):
    """Self-attention: an optional norm, the QKV projection, RoPE, attention and the output projection.

    With `fuse_qkv_params` there is one QKV weight. If `qkv_weight_interleaved`, it holds each key head's queries,
    then that key, then its value; otherwise all queries, all keys and all values. The module is one native pass,
    unless a child is hooked or replaced, in which case it calls its children.
    """

    _op = "MultiheadAttention"

    @_arguments.on_behalf_of("MultiheadAttention")
    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Device = None,
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        op = self._op
        refuse_parallelism(op, locals())
        _arguments.refuse(
            op,
            qk_norm_type=qk_norm_type,
            qk_norm_before_rope=qk_norm_before_rope,
            seq_length=seq_length,
            micro_batch_size=micro_batch_size,
        )
        _arguments.only(op, "qk_norm_eps", qk_norm_eps, 1e-6)
        _arguments.number(op, "layernorm_epsilon", layernorm_epsilon, least=0)
        _arguments.functions(op, output_layer_init_method=output_layer_init_method)
        _arguments.choose(op, "attention_type", attention_type, ("self",), ("cross",))
        _arguments.choose(op, "normalization", normalization, ("LayerNorm", "RMSNorm"))
        if return_layernorm_output and not input_layernorm:
            raise ValueError(f"{op}: return_layernorm_output is True, but there is no norm. Pass input_layernorm=True.")
        self.num_gqa_groups = _options.kv_head_count(op, num_attention_heads, num_gqa_groups)
        self.num_attention_heads = int(num_attention_heads)
        self.hidden_size = _arguments.count(op, "hidden_size", hidden_size, least=1)
        if kv_channels is None and hidden_size < num_attention_heads:
            raise ValueError(
                f"{op}: hidden_size is {hidden_size}, less than the {num_attention_heads} heads. Pass kv_channels."
            )
        size = hidden_size // num_attention_heads if kv_channels is None else kv_channels
        self.hidden_size_per_attention_head = size = _arguments.count(op, "kv_channels", size, least=1)
        self.name = name
        self.layer_number = layer_number
        self.attn_mask_type = attn_mask_type
        self.qkv_format = qkv_format
        self.input_layernorm = input_layernorm
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved = rotary_pos_interleaved

        shared: dict[str, Any] = {
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "bias": bias,
            "params_dtype": params_dtype,
            "device": device,
        }
        rows = {
            "query": num_attention_heads * size,
            "key": self.num_gqa_groups * size,
            "value": self.num_gqa_groups * size,
        }
        qkv: dict[str, Any] = shared | {
            "init_method": init_method,
            "parameters_split": None if fuse_qkv_params else rows,
            "parallel_mode": "column" if set_parallel_mode else None,
        }
        if input_layernorm:
            self.layernorm_qkv = LayerNormLinear(
                hidden_size,
                sum(rows.values()),
                layernorm_epsilon,
                normalization=normalization,
                return_layernorm_output=return_layernorm_output,
                zero_centered_gamma=zero_centered_gamma,
                **qkv,
            )
        else:
            self.qkv = Linear(hidden_size, sum(rows.values()), **qkv)
        self.core_attention = DotProductAttention(
            num_attention_heads,
            size,
            num_gqa_groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            window_size,
            layer_number=layer_number,
            softmax_type=softmax_type,
        )
        self.proj = Linear(
            rows["query"],
            hidden_size,
            init_method=output_layer_init_method,
            return_bias=return_bias,
            parallel_mode="row" if set_parallel_mode else None,
            **shared,
        )

    def _fuses(self) -> bool:
        first, kind = (self.layernorm_qkv, LayerNormLinear) if self.input_layernorm else (self.qkv, Linear)
        proj = self.proj
        return (
            is_fusable(first, kind)
            and is_fusable(self.core_attention, DotProductAttention)
            and is_fusable(proj, Linear)
            # Each module pays its own delayed gradients.
            and not (first.delay_wgrad_compute or proj.delay_wgrad_compute)
        )

    def _describe_blocks(self, blocks: Blocks, *options: Any) -> Sequence[_specs.Block]:
        return (self._describe(blocks, not self.return_bias, *options),)

    def _describe(self, blocks: Blocks, add_bias: bool, tables: int, causal: bool, deterministic: bool) -> _specs.Block:
        """The tables of angles are the inputs from slot 1 on."""
        first = self.layernorm_qkv if self.input_layernorm else self.qkv
        linears = first._describe(blocks), self.proj._describe(blocks, add_bias)
        query_slot, key_slot = (1, tables) if tables else (None, None)
        attention = _specs.SelfAttention(
            self.num_attention_heads,
            self.num_gqa_groups,
            self.hidden_size_per_attention_head,
            bool(self.qkv_weight_interleaved),
            _specs.Rope(query_slot, key_slot, bool(self.rotary_pos_interleaved), self.qkv_format == "sbhd"),
            self.core_attention._describe(blocks, causal, deterministic),
        )
        norm = first._describe_layer_norm(blocks) if self.input_layernorm else None
        return _specs.Block(linears, norm, bool(self.return_layernorm_output), None, attention)

    @not_compiled
    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: Any = None,
        encoder_output: torch.Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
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
    ) -> Any:
        """Returns the output, then the bias if `return_bias`, then the norm's output if that is asked for."""
        op = self._op
        _options.check_forward(op, locals())
        mask_type = attn_mask_type or self.attn_mask_type
        causal = _options.is_causal(op, "attn_mask_type", mask_type, window_size)
        if not self._fuses():
            return self._call_children(hidden_states, mask_type, is_first_microbatch, rotary_pos_emb)
        tables = angle_tables(op, rotary_pos_emb)
        options = len(tables), causal, torch.are_deterministic_algorithms_enabled()
        results = self._run_blocks(hidden_states, is_first_microbatch, tables, options, (*self._modules.values(),))
        return with_bias(results, self.proj._whole_bias() if self.return_bias else None)

    def _call_children(self, x: torch.Tensor, mask_type: str, is_first_microbatch: bool | None, angles: Angles) -> Any:
        first = self.layernorm_qkv if self.input_layernorm else self.qkv
        # A replacement, such as a plain Linear, may not know this keyword.
        microbatch = {} if is_first_microbatch is None else {"is_first_microbatch": is_first_microbatch}
        packed = first(x, **microbatch)
        packed, *norm_output = packed if self.return_layernorm_output else (packed,)
        heads, groups, size = (self.num_attention_heads, self.num_gqa_groups, self.hidden_size_per_attention_head)
        if self.qkv_weight_interleaved:
            parts = packed.unflatten(-1, (groups, heads // groups + 2, size)).split((heads // groups, 1, 1), dim=-2)
            query, key, value = (part.flatten(-3, -2) for part in parts)
        else:
            query, key, value = packed.unflatten(-1, (heads + 2 * groups, size)).split((heads, groups, groups), dim=-2)
        if angles is not None:
            query, key = (
                apply_rotary_pos_emb(tensor, table, self.qkv_format, interleaved=self.rotary_pos_interleaved)
                for tensor, table in zip((query, key), _angle_pair("MultiheadAttention", angles), strict=True)
            )
        context = self.core_attention(query, key, value, attn_mask_type=mask_type)
        out = self.proj(context, **microbatch)
        if not self.return_bias:
            return with_bias((out, *norm_output), None)
        # A replacement that returns no bias has added its own.
        out, bias = (out, out.new_empty(0)) if isinstance(out, torch.Tensor) else out
        return with_bias((out, *norm_output), bias)
