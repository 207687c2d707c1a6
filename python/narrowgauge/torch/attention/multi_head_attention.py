"""MultiheadAttention."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from narrowgauge import _arguments, _attention, _specs
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._call import Call
from narrowgauge.torch._compiler import is_tracing, own_arguments, run_eagerly
from narrowgauge.torch._inspection import child_name
from narrowgauge.torch._module import (
    Device,
    Initializer,
    Module,
    check_warm_up_shape,
    is_fusable,
    resolve_device,
)
from narrowgauge.torch._plans import Inputs
from narrowgauge.torch._products import with_bias
from narrowgauge.torch.attention import _qk_norm, inference_layers
from narrowgauge.torch.attention._base import AttentionModule
from narrowgauge.torch.attention._context_parallel import ContextParallelism
from narrowgauge.torch.attention._request import Request
from narrowgauge.torch.attention._sequences import Sequences
from narrowgauge.torch.attention.dot_product_attention import DotProductAttention
from narrowgauge.torch.attention.inference import InferenceParams
from narrowgauge.torch.linear import LayerNormLinear, Linear

__all__ = ["MultiheadAttention"]

# One table of angles, or one for queries and one for keys.
Angles = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None

_NAMES = _attention.MaskNames()
_NO_POSITIONS = _specs.Positions()


def _angle_pair(op: str, angles: Angles) -> tuple[Any, Any]:
    if not isinstance(angles, tuple | list):
        return angles, angles
    if len(angles) != 2:
        raise ValueError(f"{op}: rotary_pos_emb has {len(angles)} entries. Pass one tensor, or a (query, key) pair.")
    if angles[0] is None or angles[1] is None:
        raise TypeError(f"{op}: rotary_pos_emb has an entry of type NoneType. Pass angles for queries and for keys.")
    return angles[0], angles[1]


def _add_angles(inputs: Inputs, angles: Angles) -> tuple[_specs.Slot, _specs.Slot]:
    query, key = _angle_pair(inputs.op, angles)
    slot = inputs.add("rotary_pos_emb", query)
    return slot, slot if key is query else inputs.add("rotary_pos_emb", key)


class MultiheadAttention(AttentionModule):
    """An optional norm, the projections of queries, keys and values, RoPE, attention and the output projection.

    With `fuse_qkv_params` there is one QKV weight. If `qkv_weight_interleaved`, it holds each key head's queries,
    then that key, then its value; otherwise all queries, all keys and all values. Cross-attention projects keys and
    values from `encoder_output`, with a weight of their own. The options of attention itself are those of
    `DotProductAttention`. The module is one native pass, unless a child is hooked or replaced, in which case it calls
    its children. `set_parallel_mode` gives each rank of `tp_group` a share of the heads.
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
        parallelism = self._share_among_ranks(op, locals())
        parallelism.require_parallel_mode(op, set_parallel_mode)
        check_warm_up_shape(op, seq_length, micro_batch_size)
        _qk_norm.check_options(op, qk_norm_type, qk_norm_eps, qk_norm_before_rope)
        _arguments.number(op, "layernorm_epsilon", layernorm_epsilon, least=0)
        _arguments.functions(op, output_layer_init_method=output_layer_init_method)
        _arguments.choose(op, "attention_type", attention_type, ("self", "cross"))
        _arguments.choose(op, "normalization", normalization, ("LayerNorm", "RMSNorm"))
        if return_layernorm_output and not input_layernorm:
            raise ValueError(f"{op}: return_layernorm_output is True, but there is no norm. Pass input_layernorm=True.")
        self._read_heads(num_attention_heads, num_gqa_groups)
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
        self.window_size = _attention.window_size(op, _NAMES, attn_mask_type, window_size)
        self.qkv_format = qkv_format
        self.attention_type = attention_type
        self.input_layernorm = input_layernorm
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved = rotary_pos_interleaved
        self.qk_norm_before_rope = qk_norm_before_rope
        self.q_norm = _qk_norm.make(self, qk_norm_type, size, qk_norm_eps, device, params_dtype)
        self.k_norm = _qk_norm.make(self, qk_norm_type, size, qk_norm_eps, device, params_dtype)
        for norm in (self.q_norm, self.k_norm):
            if isinstance(norm, Module):  # Each rank's gradients come from its own heads.
                norm._mark_norm_parameters("", parallelism.size > 1)

        shared: dict[str, Any] = {
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "bias": bias,
            "params_dtype": params_dtype,
            "get_rng_state_tracker": get_rng_state_tracker,
            "device": device,
        }
        projection: dict[str, Any] = (
            shared
            | parallelism.keywords("qkv")
            | {
                "init_method": init_method,
                "parallel_mode": "column" if set_parallel_mode else None,
            }
        )
        query_rows = {"query": num_attention_heads * size}
        key_value_rows = dict.fromkeys(("key", "value"), self.num_gqa_groups * size)
        cross = attention_type == "cross"
        rows = query_rows if cross else query_rows | key_value_rows
        first: torch.nn.Module
        linear = self._child_class(Linear)
        if input_layernorm:
            first = self._child_class(LayerNormLinear)(
                hidden_size,
                sum(rows.values()),
                layernorm_epsilon,
                normalization=normalization,
                return_layernorm_output=return_layernorm_output,
                parameters_split=None if fuse_qkv_params else rows,
                zero_centered_gamma=zero_centered_gamma,
                name=child_name(name, "layernorm_linear_q" if cross else "layernorm_linear_qkv"),
                **projection,
            )
            self._first = "layernorm_query" if cross else "layernorm_qkv"
        else:
            parts = None if fuse_qkv_params or cross else rows
            first_name = child_name(name, "linear_q" if cross else "linear_qkv")
            first = linear(hidden_size, sum(rows.values()), parameters_split=parts, name=first_name, **projection)
            self._first = "query_layer" if cross else "qkv"
        self.add_module(self._first, first)
        if cross:
            parts = None if fuse_qkv_params else key_value_rows
            self.key_value = linear(
                hidden_size,
                sum(key_value_rows.values()),
                parameters_split=parts,
                name=child_name(name, "linear_kv"),
                **projection,
            )
        with resolve_device(device):  # That of a learnable sink.
            self.core_attention = self._child_class(DotProductAttention)(
                num_attention_heads,
                size,
                num_gqa_groups,
                attention_dropout,
                qkv_format,
                attn_mask_type,
                window_size,
                get_rng_state_tracker=get_rng_state_tracker,
                sequence_parallel=sequence_parallel,
                tp_size=parallelism.size,
                tp_group=tp_group,
                layer_number=layer_number,
                attention_type=attention_type,
                softmax_type=softmax_type,
            )
        self.proj = linear(
            query_rows["query"],
            hidden_size,
            init_method=output_layer_init_method,
            return_bias=return_bias,
            parallel_mode="row" if set_parallel_mode else None,
            name=child_name(name, "proj"),
            **shared,
            **parallelism.keywords("proj"),
        )

    def _fuses(self) -> bool:
        children: Any = self._modules
        first, proj = children[self._first], children["proj"]
        key_value, query_norm, key_norm = children.get("key_value"), children.get("q_norm"), children.get("k_norm")
        return (
            is_fusable(first, LayerNormLinear if self.input_layernorm else Linear)
            and is_fusable(children["core_attention"], DotProductAttention)
            and is_fusable(proj, Linear)
            # Each module pays its own delayed gradients.
            and not (first.delay_wgrad_compute or proj.delay_wgrad_compute)
            and (key_value is None or (is_fusable(key_value, Linear) and not key_value.delay_wgrad_compute))
            and (
                query_norm is key_norm is None
                or _qk_norm.fuse(query_norm, key_norm, self.hidden_size_per_attention_head)
            )
        )

    def _describe_call(
        self, inputs: Inputs, request: Request, angles: Angles, encoder_output: torch.Tensor | None
    ) -> _specs.MultiHeadAttention:
        """Adds the call's tensors to `inputs`."""
        context = None if encoder_output is None else inputs.add("encoder_output", encoder_output)
        if not self._parallelism.sequence:
            return self._describe_stage(inputs, request, angles, encoder_output, context)
        # Masks, offsets and positions are those of all ranks' rows.
        own = inputs.tensors[0]
        inputs.tensors[0] = self._as_gathered(own)
        keys = None if encoder_output is None else self._as_gathered(encoder_output)
        stage = self._describe_stage(inputs, request, angles, keys, context)
        inputs.tensors[0] = own
        return stage

    def _as_gathered(self, rows: torch.Tensor) -> torch.Tensor:
        """A tensor that has only the shape, dtype and device of all ranks' `rows`."""
        return rows.new_empty(()).expand(rows.shape[0] * self.tp_size, *rows.shape[1:]) if rows.ndim else rows

    def _describe_stage(
        self,
        inputs: Inputs,
        request: Request,
        angles: Angles,
        encoder_output: torch.Tensor | None,
        context: _specs.Slot | None,
    ) -> _specs.MultiHeadAttention:
        layout, is_cached = self.qkv_format, request.inference_params is not None
        shared = self._check_sharing(inputs.op, request, inputs.tensors[0], encoder_output, angles)
        if is_cached and encoder_output is None:
            attention = inference_layers.describe_attention(request, inputs, layout, self._modules["core_attention"])
        else:
            uncached = inference_layers.for_cross_attention(inputs, request, layout) if is_cached else request
            attention = uncached.describe(inputs, layout, encoder_output, encoder_output is not None, shared.size)
        if angles is None:
            return _specs.MultiHeadAttention(attention, context)
        tables, positions = _add_angles(inputs, angles), _NO_POSITIONS
        if is_cached:
            continued = [inputs.tensors[slot] for slot in (tables if encoder_output is None else tables[:1])]
            positions = inference_layers.rope_positions(
                inputs.op, inputs.add, request.inference_params, inputs.tensors[0], layout, continued
            )
        rope = _specs.Rope(*tables, bool(self.rotary_pos_interleaved), layout == "sbhd", positions)
        return _specs.MultiHeadAttention(attention, context, rope)

    def _check_sharing(
        self, op: str, request: Request, queries: torch.Tensor, keys: torch.Tensor | None, angles: Angles
    ) -> ContextParallelism:
        """Checks the call against the core's context parallelism, and returns that."""
        core = self._modules["core_attention"]
        context = core._context if isinstance(core, AttentionModule) else self._context
        if context.is_on:
            tokens = queries, queries if keys is None else keys
            context.check_call(op, request, self.qkv_format, tokens, keys is not None, _angle_pair(op, angles))
        return context

    def _describe_blocks(self, blocks: Blocks, *options: Any) -> Sequence[_specs.Block]:
        return (self._describe(blocks, not self.return_bias, *options),)

    def _describe(self, blocks: Blocks, add_bias: bool, call: _specs.MultiHeadAttention) -> _specs.Block:
        first = getattr(self, self._first)
        projections = (first, self.key_value) if self.attention_type == "cross" else (first,)
        linears = (*[linear._describe(blocks) for linear in projections], self.proj._describe(blocks, add_bias))
        stage = call._replace(
            # Only a hook could see the largest scores.
            attention=self.core_attention._describe(blocks, call.attention)._replace(wants_max_logit=False),
            grouped=bool(self.qkv_weight_interleaved),
        )
        if self.q_norm is not None:
            qk_norm = _qk_norm.describe(blocks, self.q_norm, self.k_norm, bool(self.qk_norm_before_rope))
            stage = stage._replace(qk_norm=qk_norm)
        block = _specs.Block(linears, None, bool(self.return_layernorm_output), attention=stage)
        return first._after_layer_norm(blocks, block) if self.input_layernorm else block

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
        arguments = own_arguments()
        if inference_params is not None and is_tracing():
            return run_eagerly(MultiheadAttention.forward, arguments, f"{self._op}: inference_params is given")
        request = self._read_request(arguments, _NAMES, self.attn_mask_type, self.window_size)
        if (encoder_output is None) == (self.attention_type == "cross"):
            remedy = "Pass what keys and values come from" if encoder_output is None else "Leave it out"
            raise ValueError(
                f"{self._op}: encoder_output is {_arguments.show(encoder_output)}, but attention_type is "
                f"'{self.attention_type}'. {remedy}."
            )
        if not (self._fuses() and inference_layers.appends_natively(inference_params)):
            return self._call_children(hidden_states, request, rotary_pos_emb, encoder_output, is_first_microbatch)
        inputs = self._inputs(hidden_states)
        call = self._describe_call(inputs, request, rotary_pos_emb, encoder_output)
        results = self._run_blocks(inputs, is_first_microbatch, (call,), (*self._modules.values(),))
        return with_bias(results, self.proj._whole_bias() if self.return_bias else None)

    def _call_children(
        self,
        x: torch.Tensor,
        request: Request,
        angles: Angles,
        encoder_output: torch.Tensor | None,
        is_first_microbatch: bool | None,
    ) -> Any:
        # A replacement, such as a plain Linear, may not know this keyword.
        microbatch = {} if is_first_microbatch is None else {"is_first_microbatch": is_first_microbatch}
        projected = getattr(self, self._first)(x, **microbatch)
        projected, *norm_output = projected if self.return_layernorm_output else (projected,)
        heads = self.num_attention_heads_per_partition
        if encoder_output is None:
            query, key, value = self._split_heads(projected, heads)
        else:
            query = projected.unflatten(-1, (heads, self.hidden_size_per_attention_head))
            _, key, value = self._split_heads(self.key_value(encoder_output, **microbatch), 0)

        query_angles, key_angles = _angle_pair(self._op, angles)
        cache, is_cross = request.inference_params, encoder_output is not None
        shared = self._check_sharing(self._op, request, query, key if is_cross else None, angles)
        if cache is not None and is_cross:
            request = inference_layers.for_cross_attention(self._inputs(projected), request, self.qkv_format)
        queries = keys = cache
        if cache is None or is_cross:
            uncached, keys = request.sequences(self._op, self.qkv_format, is_cross)
            queries = uncached if cache is None else cache
        query = self._rotate_and_normalize(query, query_angles, queries, self.q_norm, shared)
        key = self._rotate_and_normalize(key, key_angles, keys, self.k_norm, shared)
        context = self.core_attention(query, key, value, qkv_format=self.qkv_format, **request.keywords())
        out = self.proj(context, **microbatch)
        if not self.return_bias:
            return with_bias((out, *norm_output), None)
        # A replacement that returns no bias has added its own.
        out, bias = (out, out.new_empty(0)) if isinstance(out, torch.Tensor) else out
        return with_bias((out, *norm_output), bias)

    def _split_heads(self, packed: torch.Tensor, heads: int) -> list[torch.Tensor]:
        """The queries, keys and values of a projection that has this many query heads."""
        groups, size = self.num_gqa_groups_per_partition, self.hidden_size_per_attention_head
        if not self.qkv_weight_interleaved:
            return [*packed.unflatten(-1, (heads + 2 * groups, size)).split_with_sizes((heads, groups, groups), -2)]
        parts = packed.unflatten(-1, (groups, heads // groups + 2, size)).split_with_sizes((heads // groups, 1, 1), -2)
        return [part.flatten(-3, -2) for part in parts]

    def _rotate_and_normalize(
        self,
        heads: torch.Tensor,
        angles: torch.Tensor | None,
        sequences: Sequences | InferenceParams | None,
        norm: Any,
        shared: ContextParallelism,
    ) -> torch.Tensor:
        if norm is not None and self.qk_norm_before_rope:
            heads = norm(heads)
        if angles is not None:
            heads = self._rotate(heads, angles, sequences, shared)
        return heads if norm is None or self.qk_norm_before_rope else norm(heads)

    def _rotate(
        self,
        heads: torch.Tensor,
        angles: torch.Tensor,
        sequences: Sequences | InferenceParams | None,
        shared: ContextParallelism,
    ) -> torch.Tensor:
        """RoPE as a pass of its own."""
        call, layout, positions = Call(self._op, "the input", heads), self.qkv_format, _NO_POSITIONS
        table = call.add("rotary_pos_emb", angles)
        if isinstance(sequences, InferenceParams):
            positions = inference_layers.rope_positions(call.op, call.add, sequences, heads, layout, (angles,))
        elif sequences and layout == "thd":
            positions = sequences.positions(call)
        rope = _specs.Rope(
            table, None, bool(self.rotary_pos_interleaved), layout == "sbhd", shared.positions(positions)
        )
        return call(_specs.RopePass(0, rope))
