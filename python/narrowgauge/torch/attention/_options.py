"""The options that every attention module takes, and which of their values are implemented."""

from collections.abc import Mapping
from typing import Any

from narrowgauge import _arguments

_MASKS = ("causal", "no_mask")
_OTHER_MASKS = ("padding", "padding_causal", "causal_bottom_right", "padding_causal_bottom_right", "arbitrary")

# Arguments of `forward` that must be None or False.
_UNSUPPORTED = (
    "alibi_slopes",
    "checkpoint_core_attention",
    "core_attention_bias",
    "cu_seqlens_kv",
    "cu_seqlens_kv_padded",
    "cu_seqlens_q",
    "cu_seqlens_q_padded",
    "enc_dec_attn_mask",
    "enc_dec_attn_mask_type",
    "enc_dec_window_size",
    "encoder_output",
    "fp8_output",
    "inference_params",
    "max_seqlen_kv",
    "max_seqlen_q",
    "pad_between_seqs",
)


def check_forward(op: str, arguments: Mapping[str, Any]) -> None:
    """Refuses what is not implemented among the arguments of a `forward`."""
    for name in _UNSUPPORTED:
        if (value := arguments.get(name)) is not None and value is not False:
            _arguments.refuse(op, **{name: value})
    if (mask := arguments["attention_mask"]) is not None:
        raise NotImplementedError(
            f"{op}: attention_mask is {_arguments.show(mask)}, but the supported mask types, 'causal' and 'no_mask', "
            "take none. Leave it out."
        )
    _arguments.only(op, "core_attention_bias_type", arguments["core_attention_bias_type"], "no_bias")
    _arguments.only(op, "fast_zero_fill", arguments["fast_zero_fill"], True)


def is_causal(op: str, name: str, mask_type: str, window_size: tuple[int, int] | None) -> bool:
    if mask_type not in _MASKS:
        _arguments.choose(op, name, mask_type, _MASKS, _OTHER_MASKS)
    causal = mask_type == "causal"
    if window_size is None:
        return causal
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise ValueError(f"{op}: window_size is {_arguments.show(window_size)}. Pass a (left, right) pair.")
    # A causal mask overrides the window's right side.
    if tuple(window_size) not in ((-1, -1), (-1, 0 if causal else -1)):
        _arguments.refuse(op, window_size=window_size)
    return causal


def is_sequence_first(op: str, name: str, tensor_format: str) -> bool:
    if tensor_format not in ("sbhd", "bshd"):
        _arguments.choose(op, name, tensor_format, ("sbhd", "bshd"), ("thd",))
    return tensor_format == "sbhd"


def kv_head_count(op: str, heads: int, groups: int | None) -> int:
    heads = _arguments.count(op, "num_attention_heads", heads, least=1)
    groups = heads if groups is None else _arguments.count(op, "num_gqa_groups", groups, least=1)
    if heads % groups:
        raise ValueError(f"{op}: num_gqa_groups is {groups}. Pass a divisor of num_attention_heads, {heads}.")
    return groups
