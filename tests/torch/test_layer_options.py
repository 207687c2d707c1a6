"""Seeded sweeps of the options of MultiheadAttention and TransformerLayer, fused and child by child."""

from random import Random

import pytest
import torch
from attention_cases import (
    LAYOUTS,
    MASK_TYPES,
    OTHER_LENGTH,
    draw_keywords,
    draw_mask,
    draw_window,
    offsets,
    sweep,
    token_axes,
)
from layer_harness import (
    BATCH,
    CURRENT,
    DELAYED,
    HEAD_SIZE,
    HEADS,
    HIDDEN,
    LENGTH,
    Subject,
    assert_within,
    build,
    is_one_node,
    noise,
    step,
)
from torch.utils.checkpoint import checkpoint

import narrowgauge.torch as ng
from narrowgauge.recipe import Float8BlockScaling, MXFP8BlockScaling, NVFP4BlockScaling

QK_NORMS = ["L2Normalization", "RMSNorm", "LayerNorm"]
SHAPES = {
    "pre-norm": {},
    "post-norm": {"apply_residual_connection_post_layernorm": True},
    "bert": {"output_layernorm": True},
    "both": {"apply_residual_connection_post_layernorm": True, "output_layernorm": True},
    "falcon": {"parallel_attention_mlp": True},
}
DECODER = {"layer_type": "decoder"}


def draw_shared_options(random):
    options = {
        "num_gqa_groups": random.choice([1, 2, HEADS]),
        "fuse_qkv_params": random.random() < 0.7,
        "qkv_weight_interleaved": random.random() < 0.7,
        "rotary_pos_interleaved": random.random() < 0.3,
        "bias": random.random() < 0.7,
        "normalization": random.choice(["LayerNorm", "RMSNorm"]),
        "zero_centered_gamma": random.random() < 0.3,
        "softmax_type": random.choice(["vanilla", "vanilla", "off-by-one", "learnable"]),
        "window_size": draw_window(random),
    }
    if random.random() < 0.5:
        options |= {"qk_norm_type": random.choice(QK_NORMS), "qk_norm_before_rope": random.random() < 0.5}
        options["qk_norm_eps"] = random.choice([1e-6, 0.1])
    return options


def draw_angles(random, options, device):
    share, interleaved = random.choice([1, 0.5]), options["rotary_pos_interleaved"]
    table = ng.RotaryPositionEmbedding(HEAD_SIZE, share, interleaved=interleaved).to(device)(OTHER_LENGTH)
    return random.choice([None, table, table, (table, 0.5 * table + 1)])


def tokens(layout, length, seed, device, dtype=torch.float32):
    return noise((*token_axes(layout, length), HIDDEN), seed, dtype, device)


def unfuse(module):
    for child in module.modules():
        child.register_forward_hook(lambda *_: None)


def check_both_ways(subject, x, recipe=None, **keywords):
    out = subject.module(x.detach().requires_grad_(), **keywords)
    assert is_one_node(out[0] if isinstance(out, tuple) else out)
    subject.check_steps(recipe, x, **keywords)
    unfuse(subject.module)
    subject.check(recipe, x, **keywords)


@sweep(42, on_the_gpu=10)
def test_sweep_of_multihead_attention(seed, device):
    random = Random(seed)
    layout, mask_type, cross = LAYOUTS[seed % 3], MASK_TYPES[seed % 7], seed % 2
    options = draw_shared_options(random) | {"qkv_format": layout, "attn_mask_type": mask_type}
    options |= {"input_layernorm": random.random() < 0.6, "return_bias": random.random() < 0.3}
    options["return_layernorm_output"] = options["input_layernorm"] and random.random() < 0.4
    options["attention_type"] = "cross" if cross else "self"
    keywords = draw_keywords(random, layout, mask_type, (LENGTH, OTHER_LENGTH)[: 1 + cross], device, torch.float32)
    keywords["rotary_pos_emb"] = draw_angles(random, options, device)
    if cross:
        keywords["encoder_output"] = tokens(layout, OTHER_LENGTH, 2, device).requires_grad_(random.random() < 0.8)
    check_both_ways(Subject("MultiheadAttention", device, **options), tokens(layout, LENGTH, 1, device), **keywords)


def draw_cross_attention(random, layout, options, keywords, device):
    """Adds to what was drawn for the self-attention. One bias serves both, so their keys are as many."""
    has_offsets = "cu_seqlens_q" in keywords
    mask_type = random.choice([name for name in MASK_TYPES if not has_offsets or "padding" in name])
    options |= DECODER | {"enc_dec_attn_mask_type": mask_type, "enc_dec_window_size": draw_window(random)}
    length = LENGTH if "core_attention_bias" in keywords else OTHER_LENGTH
    keywords["encoder_output"] = tokens(layout, length, 2, device).requires_grad_()
    if not has_offsets:
        keywords["enc_dec_attn_mask"] = draw_mask(random, mask_type, (LENGTH, length), device)
        return
    keywords["cu_seqlens_kv"] = offsets([length - 4, 3, length - 1], device)
    if "cu_seqlens_q_padded" in keywords:
        keywords["cu_seqlens_kv_padded"] = offsets([length, 4, length], device)


@sweep(42, on_the_gpu=10)
def test_sweep_of_transformer_layers(seed, device):
    random = Random(1000 + seed)
    layout, mask_type, shape = LAYOUTS[seed % 3], MASK_TYPES[seed % 7], [*SHAPES][seed % 5]
    options = draw_shared_options(random) | SHAPES[shape] | {"attn_input_format": layout}
    keywords = draw_keywords(random, layout, mask_type, (LENGTH,), device, torch.float32)
    (options if random.random() < 0.5 else keywords)["self_attn_mask_type"] = mask_type
    if "self_attn_mask_type" in keywords:
        keywords["window_size"] = options.pop("window_size")
    keywords["rotary_pos_emb"] = draw_angles(random, options, device)
    if seed % 2 and shape != "falcon":
        draw_cross_attention(random, layout, options, keywords, device)
    check_both_ways(Subject("TransformerLayer", device, **options), tokens(layout, LENGTH, 1, device), **keywords)


RECIPES = {
    "delayed": DELAYED,
    "current": CURRENT,
    "block": Float8BlockScaling(),
    "mxfp8": MXFP8BlockScaling(),
    "nvfp4": NVFP4BlockScaling(disable_stochastic_rounding=True),
}
EVERYTHING = DECODER | SHAPES["both"] | {"qk_norm_type": "RMSNorm", "num_gqa_groups": 2, "fuse_qkv_params": True}


def keywords_for(options, device, dtype=torch.float32):
    keywords = {"rotary_pos_emb": ng.RotaryPositionEmbedding(HEAD_SIZE).to(device)(OTHER_LENGTH)}
    if options.get("layer_type") == "decoder":
        keywords["encoder_output"] = tokens("sbhd", OTHER_LENGTH, 2, device, dtype).requires_grad_()
    return keywords


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("options", [EVERYTHING, SHAPES["falcon"]], ids=["decoder", "falcon"])
def test_under_each_recipe(recipe, options, device):
    subject = Subject("TransformerLayer", device, **options)
    check_both_ways(subject, subject.input(), RECIPES[recipe], **keywords_for(options, device))


@pytest.mark.parametrize("options", [EVERYTHING, SHAPES["falcon"]], ids=["decoder", "falcon"])
@pytest.mark.parametrize(("dtype", "autocast"), [(torch.bfloat16, None), (torch.float32, torch.bfloat16)], ids=str)
def test_in_sixteen_bits(options, dtype, autocast, device):
    subject, keywords = Subject("TransformerLayer", device, dtype, **options), keywords_for(options, device, dtype)
    subject.check(autocast=autocast, **keywords)
    unfuse(subject.module)
    subject.check(autocast=autocast, **keywords)


@pytest.mark.parametrize(
    ("options", "trained"),
    [(EVERYTHING, name) for name in ("q_norm", "inter_attention.k_norm", "key_value", "layernorm.", "encoder_output")]
    + [(SHAPES["falcon"], name) for name in ("self_attention", "layernorm_mlp")]
    + [(SHAPES["post-norm"], "layernorm_qkv.layer_norm"), ({"softmax_type": "learnable"}, "softmax_offset")],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_part_trains_alone(options, trained, device):
    subject, keywords = Subject("TransformerLayer", device, **options), keywords_for(options, device)
    for name, tensor in (*subject.module.named_parameters(), *keywords.items()):
        tensor.requires_grad_(trained in name)
    assert len(subject.check(train_input=False, **keywords)) > 1


def test_cached_weights_and_main_grads_find_their_products_in_a_decoder(device):
    subject = Subject("TransformerLayer", device, **EVERYTHING, fuse_wgrad_accumulation=True)
    x, keywords = subject.input(), keywords_for(EVERYTHING, device)
    expected, _ = subject.expect(x, CURRENT, **keywords)
    weights = {name: weight for name, weight in subject.module.named_parameters() if weight.ndim == 2}
    for weight in weights.values():
        weight.main_grad = torch.ones_like(weight)
    for is_first in True, False:
        actual = step(subject.module, x, CURRENT, is_first_microbatch=is_first, **keywords)
    actual |= {name: weight.main_grad / 2 for name, weight in weights.items()}
    assert_within(actual, expected, subject.bound(CURRENT))


def test_each_backward_pass_has_the_offsets_of_its_own_forward_pass(device):
    subject = Subject("TransformerLayer", device, attn_input_format="thd")
    x, calls = tokens("thd", LENGTH, 1, device), [{"cu_seqlens_q": offsets(n, device)} for n in ([20, 28], [31, 17])]

    def with_another_call(x, **keywords):
        y = checkpoint(subject.module, x, use_reentrant=False, **keywords)
        z = subject.module(x, **keywords)
        subject.module(x, **calls[1])
        return (y + z) / 2

    subject.check(None, x, through=with_another_call, **calls[0])


def test_padding_between_packed_sequences_needs_no_angles(device):
    subject = Subject("MultiheadAttention", device, qkv_format="thd", qk_norm_type="RMSNorm")
    check_both_ways(
        subject,
        tokens("thd", LENGTH, 1, device),
        cu_seqlens_q=offsets([9, 4], device),
        cu_seqlens_q_padded=offsets([20, 28], device),
        rotary_pos_emb=ng.RotaryPositionEmbedding(HEAD_SIZE)(9).to(device),
    )


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_a_decoder_takes_an_empty_side(queries, keys, device):
    subject = Subject("TransformerLayer", device, **EVERYTHING)
    context = tokens("sbhd", keys, 2, device).requires_grad_()
    subject.check(None, tokens("sbhd", queries, 1, device), encoder_output=context)


def test_a_norm_that_is_added_or_changed_later_takes_effect(device):
    subject = Subject("MultiheadAttention", device)
    subject.check()
    subject.module.q_norm, subject.module.k_norm = ng.L2Normalization(), ng.L2Normalization()
    subject.options["qk_norm_type"] = "L2Normalization"
    subject.check()
    subject.module.q_norm.eps = subject.module.k_norm.eps = subject.options["qk_norm_eps"] = 2.0
    subject.check()


def dropout_factors(options, layout, device, **keywords):
    """Reads the factors that seed 5 gives off a layer whose output is their sum, with weights of 1, 10 and 100."""
    probe = build("TransformerLayer", device, **options).requires_grad_(False)
    for parameter in probe.parameters():
        parameter.zero_()
    probe.self_attention.proj.bias.fill_(1)
    if "parallel_attention_mlp" not in options:
        probe.layernorm_mlp.fc2_bias.fill_(10)
    if "layer_type" in options:
        probe.inter_attention.proj.bias.fill_(100)
    torch.manual_seed(5)
    digits = probe(0 * tokens(layout, LENGTH, 1, device), **keywords).cpu().double().round()
    return {"first": digits % 10, "second": digits // 10 % 10, "cross": digits // 100}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [{}, SHAPES["falcon"], DECODER], ids=["encoder", "falcon", "decoder"])
@pytest.mark.parametrize("hidden_dropout", [0.0, 0.5])
def test_results_and_gradients_follow_drop_path(layout, shape, hidden_dropout, device):
    options = shape | {"attn_input_format": layout, "drop_path_rate": 0.5, "hidden_dropout": hidden_dropout}
    keywords = {"encoder_output": tokens(layout, OTHER_LENGTH, 2, device)} if shape is DECODER else {}
    if layout == "thd":
        keywords |= {"cu_seqlens_q": offsets([7, 0, 20, 3, 9, 9], device), "cu_seqlens_kv": offsets([8] * 6, device)}
    masks = dropout_factors(options, layout, device, **keywords)
    subject, x = Subject("TransformerLayer", device, **options), tokens(layout, LENGTH, 1, device)
    expected, _ = subject.expect(x, masks=masks, **keywords)
    for _ in range(2):
        torch.manual_seed(5)
        assert_within(step(subject.module, x, **keywords), expected, subject.bound(None))
        unfuse(subject.module)
    if shape is DECODER:
        assert masks["cross"].unique().tolist() == ([0, 2] if hidden_dropout else [1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_drop_path_drops_whole_samples_at_its_rate_and_only_in_training(layout, device):
    layer = build("TransformerLayer", device, attn_input_format=layout, drop_path_rate=0.25).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.zero_()
    layer.layernorm_mlp.fc2_bias.fill_(3)
    samples, length = 200 * BATCH, 2
    axes = {"sbhd": (length, samples), "bshd": (samples, length), "thd": (samples * length,)}[layout]
    keywords = {"cu_seqlens_q": offsets([length] * samples, device)} if layout == "thd" else {}
    x = torch.zeros(*axes, HIDDEN, device=device)
    y = layer(x, **keywords)
    y = (y.transpose(0, 1) if layout == "sbhd" else y).reshape(samples, -1).round()
    assert (y == y[:, :1]).all()
    assert y.unique().tolist() == [0, 4]
    assert (y == 0).double().mean().item() == pytest.approx(0.25, abs=0.06)
    assert (layer.eval()(x, **keywords) == 3).all()


def linear_keys(name, parts=("",), norm=False):
    prefixes = (["layer_norm_"] if norm else []) + [f"{part}_" if part else "" for part in parts]
    return {f"{name}.{prefix}{kind}" for prefix in prefixes for kind in ("weight", "bias")}


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({"attention_type": "cross"}, linear_keys("query_layer") | linear_keys("key_value", ["key", "value"])),
        (
            {"attention_type": "cross", "input_layernorm": True, "fuse_qkv_params": True},
            linear_keys("layernorm_query", norm=True) | linear_keys("key_value"),
        ),
        (
            {"qk_norm_type": "LayerNorm", "softmax_type": "learnable", "fuse_qkv_params": True},
            linear_keys("qkv") | linear_keys("q_norm") | linear_keys("k_norm") | {"core_attention.softmax_offset"},
        ),
        ({"qk_norm_type": "L2Normalization"}, linear_keys("qkv", ["query", "key", "value"])),
    ],
)
def test_state_dict_keys(options, keys):
    module = build("MultiheadAttention", "cpu", **options)
    state = module.state_dict()
    assert state.keys() == keys | linear_keys("proj")
    # Transformer Engine saves one of these for every child.
    extra = {f"{name}._extra_state": torch.empty(0, dtype=torch.uint8) for name, _ in module.named_children()}
    module.load_state_dict(state | extra)


def test_every_parameter_is_made_on_the_device_that_is_asked_for():
    layer = ng.TransformerLayer(HIDDEN, HIDDEN, HEADS, **EVERYTHING, softmax_type="learnable", device="meta")
    assert {parameter.device.type for parameter in layer.parameters()} == {"meta"}
