"""Scaled dot-product attention as one pass."""

from collections.abc import Sequence
from typing import Any

import jax

from narrowgauge import _arguments, _attention, _specs
from narrowgauge.jax._mesh import Mesh
from narrowgauge.jax._operands import as_array, key_words
from narrowgauge.jax._quantized_call import QuantizedCall
from narrowgauge.jax.attention import _context, _sharded
from narrowgauge.jax.attention._options import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVLayout,
    chosen,
)
from narrowgauge.jax.attention._sequences import SequenceDescriptor, describe_packed, describe_padded, unless_packed
from narrowgauge.jax.attention._sharded import Arrays
from narrowgauge.jax.quantize import AttentionQuantizerSet


def _checked_heads(op: str, qkv: Any, layout: QKVLayout) -> tuple[list[jax.Array], list[tuple[int, ...]]]:
    """The arrays, and the shape that each of query, key and value would have by itself."""
    stacked = [3] if layout.is_qkvpacked() else [0, 2] if layout.is_kvpacked() else [0, 0, 0]
    if not isinstance(qkv, tuple | list) or len(qkv) != len(stacked):
        found = f"{len(qkv)} arrays" if isinstance(qkv, tuple | list) else _arguments.show(qkv)
        raise ValueError(f"{op}: qkv is {found}, but qkv_layout is {layout.name}. Pass a tuple of {len(stacked)}.")
    arrays = [as_array(op, f"qkv[{index}]", array) for index, array in enumerate(qkv)]
    shapes = []
    for index, (array, parts) in enumerate(zip(arrays, stacked, strict=True)):
        if array.ndim != (5 if parts else 4) or (parts and array.shape[2] != parts) or len(array) != len(arrays[0]):
            raise ValueError(
                f"{op}: qkv[{index}] has shape {list(array.shape)}, but qkv_layout is {layout.name}. Pass one of "
                f"[batch, length, {f'{parts}, ' if parts else ''}heads, head size], with the batch of the others."
            )
        shapes += [array.shape[:2] + array.shape[-2:]] * max(parts, 1)
    return arrays, shapes


def _check_optional(op: str, name: str, value: Any, is_needed: bool, option: str, choice: Any) -> None:
    if (value is None) == is_needed:
        remedy = "Pass one" if is_needed else f"Pass None, or another {option}"
        raise ValueError(f"{op}: {name} is {_arguments.show(value)}, but {option} is {choice.name}. {remedy}.")


def fused_attn(
    qkv: Sequence[jax.Array],
    bias: jax.Array | None,
    sequence_descriptor: SequenceDescriptor | jax.Array | None,
    seed: jax.Array | None,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    qkv_layout: QKVLayout,
    softmax_type: AttnSoftmaxType,
    scaling_factor: float,
    dropout_probability: float,
    is_training: bool,
    max_segments_per_seq: int = 1,
    window_size: tuple[int, int] | None = None,
    context_parallel_strategy: CPStrategy = CPStrategy.DEFAULT,
    context_parallel_causal_load_balanced: bool = False,
    context_parallel_axis: str = "",
    context_checkpoint_name: str = "context",
    softmax_offset: jax.Array | None = None,
    stripe_size: int | None = None,
    *,
    mask: jax.Array | None = None,
    deterministic: bool = False,
    attention_backend: str = "fastest",
    quantizer_set: AttentionQuantizerSet | None = None,
) -> jax.Array:
    """`softmax(scaling_factor * q @ k.T + bias) @ v`, as [batch, length, heads, the values' head size].

    `qkv` holds the one to three arrays of `qkv_layout`, which are read where they lie. Keys and values may have fewer
    heads than the queries. Padding gets zeros. `seed` is the dropout's key. `mask` broadcasts to the scores, and
    hides those where it is set. With `deterministic`, gradients repeat bit for bit; with `quantizer_set`, the products
    are in FP8. `attention_backend` may force "cudnn" or "tiled".

    The devices along `context_parallel_axis` share each sequence. If it is load balanced, the tokens and their segment
    ids come in the order of `reorder_causal_load_balancing`: `Striped` if the layout is packed or there is a
    `stripe_size`, and otherwise `DualChunkSwap`. The queries of `bias` and `mask` come in that order too, and their
    keys in the original one.
    """
    op = "fused_attn"
    bias_type = chosen(op, "attn_bias_type", attn_bias_type, AttnBiasType)
    mask_type = chosen(op, "attn_mask_type", attn_mask_type, AttnMaskType)
    layout = chosen(op, "qkv_layout", qkv_layout, QKVLayout)
    softmax = chosen(op, "softmax_type", softmax_type, AttnSoftmaxType)
    window = _attention.window_size(op, _attention.MaskNames(), mask_type.value, window_size)
    most_segments = _arguments.count(op, "max_segments_per_seq", max_segments_per_seq, least=1)
    _check_optional(op, "bias", bias, bias_type is not AttnBiasType.NO_BIAS, "attn_bias_type", bias_type)
    is_learnable = softmax is AttnSoftmaxType.LEARNABLE_SOFTMAX
    _check_optional(op, "softmax_offset", softmax_offset, is_learnable, "softmax_type", softmax)
    if mask_type.is_padding():
        _check_optional(op, "sequence_descriptor", sequence_descriptor, True, "attn_mask_type", mask_type)

    arrays, (query, key, _) = _checked_heads(op, qkv, layout)
    if key[2] == 0 or query[2] % key[2]:
        raise ValueError(f"{op}: the keys have {key[2]} heads. Pass a divisor of the queries' {query[2]}.")
    if softmax_offset is not None and as_array(op, "softmax_offset", softmax_offset).shape == (1, query[2], 1, 1):
        softmax_offset = softmax_offset.ravel()
    rate = _arguments.probability(op, "dropout_probability", dropout_probability) if is_training else 0
    if rate:
        key_words(op, "seed", seed)
    given = Arrays(arrays, sequence_descriptor, bias, mask, softmax_offset, seed if rate else None, quantizer_set)
    attention = _specs.Attention(
        "thd" if layout.is_thd() else "bshd",
        _attention.describe_window(mask_type._parts, window, bias_type.value),
        mask_name="sequence_descriptor" if mask is None else "mask",
        bias_before_scale=bias_type is AttnBiasType.PRE_SCALE_BIAS,
        deterministic=bool(deterministic),
        backend=_attention.checked_backend(op, "attention_backend", attention_backend),
        scale=_arguments.number(op, "scaling_factor", scaling_factor),
        has_sink=softmax is not AttnSoftmaxType.VANILLA_SOFTMAX,
    )
    options = _context.Options(op, attention, rate, most_segments, context_checkpoint_name)
    balancing = bool(context_parallel_causal_load_balanced), stripe_size
    context = _sharded.checked_context(
        op, given, layout.is_thd(), context_parallel_axis, context_parallel_strategy, *balancing
    )

    def attend(own: Arrays) -> jax.Array:
        if context:
            return _context.attend(
                options, context, own.qkv, own.sequences, own.softmax_offset, own.seed, own.bias, own.mask
            )
        return _one_pass(options, layout, own)

    mesh = Mesh.of(op, given)
    return attend(given) if mesh is None else _sharded.run(mesh, given, context, attend)


def _one_pass(options: _context.Options, layout: QKVLayout, given: Arrays) -> jax.Array:
    arrays, (query, key, value) = _checked_heads(options.op, given.qkv, layout)
    call = QuantizedCall(options.op, options.checkpoint_name)
    slots: list[int] = []
    for name, array in zip(("query", "key", "value"), arrays, strict=False):
        is_stacked = array.ndim == 5
        if layout.is_thd():
            array = array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
        axes = (1, 0, 2, 3) if layout.is_thd() else (2, 0, 1, 3, 4)
        slots += (
            call.add_unstacked(f"qkv[{min(len(slots), 1)}]", array, axes) if is_stacked else [call.add(name, array)]
        )

    batch, lengths = query[0], (query[1], key[1])
    extents: tuple[_specs.Extents | None, _specs.Extents | None] = None, None
    if layout.is_thd():
        extents = describe_packed(call, given.sequences, batch, lengths, options.most_segments)
    elif given.sequences is not None:
        extents = describe_padded(call, given.sequences, batch, lengths)
    attention = options.attention._replace(
        query_extents=extents[0],
        key_extents=extents[1],
        hidden=call.add_optional("mask", given.mask),
        bias=call.add_optional("bias", given.bias),
        heads=_specs.Heads(query[2], key[2], query[3], value[3]),
        sink_logits=call.add_optional("softmax_offset", given.softmax_offset),
        dropout=_specs.Dropout(options.dropout, call.add_random_state("seed", given.seed)) if options.dropout else None,
        fp8=call.add_fp8_attention(given.quantizer_set),
    )
    y = call(_specs.AttentionPass(slots[0], slots[1], slots[2], attention, None))[0].reshape(*query[:3], value[3])
    return y if layout.is_thd() else unless_packed(y, given.sequences)
