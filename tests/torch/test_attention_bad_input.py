"""Wrong masks and offsets, and options that contradict each other: each raises by name and does no harm."""

import pytest
import torch
from attention_cases import OTHER_LENGTH, offsets, padding_mask, token_axes
from layer_harness import BATCH, HEAD_SIZE, HEADS, HIDDEN, LENGTH, build, noise

import narrowgauge.torch as ng

KINDS = ["DotProductAttention", "MultiheadAttention", "TransformerLayer"]
PADDING = padding_mask([5, 16, 9], LENGTH)
SCORES = torch.zeros(BATCH, HEADS, LENGTH, LENGTH)
OFFSETS = offsets([5, 16, 9])
POST, ALIBI = {"core_attention_bias_type": "post_scale_bias"}, {"core_attention_bias_type": "alibi"}

# A mask type, other keywords, and the message.
DENSE = [
    ("causal", {"attention_mask": PADDING}, "attention_mask is a tensor .* 'causal' takes none"),
    ("no_mask", {"attention_mask": (PADDING, PADDING)}, "attention_mask is .* 'no_mask' takes none"),
    ("upper", {}, "attn_mask_type is 'upper'"),
    (["causal"], {}, r"attn_mask_type is \['causal'\]"),
    ("padding", {}, "attention_mask and cu_seqlens_q are None"),
    ("padding", {"attention_mask": PADDING.long()}, "attention_mask has dtype torch.int64"),
    ("padding", {"attention_mask": PADDING[:, 0, 0]}, r"attention_mask has shape \[3, 16\]"),
    ("padding", {"attention_mask": PADDING[..., 1:]}, r"attention_mask has shape \[3, 1, 1, 15\]"),
    ("padding", {"attention_mask": (PADDING, PADDING[1:])}, r"attention_mask has shape \[2, 1, 1, 16\].* keys"),
    ("padding", {"attention_mask": [PADDING] * 3}, "attention_mask is a sequence of 3"),
    ("padding", {"attention_mask": PADDING.numpy()}, "attention_mask is of type ndarray"),
    ("padding", {"attention_mask": PADDING, "cu_seqlens_q": OFFSETS}, "attention_mask .* say where the padding is"),
    ("arbitrary", {}, "'arbitrary', but attention_mask is None"),
    ("arbitrary", {"attention_mask": SCORES}, "attention_mask has dtype torch.float32"),
    ("arbitrary", {"attention_mask": SCORES[:, 1:].bool()}, r"attention_mask has shape \[3, 3, 16, 16\]"),
    ("arbitrary", {"attention_mask": SCORES[None].bool()}, r"attention_mask has shape \[1, 3, 4, 16, 16\]"),
    ("causal", {"window_size": (-2, 0)}, r"window_size\[0\] is -2"),
    ("no_mask", {"window_size": (1, 2.0)}, r"window_size\[1\] is 2.0"),
    ("causal", {"window_size": (2**70, 0)}, rf"window_size\[0\] is {2**70}"),
    ("causal", {"window_size": 4}, "window_size is 4"),
    ("causal", POST, "core_attention_bias is None"),
    ("causal", {"core_attention_bias": SCORES}, "core_attention_bias_type is 'no_bias'"),
    ("causal", ALIBI | {"core_attention_bias": SCORES}, "core_attention_bias_type is 'alibi'"),
    ("causal", {"core_attention_bias_type": "t5"}, "core_attention_bias_type is 't5'"),
    ("causal", POST | {"core_attention_bias": SCORES[..., 1:]}, r"core_attention_bias has shape \[3, 4, 16, 15\]"),
    ("causal", POST | {"core_attention_bias": SCORES.double()}, "core_attention_bias has dtype float64"),
    ("causal", {"alibi_slopes": torch.ones(HEADS)}, "alibi_slopes .* Pass 'alibi'"),
    ("causal", ALIBI | {"alibi_slopes": torch.ones(2, HEADS)}, r"alibi_slopes has shape \[2, 4\]"),
    ("causal", ALIBI | {"alibi_slopes": torch.ones(HEADS, requires_grad=True)}, "alibi_slopes requires a gradient"),
    ("padding", {"cu_seqlens_q": OFFSETS[:-1]}, "cu_seqlens_q has 3 entries, but the batch size is 3"),
    ("padding", {"cu_seqlens_q": offsets([5, 17, 9])}, "cu_seqlens_q has a sequence of 17 tokens"),
    ("padding", {"cu_seqlens_q": OFFSETS, "cu_seqlens_q_padded": OFFSETS}, "cu_seqlens_q_padded is a tensor"),
    ("causal", {"pad_between_seqs": True}, "cu_seqlens_q is None"),
    ("causal", {"max_seqlen_q": -1}, "max_seqlen_q is -1"),
    ("causal", {"fast_zero_fill": "yes"}, "fast_zero_fill is 'yes'"),
]
PACKED = [
    ({"cu_seqlens_q": None}, "cu_seqlens_q is None, but the format is 'thd'"),
    ({"cu_seqlens_q": [0, 48]}, "cu_seqlens_q is of type list"),
    ({"cu_seqlens_q": OFFSETS.float()}, "cu_seqlens_q has dtype torch.float32"),
    ({"cu_seqlens_q": OFFSETS[None]}, r"cu_seqlens_q has shape \[1, 4\]"),
    ({"cu_seqlens_q": OFFSETS + 1}, r"cu_seqlens_q\[0\] is 1"),
    ({"cu_seqlens_q": offsets([5, -1, 9])}, r"cu_seqlens_q\[2\] is 4, after 5"),
    ({"cu_seqlens_q": offsets([40, 9])}, "cu_seqlens_q ends at 49, but there are 48 tokens"),
    ({"cu_seqlens_kv": OFFSETS[:-1]}, "cu_seqlens_q has 4 entries, and cu_seqlens_kv has 3"),
    ({"cu_seqlens_kv_padded": OFFSETS}, "cu_seqlens_kv is None"),
    ({"max_seqlen_q": 15}, "max_seqlen_q is 15, but a sequence has 16"),
    ({"cu_seqlens_kv": OFFSETS, "max_seqlen_kv": 15}, "max_seqlen_kv is 15, but a sequence has 16"),
    ({"cu_seqlens_q_padded": OFFSETS[:-1]}, "cu_seqlens_q_padded has 3 entries"),
    ({"cu_seqlens_q_padded": offsets([8, 15, 9])}, "cu_seqlens_q_padded leaves 15 rows for sequence 1"),
    ({"cu_seqlens_q_padded": offsets([20, 20, 20])}, "cu_seqlens_q_padded ends at 60"),
    ({"cu_seqlens_q_padded": offsets([8, 16, 9]), "pad_between_seqs": False}, "pad_between_seqs is False"),
    ({"pad_between_seqs": True}, "pad_between_seqs is True, but cu_seqlens_q_padded is None"),
    ({"attention_mask": PADDING}, "attention_mask .* say where the padding is"),
    (POST | {"core_attention_bias": SCORES[..., 1:]}, r"core_attention_bias has shape \[3, 4, 16, 15\].* 16 tokens"),
]


def caller(kind, layout):
    """A function of a mask type and keywords, which calls one module."""
    x = noise((*token_axes(layout), HIDDEN), 1)
    if kind == "TransformerLayer":
        layer = build(kind, "cpu", attn_input_format=layout)
        return lambda mask_type, keywords: layer(x, self_attn_mask_type=mask_type, **keywords)
    if kind == "MultiheadAttention":
        module, inputs = build(kind, "cpu", qkv_format=layout), [x]
    else:
        module, inputs = ng.DotProductAttention(HEADS, HEAD_SIZE, qkv_format=layout), [x.unflatten(-1, (HEADS, -1))] * 3
    return lambda mask_type, keywords: module(*inputs, attn_mask_type=mask_type, **keywords)


def assert_named(kind, call, cases, good):
    expected = call(*good)
    for *arguments, message in cases:
        with pytest.raises((TypeError, ValueError, NotImplementedError), match=f"(?s)^{kind}: .*{message}"):
            call(*arguments)
    assert torch.equal(call(*good), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_bad_arguments_of_a_dense_call(kind):
    assert_named(kind, caller(kind, "sbhd"), DENSE, ("padding", {"attention_mask": PADDING}))


@pytest.mark.parametrize("kind", KINDS)
def test_bad_arguments_of_a_packed_call(kind):
    good = {"cu_seqlens_q": OFFSETS}
    cases = [("padding", good | keywords, message) for keywords, message in PACKED]
    assert_named(kind, caller(kind, "thd"), cases, ("padding", good))


@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
def test_keys_of_another_length_need_their_own_offsets(layout):
    module = ng.DotProductAttention(HEADS, HEAD_SIZE, qkv_format=layout, attn_mask_type="padding")
    query = noise((*token_axes(layout), HEADS, HEAD_SIZE), 1)
    keys = torch.cat([query, query], int(layout == "bshd"))
    with pytest.raises(ValueError, match=r"cu_seqlens_kv is None, but the keys have a length of (32|96)"):
        module(query, keys, keys, cu_seqlens_q=OFFSETS)


def test_a_layer_number_and_an_offset_of_angles_are_numbers():
    with pytest.raises(ValueError, match=r"^TransformerLayer: layer_number is \[1\]"):
        build("TransformerLayer", "cpu", layer_number=[1])
    with pytest.raises(ValueError, match=r"^RotaryPositionEmbedding: offset is None"):
        ng.RotaryPositionEmbedding(8)(4, offset=None)


CONTEXT = noise((OTHER_LENGTH, BATCH, HIDDEN), 2)
PADDED = {"enc_dec_attn_mask_type": "padding"}


def test_bad_arguments_of_a_decoder():
    layer, x = build("TransformerLayer", "cpu", layer_type="decoder"), noise((LENGTH, BATCH, HIDDEN), 1)
    cases = [
        ({"encoder_output": None}, "encoder_output is None"),
        ({"encoder_output": CONTEXT[..., 1:]}, r"encoder_output has shape \[24, 3, 63\]"),
        ({"encoder_output": CONTEXT[:, 1:]}, r"encoder_output has shape \[24, 2, 64\].* batch size"),
        ({"encoder_output": CONTEXT[0]}, r"encoder_output has shape \[3, 64\]"),
        ({"encoder_output": CONTEXT.bfloat16()}, "encoder_output has dtype bfloat16"),
        ({"enc_dec_attn_mask": PADDING}, "enc_dec_attn_mask .* enc_dec_attn_mask_type 'no_mask' takes none"),
        (PADDED | {"enc_dec_attn_mask": PADDING}, r"enc_dec_attn_mask is a tensor.* \(queries, keys\) pair"),
        (PADDED | {"enc_dec_attn_mask": (PADDING, PADDING)}, r"enc_dec_attn_mask has shape \[3, 1, 1, 16\].* keys"),
        ({"enc_dec_window_size": (1,)}, r"enc_dec_window_size is \(1,\)"),
    ]
    assert_named("TransformerLayer", lambda given: layer(x, **{"encoder_output": CONTEXT} | given), cases, ({},))


@pytest.mark.parametrize(
    ("kind", "options", "keywords"),
    [
        ("TransformerLayer", {}, {"encoder_output": CONTEXT}),
        ("TransformerLayer", {}, {"enc_dec_attn_mask": PADDING}),
        ("TransformerLayer", {}, PADDED),
        ("TransformerLayer", {}, {"enc_dec_window_size": (1, 1)}),
        ("MultiheadAttention", {}, {"encoder_output": CONTEXT}),
        ("MultiheadAttention", {"attention_type": "cross"}, {"encoder_output": None}),
    ],
)
def test_arguments_of_cross_attention_go_with_it(kind, options, keywords):
    with pytest.raises(ValueError, match=f"^{kind}: {next(iter(keywords))} is "):
        build(kind, "cpu", **options)(CONTEXT, **keywords)


@pytest.mark.parametrize(
    "options",
    [
        {"layer_type": "decoder", "parallel_attention_mlp": True},
        {"output_layernorm": True, "parallel_attention_mlp": True},
        {"apply_residual_connection_post_layernorm": True, "parallel_attention_mlp": True},
        {"enc_dec_attn_mask_type": "padding"},
        {"enc_dec_window_size": (2, 2)},
        {"qk_norm_before_rope": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_contradict_each_other(options):
    with pytest.raises(ValueError, match=f"^TransformerLayer: .*{next(iter(options))} is "):
        build("TransformerLayer", "cpu", **options)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_packed_sequences_have_two_dimensions(kind):
    module = build(kind, "cpu", **{"qkv_format" if kind == "MultiheadAttention" else "attn_input_format": "thd"})
    with pytest.raises(ValueError, match=r"the input has shape \[48, 1, 64\]\. Pass two dimensions"):
        module(noise((BATCH * LENGTH, 1, HIDDEN), 1), cu_seqlens_q=OFFSETS)
