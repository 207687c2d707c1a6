"""onnxruntime runs exported layers as we do, at other sizes than the exported ones."""

import functools

import pytest
import torch
from layer_harness import HEAD_SIZE, HEADS, HIDDEN, LLAMA, build, noise
from onnx_harness import Call, Exported

import narrowgauge.torch as ng
from narrowgauge._activations import GATED, PLAIN
from narrowgauge.torch import ops

LONGEST = 64
ANGLES = noise((LONGEST, 1, 1, HEAD_SIZE), 7)


def inputs_of(length, batch, others):
    """`others` is the length of the keys in cross-attention."""
    rows, lengths = torch.arange(length), (length - 2 * torch.arange(batch)).clamp(min=0)
    ends = torch.cat([torch.zeros(1), lengths.cumsum(0)]).int()
    sizes = {
        "x": (length, batch, HIDDEN),
        "context": (others, batch, HIDDEN),
        "tokens": (length * batch + 1, HIDDEN),
        "q": (length, batch, 6, 8),
        "k": (others, batch, 2, 8),
        "v": (others, batch, 2, 4),
        "bias": (1, 6, length, others),
        "slopes": (batch, 6),
        "signal": (batch, 12, length),
        "history": (batch, 12, 5),
    }
    inputs = {name: noise(shape, seed) for seed, (name, shape) in enumerate(sizes.items())}
    inputs["bias"][:, 0, 0], inputs["bias"][:, 1, 0], inputs["bias"][:, 2, :, 0] = -torch.inf, -1e9, -torch.inf
    return inputs | {
        "left": (rows < length - lengths[:, None])[:, None, None],
        "holes": noise((batch, 1, 1, others), 20) > 0.3,
        "hidden": noise((batch, 1, length, others), 21) > 0.5,
        "ends": ends,
        "starts": length * torch.arange(batch + 1).int(),
        "shifts": torch.arange(batch).int(),
    }


def layer(function=lambda m, t: m(t["x"]), kind="TransformerLayer", **options):
    return lambda: Call(build(kind, "cpu", **options), function)


def attention(arguments=lambda t: {}, **options):
    def function(module, t):
        return module(t["q"], t["k"], t["v"], **arguments(t))

    def make():
        module = ng.DotProductAttention(6, (8, 4), 2, attention_type="cross", **options)
        for offset in module.parameters():
            offset.data = noise(offset.shape, 3)
        return Call(module.cpu(), function)

    return make


def function(compute):
    return lambda: Call(None, lambda _, t: compute(t))


def hyena(kind, **options):
    def in_two_steps(module, t):
        y, state = module(t["x"], return_state=True)
        return y, module(t["context"], initial_state=state, return_state=True)

    sizes = {"hidden_size": HIDDEN, "ffn_hidden_size": 32, "num_groups": 4, "input_format": "sbhd"}
    options["init_method"] = options["output_layer_init_method"] = functools.partial(torch.nn.init.normal_, std=0.1)
    return lambda: Call(ng.HyenaLayer(kind=kind, **sizes | options, device="cpu"), in_two_steps)


def sequential():
    model = ops.Sequential(
        ops.MakeExtraOutput(),
        ops.RMSNorm(HIDDEN, device="cpu"),
        ops.Linear(HIDDEN, 2 * HIDDEN, device="cpu"),
        ops.SwiGLU(),
        ops.ConstantScale(0.5),
        ops.AddExtraInput(),
        ops.Reshape((-1, HEAD_SIZE)),
        ops.L2Normalization(),
    )
    return Call(model, lambda m, t: m(t["x"], t["x"].flip(0)))


def converted():
    model = torch.nn.Sequential(torch.nn.Linear(HIDDEN, 32), torch.nn.Tanh(), torch.nn.Linear(32, 16, bias=False))
    ng.convert(model, min_size=0)
    assert isinstance(model[0], ng.Linear)
    return Call(model)


def with_rope(module, t):
    layer, rope = module
    x = t["x"].transpose(0, 1)
    return layer(x, rotary_pos_emb=rope(x.shape[1]))


def packed(t):
    return {"cu_seqlens_q": t["ends"], "cu_seqlens_q_padded": t["starts"]}


def packed_attention(module, t):
    q = t["tokens"][:, :48].unflatten(1, (6, 8))
    return module(q, q[:, :2] * 2, q[:, 2:4], **packed(t), core_attention_bias_type="alibi", alibi_slopes=t["slopes"])


def with_nan_in_padding(module, t):
    key, value = (t[name].masked_fill(t["holes"].permute(3, 0, 1, 2), torch.nan) for name in "kv")
    return module(key, key, value, t["holes"])


def heads(t):
    return t["x"].unflatten(2, (HEADS, HEAD_SIZE))


def scores(t):
    return torch.einsum("qbhd,kbd->bhqk", t["q"], t["k"][:, :, 0])


CALLS = {
    "Linear": layer(kind="Linear"),
    "Linear in parts": layer(kind="Linear", parameters_split={"a": 32, "b": 64}, return_bias=True),
    "LayerNorm": layer(kind="LayerNorm", zero_centered_gamma=True, eps=0.1),
    "LayerNorm of two axes": layer(lambda m, t: m(heads(t)), "LayerNorm", normalized_shape=(HEADS, HEAD_SIZE)),
    "RMSNorm": layer(kind="RMSNorm", eps=0.1),
    "LayerNormLinear": layer(kind="LayerNormLinear", return_layernorm_output=True, normalization="RMSNorm"),
    **{name: layer(kind="LayerNormMLP", activation=name) for name in PLAIN + GATED[:-1]},
    "clamped_swiglu": layer(
        kind="LayerNormMLP", activation="clamped_swiglu", activation_params={"limit": 0.5, "alpha": 1.3}
    ),
    "Sequential": sequential,
    "converted": converted,
    "no mask": attention(attn_mask_type="no_mask", softmax_scale=0.2),
    "causal, with the largest scores": attention(return_max_logit=True),
    "bottom right": attention(attn_mask_type="causal_bottom_right", softmax_type="off-by-one"),
    "window": attention(attn_mask_type="no_mask", window_size=(2, 1), softmax_type="learnable"),
    "arbitrary": attention(lambda t: {"attention_mask": t["hidden"]}, attn_mask_type="arbitrary"),
    "padding": attention(
        lambda t: {"attention_mask": (t["left"], t["holes"]), "core_attention_bias_type": "alibi"},
        attn_mask_type="padding_causal_bottom_right",
    ),
    "NaN in padding": lambda: Call(ng.DotProductAttention(2, (8, 4), attn_mask_type="padding"), with_nan_in_padding),
    "lengths": attention(lambda t: {"cu_seqlens_q": t["ends"]}, attn_mask_type="padding_causal_bottom_right"),
    "slopes": attention(lambda t: {"core_attention_bias_type": "alibi", "alibi_slopes": t["slopes"]}),
    **{
        kind: attention(lambda t, kind=kind: {"core_attention_bias_type": kind, "core_attention_bias": t["bias"]})
        for kind in ("pre_scale_bias", "post_scale_bias")
    },
    "packed": lambda: Call(
        ng.DotProductAttention(6, 8, 2, qkv_format="thd", attn_mask_type="padding"), packed_attention
    ),
    "MultiheadAttention": layer(kind="MultiheadAttention", qk_norm_type="L2Normalization"),
    "Llama": lambda: Call(
        torch.nn.ModuleList([build("TransformerLayer", "cpu", **LLAMA), ng.RotaryPositionEmbedding(8).cpu()]),
        with_rope,
    ),
    "decoder": layer(
        lambda m, t: m(
            t["x"], encoder_output=t["context"], enc_dec_attn_mask=(None, t["holes"]), rotary_pos_emb=(ANGLES, -ANGLES)
        ),
        layer_type="decoder",
        enc_dec_attn_mask_type="padding",
        num_gqa_groups=2,
        fuse_qkv_params=True,
        qk_norm_type="LayerNorm",
        qk_norm_before_rope=True,
    ),
    "post-norm": layer(
        lambda m, t: m(t["x"], t["left"]),
        output_layernorm=True,
        apply_residual_connection_post_layernorm=True,
        self_attn_mask_type="padding_causal",
        window_size=(3, 0),
    ),
    "packed and parallel": layer(
        lambda m, t: m(t["tokens"], **packed(t), rotary_pos_emb=ANGLES),
        attn_input_format="thd",
        self_attn_mask_type="padding_causal",
        parallel_attention_mlp=True,
        rotary_pos_interleaved=True,
        qk_norm_type="RMSNorm",
        zero_centered_gamma=True,
    ),
    "rope": function(lambda t: ng.apply_rotary_pos_emb(heads(t), ANGLES, start_positions=t["shifts"])),
    "qkv rope": function(
        lambda t: ng.apply_fused_qkv_rotary_pos_emb(
            t["x"].unflatten(2, (2, 32)), ANGLES[..., :8], -ANGLES[..., :8], [16, 8, 8]
        )
    ),
    "softmax": function(
        lambda t: ng.scaled_masked_softmax(scores(t), t["hidden"], 0.3, "bottom_right", t["slopes"][0])
    ),
    "L2Normalization": lambda: Call(ng.L2Normalization(0.1)),
    "rearrange": function(lambda t: (ng.rearrange(t["x"], False), ng.rearrange(t["signal"], True))),
    "causal_conv1d": function(
        lambda t: ng.causal_conv1d(
            t["signal"],
            ANGLES[:12, 0, 0, :6],
            ANGLES[:12, 0, 0, 7],
            tap_order="correlation",
            activation="silu",
            initial_state=t["history"],
            return_state=True,
        )
    ),
    "b2b_causal_conv1d": function(
        lambda t: ng.b2b_causal_conv1d(
            t["signal"], ANGLES[:12, 0, 0, :3], ANGLES[:2, 0, 0, 3:8], ANGLES[:4, 0, 0, 9], tap_order="fir"
        )
    ),
    "medium Hyena": hyena("medium", filter_size=6),
    "long Hyena": hyena("long", filter_size=4),
}


FILES = 6  # The time of the exporter's optimizer grows with the square of a graph's size.


@functools.cache
def exported(file):
    return Exported({name: CALLS[name]() for name in list(CALLS)[file::FILES]}, inputs_of, (5, 3, 7))


@pytest.mark.xdist_group("onnx layers")
@pytest.mark.parametrize("name", CALLS)
def test_onnxruntime_agrees(name):
    for sizes in [(11, 4, 6), (4, 2, 13), (1, 1, 1)]:
        for theirs, ours in exported(list(CALLS).index(name) % FILES).results(name, *sizes):
            torch.testing.assert_close(theirs, ours, rtol=1e-4, atol=2e-5)


@pytest.mark.xdist_group("onnx layers")
@pytest.mark.parametrize("file", range(FILES))
def test_a_file_has_only_standard_operators(file):
    proto = exported(file).proto
    assert {node.domain for node in proto.graph.node} == {""}
    assert not proto.functions
