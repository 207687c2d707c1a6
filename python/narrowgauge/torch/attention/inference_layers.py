"""What `inference_params` changes in an attention module's call: src/layers/cached_step.h."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from narrowgauge import _arguments, _attention, _specs
from narrowgauge._plans import next_power_of_two
from narrowgauge.torch._plans import Inputs, plain
from narrowgauge.torch.attention._request import Request
from narrowgauge.torch.attention.inference import InferenceParams, Step
from narrowgauge.torch.attention.inference_caches import NativeCacheManager

_PADDING_OPTIONS = "cu_seqlens_q_padded", "cu_seqlens_kv_padded", "pad_between_seqs"
_SEQUENCE_OPTIONS = "cu_seqlens_q", "cu_seqlens_kv", "max_seqlen_q", "max_seqlen_kv", *_PADDING_OPTIONS
_NO_SEQUENCE_OPTIONS: dict[str, Any] = dict.fromkeys(_SEQUENCE_OPTIONS)
_sequence_options = operator.attrgetter(*_SEQUENCE_OPTIONS)


def appends_natively(params: Any) -> bool:
    """Whether a pass can stand in for `params.step`, because nothing has replaced it."""
    return not isinstance(params, InferenceParams) or (
        getattr(params.step, "__func__", None) is InferenceParams.step
        and getattr(params.cache_manager.step, "__func__", None) is NativeCacheManager.step
    )


def describe_attention(request: Request, inputs: Inputs, layout: str, core: Any) -> _specs.Attention:
    """Adds the call's tensors and the cache of the DotProductAttention `core` to `inputs`."""
    op, params = inputs.op, request.inference_params
    step = _checked_step(op, params, inputs.names[0], inputs.tensors[0], layout)
    if core.attention_type == "cross":
        raise ValueError(
            f"{op}: inference_params is given, but attention_type is 'cross', which has no cache. Leave it out."
        )
    number = _claim_layer(op, step, core)
    attention = _without_sequences(op, request, step).describe(inputs, "bshd", None, False)
    for slot in (attention.hidden, attention.bias):
        if slot is not None:
            _check_scores(op, inputs.names[slot], inputs.tensors[slot], step)

    manager: Any = params.cache_manager
    if appends := appends_natively(params):
        if number not in manager.cache:
            params.allocate_memory(number)
        keys, values = manager.cache[number]
    else:  # Only a DotProductAttention that is called by itself gets here.
        keys, values, *_ = params.step(number, *inputs.tensors[1:3], layout)
    table = inputs.add("page_table", manager.page_table) if params.is_paged else None
    cache = _specs.KvCache(inputs.add("the key cache", keys), inputs.add("the value cache", values), table)
    sequences, hint = params.max_batch_size, 0
    if layout == "thd":
        sequences = _packed_sequences(inputs, attention, step, sequences)
        hint = next_power_of_two(step.most_new_tokens)  # A plan depends on it, so nearby lengths share one.
    lengths = inputs.add("inference_params", params._lengths)
    return _with_cache(attention, layout, _specs.CachedStep(cache, lengths, sequences, hint, appends))


def _packed_sequences(inputs: Inputs, attention: _specs.Attention, step: Step, most: int) -> int:
    """All that the cache can have, so that one plan serves any batch, unless a tensor has a row for each."""
    for slot, rank in ((attention.hidden, 4), (attention.bias, 4), (attention.alibi_slopes, 2)):
        if slot is not None and (tensor := inputs.tensors[slot]).ndim == rank and (len(tensor) != 1 or rank == 2):
            return len(tensor) if len(step.counts) <= len(tensor) <= most else len(step.counts)
    return most


@functools.lru_cache(maxsize=256)
def _with_cache(attention: _specs.Attention, layout: str, step: _specs.CachedStep) -> _specs.Attention:
    return attention._replace(layout=layout, cached_step=step)


def for_cross_attention(inputs: Inputs, request: Request, layout: str) -> Request:
    """It has no cache. Of a step it takes only its queries' positions, for RoPE."""
    op, names, mask_type = inputs.op, request.names, request.attn_mask_type
    step = _checked_step(op, request.inference_params, inputs.names[0], inputs.tensors[0], layout)
    _check_sequences(op, request.among_queries(), step)
    window = _attention.window_size(op, names, mask_type, request.window_size)
    for name, value, has_diagonal in (
        (names.type, mask_type, _attention.mask_type(op, names.type, mask_type).causal),
        (names.window, window, window != _attention.UNBOUNDED),
        ("core_attention_bias_type", "alibi", request.core_attention_bias_type == "alibi"),
    ):
        if has_diagonal:
            raise ValueError(
                f"{op}: {name} is {value!r}, but with inference_params, cross-attention has no diagonal. Leave one out."
            )
    return request._replace(inference_params=None)


def rope_positions(
    op: str,
    add: Callable[[str, torch.Tensor], _specs.Slot],
    params: InferenceParams,
    x: torch.Tensor,
    layout: str,
    angles: Sequence[torch.Tensor],
) -> _specs.Positions:
    """Continues each sequence of `x` where its cache ends. `angles` are the tables that its tokens are rotated by."""
    step = params._check_input(op, "the input", x, layout)
    for table in angles:
        if table.ndim and table.shape[0] < step.longest:
            raise ValueError(
                f"{op}: rotary_pos_emb has {len(table)} positions, but with its cache a sequence has {step.longest} "
                "tokens. Make angles from position 0 to max_sequence_length."
            )
    count = params.max_batch_size if layout == "thd" else x.shape[layout == "sbhd"]
    before, cumulative = params._leading_lengths(count)
    starts = add("inference_params", before)
    if layout == "thd":
        return _specs.Positions(starts, offsets=add("inference_params", cumulative))
    # Padding may lie past the angles. A GPU lets that pass, so a step of one token saves the launch that finds it.
    if x.is_cuda and x.shape[layout == "bshd"] == 1:
        return _specs.Positions(starts)
    return _specs.Positions(starts, cu_lengths=add("inference_params", cumulative))


def _checked_step(op: str, params: Any, name: str, x: torch.Tensor, layout: str) -> Step:
    if not isinstance(params, InferenceParams):
        raise TypeError(f"{op}: inference_params is {_arguments.show(params)}. Pass an InferenceParams.")
    return params._check_input(op, name, x, layout)


def _claim_layer(op: str, step: Step, core: Any) -> int:
    number: int = core.layer_number
    if number is None:
        raise ValueError(
            f"{op}: layer_number is None, but inference_params is given. Give each layer a number of its own."
        )
    if step.layers.setdefault(number, id(core)) != id(core):
        raise ValueError(
            f"{op}: layer_number is {number}, as is that of another layer in this step, so they would share one cache. "
            "Give each layer a number of its own."
        )
    return number


def _without_sequences(op: str, request: Request, step: Step) -> Request:
    """The step says where the sequences lie. Arguments that say so too must agree with it."""
    names, mask_type = request.names, request.attn_mask_type
    mask = _attention.mask_type(op, names.type, mask_type)
    if any(option is not None for option in _sequence_options(request)):
        _check_sequences(op, request, step)
        request = request._replace(**_NO_SEQUENCE_OPTIONS)
    if not mask.padding:
        return request._replace(inference_params=None)
    if request.attention_mask is not None:
        raise ValueError(
            f"{op}: {names.tensor} is {_arguments.show(request.attention_mask)}, but inference_params says where the "
            "padding is. Leave it out, pad on the right, and give the lengths to pre_step()."
        )
    return request._replace(attn_mask_type="causal" if mask.causal else "no_mask", inference_params=None)


def _check_sequences(op: str, request: Request, step: Step) -> None:
    for name in _PADDING_OPTIONS:
        if (value := getattr(request, name)) is not None and value is not False:
            raise ValueError(
                f"{op}: {name} is {_arguments.show(value)}, but with inference_params, sequences are packed without "
                "padding. Leave it out."
            )
    # Transformer Engine's callers describe the keys either with the cache or without it.
    for side, readings in (("q", [step.counts]), ("kv", [step.counts, step.totals])):
        if (longest := getattr(request, f"max_seqlen_{side}")) is not None:
            _arguments.count(op, f"max_seqlen_{side}", longest, least=step.most_new_tokens)
        name = f"cu_seqlens_{side}"
        if (offsets := getattr(request, name)) is not None and plain(op, name, offsets).is_cpu:
            given = offsets.flatten().tolist()
            if not any(given == _running_sum(lengths, len(given)) for lengths in readings):
                raise ValueError(
                    f"{op}: {name} is {given}, but pre_step() announced {step.counts} new tokens. Leave it out."
                )


def _running_sum(lengths: list[int], entries: int) -> list[int]:
    return list(itertools.accumulate(lengths + [0] * (entries - 1 - len(lengths)), initial=0))


def _check_scores(op: str, name: str, scores: torch.Tensor, step: Step) -> None:
    queries, keys = (1, 1, *scores.shape)[-2:]
    if (keys != 1 and keys < step.longest) or (queries != 1 and queries < step.most_new_tokens):
        raise ValueError(
            f"{op}: {name} has shape {list(scores.shape)}, but a sequence has up to {step.most_new_tokens} new tokens, "
            f"and {step.longest} with its cache. Pass at least that many queries and keys."
        )
