"""The options that every attention module takes: mask types, windows, biases, layouts and counts of heads."""

from collections.abc import Callable
from typing import Any, NamedTuple

from narrowgauge import _arguments, _specs

WindowSize = tuple[int, int] | None

UNBOUNDED = -1, -1
_BIAS_TYPES = "no_bias", "pre_scale_bias", "post_scale_bias", "alibi"


class MaskNames(NamedTuple):
    """What a module calls the three arguments that make up a mask."""

    tensor: str = "attention_mask"
    type: str = "attn_mask_type"
    window: str = "window_size"


class MaskType(NamedTuple):
    causal: bool = False
    bottom_right: bool = True  # The corner in which the diagonal ends.
    padding: bool = False
    arbitrary: bool = False


_MASK_TYPES = {
    "no_mask": MaskType(),
    "causal": MaskType(causal=True, bottom_right=False),
    "causal_bottom_right": MaskType(causal=True),
    "padding": MaskType(padding=True),
    "padding_causal": MaskType(causal=True, bottom_right=False, padding=True),
    "padding_causal_bottom_right": MaskType(causal=True, padding=True),
    "arbitrary": MaskType(arbitrary=True),
}


def mask_type(op: str, name: str, value: Any) -> MaskType:
    if type(value) is str and value in _MASK_TYPES:
        return _MASK_TYPES[value]
    # Transformer Engine also takes these other spellings of "padding_causal".
    if value in ("causal_padding", "padding,causal", "causal,padding"):
        value = "padding_causal"
    _arguments.choose(op, name, value, _MASK_TYPES)
    return _MASK_TYPES[value]


def checked_backend(op: str, name: str, value: str) -> str:
    _arguments.choose(op, name, value, ("fastest", "cudnn", "tiled"))
    return value


def check_mask(op: str, names: MaskNames, type_name: str, mask: object) -> None:
    """The type says whether a mask may be given, or must be."""
    kind = mask_type(op, names.type, type_name)
    if mask is None and kind.arbitrary:
        raise ValueError(
            f"{op}: {names.type} is '{type_name}', but {names.tensor} is None. Pass one that is True where a key is "
            "hidden."
        )
    if mask is not None and not (kind.padding or kind.arbitrary):
        raise ValueError(
            f"{op}: {names.tensor} is {_arguments.show(mask)}, but {names.type} '{type_name}' takes none. Leave it "
            "out, or pass a 'padding' type or 'arbitrary'."
        )


def window_size(op: str, names: MaskNames, type_name: str, window: Any) -> tuple[int, int]:
    """What the window adds to the mask. A causal one sets the right side to 0."""
    causal = mask_type(op, names.type, type_name).causal
    if window is None or window is UNBOUNDED:
        return UNBOUNDED
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ValueError(f"{op}: {names.window} is {_arguments.show(window)}. Pass a (left, right) pair.")
    left, right = (_arguments.count(op, f"{names.window}[{side}]", window[side], least=-1) for side in (0, 1))
    if not causal:
        return left, right
    return UNBOUNDED if left == -1 else (left, 0)


def describe_window(mask: MaskType, window: tuple[int, int], bias_type: str) -> _specs.Window:
    left, right = window[0], 0 if mask.causal else window[1]
    has_diagonal = left >= 0 or right >= 0 or bias_type == "alibi"
    return _specs.Window(left, right, mask.bottom_right and has_diagonal)


def check_bias(op: str, kind: str, bias: object, alibi_slopes: object = None) -> None:
    """`kind` is `core_attention_bias_type`, which says whether the other two may be given."""
    _arguments.choose(op, "core_attention_bias_type", kind, _BIAS_TYPES)
    if kind.endswith("scale_bias") and bias is None:
        raise ValueError(f"{op}: core_attention_bias_type is '{kind}', but core_attention_bias is None. Pass one.")
    if not kind.endswith("scale_bias") and bias is not None:
        raise ValueError(
            f"{op}: core_attention_bias is {_arguments.show(bias)}, but core_attention_bias_type is '{kind}'. "
            "Pass 'pre_scale_bias' or 'post_scale_bias'."
        )
    if kind != "alibi" and alibi_slopes is not None:
        raise ValueError(
            f"{op}: alibi_slopes is {_arguments.show(alibi_slopes)}, but core_attention_bias_type is "
            f"'{kind}'. Pass 'alibi'."
        )


def check_encoder_output(op: str, encoder_output: object) -> None:
    """A decoder's."""
    if encoder_output is None:
        raise ValueError(f"{op}: encoder_output is None, but layer_type is 'decoder'. Pass what it attends to.")


def refuse_in_encoder(op: str, name: str, value: object) -> None:
    """An argument of cross-attention, unless it is None."""
    if value is not None:
        raise ValueError(
            f"{op}: {name} is {_arguments.show(value)}, but an encoder has no cross-attention. Leave it out, or pass "
            "layer_type='decoder'."
        )


def check_mask_func(
    op: str, mask_func: Callable[[Any, Any], Any] | None, to_tensor: Callable[..., Any], float32: Any
) -> None:
    """The softmax's kernel does this function's work, so it is tried on a few scores to see that that is the usual."""
    _arguments.functions(op, mask_func=mask_func)
    if mask_func is None:
        return
    scores = to_tensor([[[[-3.0, 0.5], [0.0, -1.0]]]], dtype=float32)
    mask = to_tensor([[[[False, False], [True, True]]]])
    kept, masked = mask_func(scores, mask).reshape([2, 2]).tolist()
    if not (kept == [-3.0, 0.5] and max(masked) <= -10000):
        raise NotImplementedError(
            f"{op}: mask_func is {mask_func!r}, which does something other than remove the scores whose mask is "
            "True. Apply it to the input yourself, and pass None."
        )


def layout(op: str, name: str, tensor_format: str) -> str:
    _arguments.choose(op, name, tensor_format, ("sbhd", "bshd", "thd"))
    return tensor_format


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


def describe_positions(
    call: Any,
    x: Any,
    tensor_format: str,
    start_positions: Any,
    cu_seqlens: Any,
    cp_size: int,
    cp_rank: int,
) -> _specs.Positions:
    """Where RoPE finds each token's position. `call` is a front end's, and takes the tensors."""
    op = call.op
    _arguments.choose(op, "tensor_format", tensor_format, ("sbhd", "bshd", "thd"))
    if (tensor_format == "thd") != (cu_seqlens is not None):
        raise ValueError(
            f"{op}: tensor_format is {tensor_format!r} and cu_seqlens is {_arguments.show(cu_seqlens)}. "
            "Pass cu_seqlens with 'thd', and only then."
        )
    if tensor_format == "thd" and x.ndim != 3:
        raise ValueError(f"{op}: the input has shape {list(x.shape)}. For 'thd', pass [tokens, heads, channels].")
    return _specs.Positions(
        starts=call.add_optional("start_positions", start_positions),
        offsets=call.add_optional("cu_seqlens", cu_seqlens),
        cp_size=_arguments.count(op, "cp_size", cp_size, least=1),
        cp_rank=_arguments.count(op, "cp_rank", cp_rank),
    )
