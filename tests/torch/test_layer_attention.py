"""The options of MultiheadAttention and TransformerLayer: head order, formats, masks, RoPE and dropout."""

import pytest
import torch
from layer_harness import (
    ATTENTION_KINDS,
    BATCH,
    DTYPES,
    HEAD_SIZE,
    HEADS,
    HIDDEN,
    LENGTH,
    RECIPES,
    SHAPE,
    Subject,
    assert_same_bits,
    assert_within,
    bound_for,
    build,
    deterministic,
    noise,
    relative_error,
    step,
)
from layer_reference import rotate

import narrowgauge.torch as ng

ORDERS = {
    "parts": {},
    "grouped": {"fuse_qkv_params": True},
    "stacked": {"fuse_qkv_params": True, "qkv_weight_interleaved": False},
}


def angles(device, length=LENGTH, **options):
    return ng.RotaryPositionEmbedding(HEAD_SIZE, **options).to(device)(length)


def subject_in(tensor_format, kind, device, **options):
    name = "qkv_format" if kind == "MultiheadAttention" else "attn_input_format"
    subject = Subject(kind, device, **options, **{name: tensor_format})
    return subject, subject.input(SHAPE if tensor_format == "sbhd" else (BATCH, LENGTH, HIDDEN))


def check_fused_and_unfused(subject, x=None, **keywords):
    subject.check(None, x, **keywords)
    for child in subject.module.modules():
        child.register_forward_hook(lambda *_: None)
    subject.check(None, x, **keywords)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("groups", [1, 2, HEADS])
@pytest.mark.parametrize("tensor_format", ["sbhd", "bshd"])
@pytest.mark.parametrize("rope", [False, True])
def test_head_orders(order, groups, tensor_format, rope, device):
    subject, x = subject_in(tensor_format, "MultiheadAttention", device, num_gqa_groups=groups, **ORDERS[order])
    check_fused_and_unfused(subject, x, rotary_pos_emb=angles(device) if rope else None)


@pytest.mark.parametrize("kind", ATTENTION_KINDS)
@pytest.mark.parametrize("tensor_format", ["sbhd", "bshd"])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("tables", ["whole", "partial", "longer", "separate"])
def test_rope(kind, tensor_format, interleaved, tables, device):
    table = angles(
        device,
        length=2 * LENGTH if tables == "longer" else LENGTH,
        rotary_percent=0.5 if tables == "partial" else 1.0,
        interleaved=interleaved,
    )
    options = {"num_gqa_groups": 2, "fuse_qkv_params": True, "rotary_pos_interleaved": interleaved}
    subject, x = subject_in(tensor_format, kind, device, **options)
    check_fused_and_unfused(subject, x, rotary_pos_emb=(table, 0.5 * table + 1) if tables == "separate" else table)


@pytest.mark.parametrize("kind", ATTENTION_KINDS)
@pytest.mark.parametrize(("built", "called"), [("no_mask", None), ("no_mask", "causal"), ("causal", "no_mask")])
def test_mask_type(kind, built, called, device):
    name = "attn_mask_type" if kind == "MultiheadAttention" else "self_attn_mask_type"
    check_fused_and_unfused(Subject(kind, device, **{name: built}), **{name: called})


@pytest.mark.parametrize("kind", ATTENTION_KINDS)
def test_kv_channels_need_not_divide_the_hidden_size(kind, device):
    subject = Subject(kind, device, num_attention_heads=3, kv_channels=HEAD_SIZE)
    assert getattr(subject.module, "self_attention", subject.module).proj.weight.shape == (HIDDEN, 3 * HEAD_SIZE)
    check_fused_and_unfused(subject)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("options", "offset", "stretch"),
    [
        ({}, 0, 1),
        ({"rotary_base": 500000.0, "rotary_percent": 0.5}, 7, 1),
        ({"seq_len_interpolation_factor": 2, "pretrained_max_position_embeddings": 16}, 0, 2),
        ({"seq_len_interpolation_factor": 2, "pretrained_max_position_embeddings": 4}, 3, LENGTH / 4),
    ],
    ids=["default", "offset", "interpolated", "stretched"],
)
def test_table_of_angles(options, offset, stretch, interleaved, device):
    table = ng.RotaryPositionEmbedding(HEAD_SIZE, interleaved=interleaved, **options).to(device)(LENGTH, offset)

    channels = int(HEAD_SIZE * options.get("rotary_percent", 1))
    pairs = [channel // 2 if interleaved else channel % (channels // 2) for channel in range(channels)]
    base = options.get("rotary_base", 10000)
    expected = [[(offset + s) / stretch * base ** (-2 * i / channels) for i in pairs] for s in range(LENGTH)]
    torch.testing.assert_close(table.cpu(), torch.tensor(expected)[:, None, None], rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tensor_format", ["sbhd", "bshd"])
def test_apply_rotary_pos_emb(dtype, tensor_format, device):
    x, gradient = (noise((LENGTH, BATCH, HEADS, HEAD_SIZE), seed, DTYPES[dtype], device) for seed in (1, 2))
    exact = x.cpu().double().requires_grad_()
    expected = rotate(exact, angles("cpu"), False)
    expected.backward(gradient.cpu().double())

    axis = int(tensor_format == "bshd")
    y = ng.apply_rotary_pos_emb(x.requires_grad_().transpose(0, axis), angles(device), tensor_format).transpose(0, axis)
    y.backward(gradient)

    bound = bound_for("Linear", DTYPES[dtype], None, device)
    assert_within({"y": y, "x": x.grad}, {"y": expected, "x": exact.grad}, bound)


DROPOUT = {"hidden_dropout": 0.25, "attention_dropout": 0.5}


def dropout_factors(device, seed):
    """Reads the masks that `seed` gives off modules whose results are those masks."""
    probe = build("TransformerLayer", device, **DROPOUT).requires_grad_(False)
    for parameter in probe.parameters():
        parameter.zero_()
    probe.self_attention.proj.bias.fill_(1)
    probe.layernorm_mlp.fc2_bias.fill_(2)
    torch.manual_seed(seed)
    kept = (probe(torch.zeros(SHAPE, device=device)).cpu().double() * 0.75).round()

    zeros = torch.zeros(LENGTH, BATCH, HEADS, HEAD_SIZE, device=device)
    one_hot = zeros + torch.eye(LENGTH, HEAD_SIZE, device=device)[:, None, None]
    torch.manual_seed(seed)
    weights = probe.self_attention.core_attention(zeros, zeros, one_hot).cpu().view(zeros.shape).permute(1, 2, 0, 3)
    return {"first": kept % 2 / 0.75, "second": kept // 2 / 0.75, "attention": (weights != 0).double() / 0.5}


def test_dropout_masks_are_independent_and_have_their_rates(device):
    masks = dropout_factors(device, 5)
    first, second = masks["first"] == 0, masks["second"] == 0
    assert first.double().mean().item() == pytest.approx(0.25, abs=0.04)
    assert second.double().mean().item() == pytest.approx(0.25, abs=0.04)
    assert (first & second).double().mean().item() == pytest.approx(0.25**2, abs=0.025)
    visible = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
    assert (masks["attention"][..., visible] == 0).double().mean().item() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("recipe", ["plain", "current"])
@pytest.mark.parametrize("hooked", [False, True])
def test_results_and_gradients_follow_the_dropout_masks(recipe, hooked, device):
    subject = Subject("TransformerLayer", device, **DROPOUT)
    if hooked:
        subject.module.self_attention.proj.register_forward_hook(lambda *_: None)
    expected, _ = subject.expect(subject.input(), RECIPES[recipe], masks=dropout_factors(device, 5))
    torch.manual_seed(5)
    assert_within(step(subject.module, subject.input(), RECIPES[recipe]), expected, subject.bound(RECIPES[recipe]))


@pytest.mark.parametrize("option", DROPOUT)
def test_a_seed_repeats_dropout_and_each_call_draws_anew(option, device):
    layer, x = (
        build("TransformerLayer", device, torch.bfloat16, **{option: 0.5}),
        noise(SHAPE, 1, torch.bfloat16, device),
    )
    with deterministic():
        torch.manual_seed(1)
        first, second = step(layer, x), step(layer, x)
        torch.manual_seed(1)
        assert_same_bits(step(layer, x), first)
    assert relative_error(second["output 0"], first["output 0"]) > 0.1


def test_eval_mode_drops_nothing(device):
    subject = Subject("TransformerLayer", device, **DROPOUT)
    subject.module.eval()
    check_fused_and_unfused(subject)


def test_dropping_everything_leaves_the_residual(device):
    x = noise(SHAPE, 1, device=device)
    results = step(build("TransformerLayer", device, hidden_dropout=1.0), x, gradient=2 * x)
    assert torch.equal(results.pop("output 0"), x)
    assert torch.equal(results.pop("input"), 2 * x)
    assert not any(gradient.any() for gradient in results.values())
