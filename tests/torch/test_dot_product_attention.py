"""DotProductAttention's options against float64, and the back ends that serve it."""

from random import Random

import pytest
import torch
from attention_cases import (
    LAYOUTS,
    MASK_TYPES,
    OTHER_LENGTH,
    draw_keywords,
    draw_window,
    offsets,
    padding_mask,
    sweep,
    token_axes,
)
from attention_reference import attend
from layer_harness import (
    BATCH,
    HEAD_SIZE,
    HEADS,
    LENGTH,
    assert_within,
    build,
    exactly,
    fresh_leaves,
    noise,
    relative_error,
)

import narrowgauge
import narrowgauge.torch as ng

BOUNDS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def heads_for(module, layout, sides, device, dtype=torch.float32):
    sizes = module.hidden_size_per_attention_head_k, module.hidden_size_per_attention_head_v
    shapes = {
        "query_layer": (*token_axes(layout, sides[0]), HEADS, sizes[0]),
        "key_layer": (*token_axes(layout, sides[-1]), module.num_gqa_groups, sizes[0]),
        "value_layer": (*token_axes(layout, sides[-1]), module.num_gqa_groups, sizes[1]),
    }
    return {name: noise(shape, len(name) + sum(shape) + i, dtype, device).requires_grad_()
            for i, (name, shape) in enumerate(shapes.items())}  # fmt: skip


def differentiate(out, leaves):
    gradient = noise(out.shape, 9, torch.bfloat16).to(out)
    return {
        "out": out.detach(),
        **dict(zip(leaves, torch.autograd.grad(out, [*leaves.values()], gradient), strict=True)),
    }


def expect(options, keywords, sinks=None):
    """The output and the gradients of a module that has these `options`, and the largest scores."""
    leaves = fresh_leaves(keywords, exactly)
    if options.get("softmax_type") == "learnable":
        sinks = leaves["softmax_offset"] = exactly(sinks.detach()).requires_grad_()
    elif options.get("softmax_type") == "off-by-one":
        sinks = torch.zeros(HEADS, dtype=torch.float64)
    given = {name: exactly(keywords[name]) for name in ("query_layer", "key_layer", "value_layer")}
    exact = options | keywords | given | leaves
    out, largest = attend(
        *[exact[name] for name in given],
        exact.get("qkv_format", "sbhd"),
        exact.get("attn_mask_type", "causal"),
        exact.get("window_size"),
        exact,
        exact.get("attention_type") == "cross",
        exact.get("softmax_scale"),
        sinks,
    )
    return differentiate(out, leaves), largest


def check(module, options, keywords):
    dtype, leaves = keywords["query_layer"].dtype, fresh_leaves(keywords)
    expected, largest = expect(options, keywords, module.softmax_offset)
    out = module(**keywords | leaves)
    if options.get("return_max_logit"):
        out, reported = out
        assert (reported.dtype, reported.requires_grad) == (dtype, False)
        torch.testing.assert_close(exactly(reported), largest, rtol=BOUNDS[dtype], atol=BOUNDS[dtype])
    assert out.dtype == dtype
    actual = differentiate(out, leaves | dict(module.named_parameters()))
    if "softmax_offset" in expected:  # Its terms have both signs, and cancel.
        assert relative_error(actual.pop("softmax_offset"), expected.pop("softmax_offset")) <= 4 * BOUNDS[dtype]
    assert_within(actual, expected, BOUNDS[dtype])


def make(device, **options):
    module = ng.DotProductAttention(**{"num_attention_heads": HEADS, "kv_channels": HEAD_SIZE} | options).to(device)
    for parameter in module.parameters():
        parameter.data.copy_(noise(parameter.shape, 3))
    return module


@sweep(84, on_the_gpu=21)
def test_sweep_of_options(seed, device):
    random = Random(seed)
    layout, mask_type = LAYOUTS[seed % 3], MASK_TYPES[seed % 7]
    dtype = random.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    sides = random.choice([(LENGTH,), (LENGTH,), (LENGTH, OTHER_LENGTH), (OTHER_LENGTH, LENGTH)])
    options = {
        "kv_channels": random.choice([HEAD_SIZE, HEAD_SIZE, (HEAD_SIZE, 2 * HEAD_SIZE)]),
        "num_gqa_groups": random.choice([1, 2, HEADS]),
        "attention_type": "cross" if len(sides) > 1 else "self",
        "softmax_scale": random.choice([None, 0.4]),
        "softmax_type": random.choice(["vanilla", "vanilla", "off-by-one", "learnable"]),
        "return_max_logit": random.random() < 0.3,
    }
    keywords = draw_keywords(random, layout, mask_type, sides, device, dtype)
    chosen = {"qkv_format": layout, "attn_mask_type": mask_type, "window_size": draw_window(random)}
    (options if random.random() < 0.5 else keywords).update(chosen)
    module = make(device, **options)
    check(module, options, keywords | heads_for(module, layout, sides, device, dtype))


@pytest.mark.parametrize("name", ["query_layer", "value_layer", "core_attention_bias", "softmax_offset"])
def test_one_gradient_alone(name, device):
    options = {"softmax_type": "learnable"}
    module = make(device, **options).requires_grad_(name == "softmax_offset")
    tensors = heads_for(module, "sbhd", [LENGTH], device)
    tensors["core_attention_bias"] = noise((HEADS, LENGTH, LENGTH), 1, device=device).requires_grad_()
    keywords = {"core_attention_bias_type": "post_scale_bias"}
    expected, _ = expect(options, tensors | keywords, module.softmax_offset)
    tensors = {key: tensor.requires_grad_(key == name) for key, tensor in tensors.items()}
    actual = differentiate(module(**tensors | keywords), {name: tensors.get(name, module.softmax_offset)})
    assert_within(actual, {key: expected[key] for key in actual}, 1e-5)


@pytest.mark.parametrize("padded", [0, 1], ids=["queries", "keys"])
def test_cross_attention_may_pad_one_side(padded, device):
    options, sides = {"attention_type": "cross", "attn_mask_type": "padding"}, (LENGTH, OTHER_LENGTH)
    masks = tuple(padding_mask([3, 9, 16], sides[side], device) if side == padded else None for side in (0, 1))
    module = make(device, **options)
    check(module, options, heads_for(module, "sbhd", sides, device) | {"attention_mask": masks})


@pytest.mark.parametrize("mask_type", ["padding", "padding_causal_bottom_right"])
def test_padding_may_lie_between_tokens(mask_type, device):
    options = {"attn_mask_type": mask_type, "window_size": (4, 2)}
    module, mask = make(device, **options), noise((BATCH, 1, 1, LENGTH), 4, device=device) > 0.3
    check(module, options, heads_for(module, "sbhd", [LENGTH], device) | {"attention_mask": mask})


@pytest.mark.parametrize("fast_zero_fill", [True, False])
def test_nan_in_padding_reaches_nothing(fast_zero_fill, device):
    options = {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
    module = make(device, **options)
    keywords = {"cu_seqlens_q": offsets([5, 16, 9], device), "cu_seqlens_q_padded": offsets([8, 16, 12], device)}
    tensors = heads_for(module, "thd", [LENGTH], device)
    expected, _ = expect(options, tensors | keywords)
    for tensor in tensors.values():
        tensor.data[5:8] = tensor.data[33:] = torch.nan
    actual = differentiate(module(**tensors, **keywords, fast_zero_fill=fast_zero_fill), tensors)
    assert_within(actual, expected, 1e-5)
    assert not any(result[5:8].any() or result[33:].any() for result in actual.values())


@pytest.mark.parametrize("spelling", ["padding_causal", "causal_padding", "padding,causal"])
def test_each_spelling_of_padding_causal_is_one_mask(spelling, device):
    module = make(device, attn_mask_type=spelling)
    keywords = heads_for(module, "sbhd", [LENGTH], device) | {"cu_seqlens_q": offsets([5, 16, 9], device)}
    check(module, {"attn_mask_type": "padding_causal"}, keywords)


def test_a_call_overrides_the_mask_and_the_window_only_for_itself(device):
    options = {"attn_mask_type": "causal", "window_size": (3, 5)}
    module = make(device, **options)
    tensors = heads_for(module, "sbhd", [LENGTH], device)
    for keywords in {}, {"window_size": (-1, -1)}, {"attn_mask_type": "no_mask", "window_size": (2, 1)}, {}:
        check(module, options, tensors | keywords)


def test_the_default_causal_window_leaves_another_mask_unbounded(device):
    module = make(device, window_size=(-1, 0))
    check(module, {}, heads_for(module, "sbhd", [LENGTH], device) | {"attn_mask_type": "no_mask"})


def test_new_lengths_need_no_new_plan(device):
    options = {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
    module, counts = make(device, **options), set()
    tensors = heads_for(module, "thd", [LENGTH], device)
    for lengths in [20, 8, 20], [17, 31, 0], [1, 22, 25]:
        check(module, options, tensors | {"cu_seqlens_q": offsets(lengths, device), "max_seqlen_q": max(lengths)})
        counts.add(len(narrowgauge._native.plans))
    assert len(counts) == 1


@pytest.mark.parametrize("splits", [None, 0, 1, 3])
def test_splits_change_no_result(splits, device):
    options = {"attn_mask_type": "causal_bottom_right", "attention_type": "cross"}
    module = make(device, **options)
    tensors = heads_for(module, "sbhd", [1, 700], device, torch.bfloat16)
    with torch.no_grad():
        out = module(**tensors, num_splits=splits)
    assert_within({"out": out}, {"out": expect(options, tensors)[0]["out"]}, BOUNDS[torch.bfloat16])


@pytest.mark.gpu
def test_one_split_makes_a_sequence_independent_of_its_batch():
    module = make("cuda", attn_mask_type="no_mask", attention_type="cross", qkv_format="bshd")
    heads = [noise((64, length, HEADS, HEAD_SIZE), seed, device="cuda") for seed, length in enumerate((1, 2000, 2000))]
    with torch.no_grad():
        alone = module(*[tensor[:1] for tensor in heads], num_splits=1)
        assert torch.equal(alone, module(*heads, num_splits=1)[:1])


def test_a_learnable_sink_is_a_parameter_that_starts_at_zero():
    assert not ng.DotProductAttention(HEADS, HEAD_SIZE, softmax_type="off-by-one").state_dict()
    state = ng.DotProductAttention(HEADS, HEAD_SIZE, softmax_type="learnable").state_dict()
    assert {name: tensor.tolist() for name, tensor in state.items()} == {"softmax_offset": [0] * HEADS}


def test_back_ends_are_recorded_for_each_attention(device):
    layer, x = build("TransformerLayer", device, layer_type="decoder"), noise((LENGTH, BATCH, 64), 1, device=device)
    with ng.record_attention_backends() as served:
        layer(x, encoder_output=x)
        with torch.no_grad():
            layer(x, encoder_output=x)
    layer(x, encoder_output=x)
    assert [backends.backward is None for backends in served] == [False, False, True, True]
    name = "tiled CPU kernel" if device == "cpu" else "tiled CUDA kernel (cuDNN has no float32"
    assert all(backends.forward.startswith(name) for backends in served)
    assert served[0].backward.startswith(name)


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "name"), [("cudnn", "cuDNN"), ("tiled", "tiled CUDA kernel")])
def test_a_forced_back_end_serves(backend, name):
    module = make("cuda")
    ng.set_attention_backend(module, backend)
    with ng.record_attention_backends() as served:
        check(module, {}, heads_for(module, "sbhd", [LENGTH], "cuda", torch.bfloat16))
    assert [(forward.startswith(name), backward.startswith(name)) for forward, backward in served] == [(True, True)]


@pytest.mark.gpu
def test_the_recorded_back_end_allows_for_a_gradient_of_the_bias():
    module = make("cuda", attn_mask_type="padding")
    keywords = heads_for(module, "sbhd", [LENGTH], "cuda", torch.bfloat16) | {
        "attention_mask": padding_mask([5, 16, 9], LENGTH, "cuda"),
        "core_attention_bias_type": "post_scale_bias",
        "core_attention_bias": noise((HEADS, LENGTH, LENGTH), 1, torch.bfloat16, "cuda").requires_grad_(),
    }
    with ng.record_attention_backends() as served:
        check(module, {"attn_mask_type": "padding"}, keywords)
    assert served[0].backward.startswith("tiled CUDA kernel (")


def test_a_forced_back_end_that_cannot_serve_says_why(device):
    layer, x = build("TransformerLayer", device), noise((LENGTH, BATCH, 64), 1, device=device)
    expected = layer(x)
    ng.set_attention_backend(layer, "cudnn")
    message = "^TransformerLayer: cuDNN was asked for, but cuDNN (needs a GPU|has no float32)"
    with pytest.raises(NotImplementedError, match=message):
        layer(x)
    ng.set_attention_backend(layer, "fastest")
    assert torch.equal(layer(x), expected)
    with pytest.raises(ValueError, match="backend is 'flash'"):
        ng.set_attention_backend(layer, "flash")
    with pytest.raises(ValueError, match="no DotProductAttention"):
        ng.set_attention_backend(layer.layernorm_mlp, "tiled")


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("layout", ["bshd", "thd"])
def test_masks_and_offsets_on_the_gpu_never_make_the_host_wait(layout):
    module = make("cuda", qkv_format=layout, attn_mask_type="padding_causal")
    tensors = heads_for(module, layout, [LENGTH], "cuda", torch.bfloat16)
    keywords = (
        {"cu_seqlens_q": offsets([5, 16, 9], "cuda"), "cu_seqlens_q_padded": offsets([8, 16, 12], "cuda")}
        if layout == "thd"
        else {"attention_mask": padding_mask([5, 16, 9], LENGTH, "cuda")}
    )
    expected = module(**tensors, **keywords).detach()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # A wait would end the capture with an error.
        out = module(**tensors, **keywords)
    graph.replay()
    assert torch.equal(out, expected)
