"""Each kind of pass that has a translation."""

from collections.abc import Callable, Sequence
from typing import Any

from narrowgauge import _specs
from narrowgauge._onnx import attention, blocks, chain, conv, stages
from narrowgauge._onnx.graph import DTYPES, DType, Graph, Value
from narrowgauge._onnx.rope import rotate
from narrowgauge._specs.chain import ChainPass
from narrowgauge._specs.conv import B2bConvPass, ConvPass
from narrowgauge._specs.rearrange import RearrangePass
from narrowgauge._specs.softmax import SoftmaxPass


def translate(g: Graph, spec: Any, dtypes: Sequence[str]) -> list[Value]:
    """The pass's outputs, which have these types."""
    if type(spec) not in _TRANSLATIONS:
        g.refuse("it is an op without a translation", "Leave it out of the exported model.")
    if unknown := [dtype for dtype in dtypes if dtype not in DTYPES]:
        g.refuse(f"its result has dtype {unknown[0]}", f"Use one of {', '.join(DTYPES)}.")
    outputs = _TRANSLATIONS[type(spec)](g, spec)
    # An exporter renames each output, so it must be a value of its own.
    return [g.Identity(g.cast(y, DTYPES[dtype])) for y, dtype in zip(outputs, dtypes, strict=True)]


def _attention(g: Graph, spec: _specs.AttentionPass) -> list[Value]:
    dtype, layout = g.dtype(spec.query, spec.dtype), spec.attention.layout
    heads = [attention.batch_first(g, layout, g.rounded(g.floats(slot), dtype)) for slot in spec[:3]]
    return attention.attend(g, spec.attention, *heads)


def _layout(g: Graph, rope: _specs.Rope, x: _specs.Slot) -> str:
    return "thd" if len(g.shape(x)) == 3 else "sbhd" if rope.sequence_first else "bshd"


def _rope(g: Graph, spec: _specs.RopePass) -> list[Value]:
    rope, layout = spec.rope, _layout(g, spec.rope, spec.x)
    assert rope.query_angles is not None, "RoPE alone has angles"
    x = attention.batch_first(g, layout, g.floats(spec.x))
    return [attention.in_layout(g, layout, rotate(g, rope, rope.query_angles, x, g.fixed_size(spec.x, -1)))]


def _qkv_rope(g: Graph, spec: _specs.QkvRopePass) -> list[Value]:
    rope, layout, size = spec.rope, _layout(g, spec.rope, spec.qkv), spec.key_channels
    assert rope.query_angles is not None, "RoPE alone has angles"
    keys = g.fixed_size(spec.qkv, -2)
    queries = keys * spec.query_channels // size
    packed = attention.batch_first(g, layout, g.regrouped(g.floats(spec.qkv), 2, [queries + 2 * keys, size]))
    query, key, value = attention.sort_heads(g, packed, queries, keys, True)
    query = rotate(g, rope, rope.query_angles, query, size)
    key = rotate(g, rope, rope.query_angles if rope.key_angles is None else rope.key_angles, key, size)
    return [attention.in_layout(g, layout, heads) for heads in (query, key, value)]


def _softmax(g: Graph, spec: SoftmaxPass) -> list[Value]:
    x = g.floats(spec.x)
    hidden = [] if spec.mask is None else [g.cast(g.tensor(spec.mask), DType.BOOL)]
    if spec.causal:
        ahead = g.Sub(g.indices(x, -1), g.Unsqueeze(g.indices(x, -2), [1]))
        hidden.append(g.Greater(ahead, g.Sub(g.size(x, -1), g.size(x, -2)) if spec.causal == "bottom_right" else 0))
    sink = None if spec.offsets is None else g.Reshape(g.floats(spec.offsets), [-1, 1, 1][-len(g.shape(spec.x)) :])
    return [stages.softmax(g, stages.hide(g, g.Mul(x, float(spec.scale)), hidden), sink)]


def _bias_dropout_add(g: Graph, spec: _specs.BiasDropoutAddPass) -> list[Value]:
    stages.refuse_dropout(g, spec.dropout)
    return [g.Sum(*[g.floats(slot) for slot in (spec.x, spec.bias, spec.residual) if slot is not None])]


def _l2_norm(g: Graph, spec: _specs.L2NormPass) -> list[Value]:
    return [stages.l2_normalize(g, spec.epsilon, g.floats(spec.x))]


def _hyena_mixer(g: Graph, spec: _specs.HyenaMixerPass) -> list[Value]:
    return conv.hyena_mixer(g, spec.mixer, g.floats(spec.x), g.fixed_size(spec.x, 1) // 3)


def _rearrange(g: Graph, spec: RearrangePass) -> list[Value]:
    return [g.Transpose(g.tensor(spec.x), perm=[2, 0, 1] if spec.bhl_to_lbh else [1, 2, 0])]


_TRANSLATIONS: dict[type, Callable[[Graph, Any], list[Value]]] = {
    _specs.AttentionPass: _attention,
    _specs.BiasDropoutAddPass: _bias_dropout_add,
    _specs.BlocksPass: blocks.blocks,
    _specs.HyenaMixerPass: _hyena_mixer,
    _specs.L2NormPass: _l2_norm,
    _specs.NormPass: chain.norm,
    _specs.QkvRopePass: _qkv_rope,
    _specs.RopePass: _rope,
    B2bConvPass: conv.b2b_conv,
    ChainPass: chain.chain,
    ConvPass: conv.causal_conv,
    RearrangePass: _rearrange,
    SoftmaxPass: _softmax,
}
