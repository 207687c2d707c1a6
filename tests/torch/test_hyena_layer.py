"""HyenaLayer's results and gradients, in one pass and in chunks, against float64."""

import pytest
import torch
from hyena_harness import BATCH, KINDS, LENGTH, SHAPE, Hyena, mix, streamed
from layer_harness import (
    CLIPPING,
    CURRENT,
    DELAYED,
    DTYPES,
    FFN,
    HIDDEN,
    assert_same_bits,
    assert_within,
    noise,
    quantizing,
    relative_error,
    step,
)
from torch.utils.checkpoint import checkpoint

import narrowgauge.torch as ng
from narrowgauge.recipe import CustomRecipe, Float8BlockScaling, MXFP8BlockScaling, NVFP4BlockScaling
from narrowgauge.torch.custom_recipes import current_scaling_ref_quantizer_factory

every_kind = pytest.mark.parametrize("kind", KINDS)
# One pass and several draw their rounding noise differently.
EVERY_RECIPE = [
    DELAYED,
    CURRENT,
    Float8BlockScaling(),
    MXFP8BlockScaling(),
    NVFP4BlockScaling(disable_stochastic_rounding=True),
]
CHILDREN = ["layernorm_qkv", "mixer", "proj", "layernorm_mlp"]


def hook(child):
    fired = []
    child.register_forward_hook(lambda *_: fired.append(child))
    return fired


@every_kind
@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_float64(kind, dtype, device):
    Hyena(kind, device, DTYPES[dtype]).check()


@every_kind
@pytest.mark.parametrize("recipe", [DELAYED, CURRENT, CLIPPING], ids=["delayed", "current", "clipping"])
def test_per_tensor_recipes_under_torch_autocast(kind, recipe, device):
    Hyena(kind, device).check_steps(recipe, autocast=torch.bfloat16)


@pytest.mark.parametrize("shape", [(2, 136, 160), (1, 37, 72)], ids=["tiles", "odd"])
@pytest.mark.parametrize("recipe", EVERY_RECIPE, ids=lambda recipe: type(recipe).__name__)
def test_every_recipe_quantizes_as_the_children_do(recipe, shape, device):
    """The children's products have tests of their own, and take matrices that are not transposed."""
    results = []
    for hooked in (False, True):
        subject = Hyena("short", device, hidden_size=shape[-1])
        if hooked:
            hook(subject.module.mixer)
        results.append(step(subject.module, subject.input(shape), recipe))
    assert_within(*results, 1e-2 if device == "cpu" else 0.2)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("short", {"filter_size": 1, "projection_filter_size": 1, "num_groups": 1, "bias": False}),
        ("short", {"filter_size": 12, "num_groups": HIDDEN, "activation": "swiglu", "input_format": "sbhd"}),
        ("medium", {"filter_size": 20, "projection_filter_size": 4, "num_groups": 2, "layernorm_epsilon": 0.5}),
        ("long", {"filter_size": 3, "num_groups": 8, "input_format": "sbhd", "activation": "relu"}),
    ],
)
def test_options(kind, options, device):
    Hyena(kind, device, **options).check()


@every_kind
@pytest.mark.parametrize("shape", [(1, 1, 64), (5, 1, 64), (2, 531, 16), (2, 9, 5)], ids=str)
def test_shapes(kind, shape, device):
    subject = Hyena(kind, device, hidden_size=shape[-1])
    subject.check(None, subject.input(shape))


@every_kind
@pytest.mark.parametrize("shape", [(0, 5, HIDDEN), (2, 0, HIDDEN)], ids=str)
@pytest.mark.parametrize("recipe", [None, CURRENT], ids=["plain", "current"])
def test_empty_input_gives_zero_gradients(kind, shape, recipe, device):
    subject = Hyena(kind, device)
    results = step(subject.module, subject.input(shape), recipe)
    assert results["output 0"].shape == shape
    assert not any(results[name].any() for name, _ in subject.module.named_parameters())


@pytest.mark.parametrize(
    ("kind", "trained"),
    [
        ("short", "mixer.weight"),
        ("medium", "mixer.skip"),
        ("long", "mixer.log_rates"),
        ("long", "layernorm_qkv.weight"),
        ("medium", "proj.weight"),
        ("short", "layernorm_mlp.fc2_weight"),
    ],
)
def test_one_parameter_trains_alone(kind, trained, device):
    subject = Hyena(kind, device)
    subject.module.requires_grad_(False).get_parameter(trained).requires_grad_()
    assert subject.check(train_input=False).keys() == {"output 0", trained}


@every_kind
@pytest.mark.parametrize("hooked", [False, True], ids=["fused", "hooked"])
def test_chunks_of_any_size_give_one_pass_and_its_gradients(kind, hooked, device):
    subject = Hyena(kind, device)
    if hooked:
        hook(subject.module.mixer)
    subject.check(None, subject.input((2, 200, HIDDEN)), through=streamed(subject.module, [1, 0, 2, 30, 131, 1, 35]))


@every_kind
def test_chunks_in_sequence_first_order(kind, device):
    subject = Hyena(kind, device, input_format="sbhd")
    subject.check(None, subject.input((LENGTH, BATCH, HIDDEN)), through=streamed(subject.module, 20, axis=0))


@every_kind
def test_chunks_under_frozen_scales_give_one_pass(kind, device):
    subject = Hyena(kind, device)
    x = subject.input()
    step(subject.module, x, DELAYED)
    expected, _ = subject.expect(x, DELAYED)
    with torch.no_grad(), quantizing(DELAYED):
        actual = streamed(subject.module, [7, 32, 1])(x)
    assert relative_error(actual, expected["output 0"]) <= subject.bound(DELAYED)


@pytest.mark.parametrize("recipe", [Float8BlockScaling(), MXFP8BlockScaling()], ids=["block", "mxfp8"])
def test_chunks_under_each_tokens_own_scales_give_one_pass(recipe, device):
    subject = Hyena("long", device)
    x = subject.input()
    with quantizing(recipe):
        whole, chunked = subject.module(x), streamed(subject.module, [7, 32, 1])(x)
    assert relative_error(chunked, whole) <= (1e-3 if device == "cpu" else 2e-2)


@pytest.mark.parametrize(
    ("kind", "parts"),
    [
        ("short", [(torch.bfloat16, (BATCH, 3 * HIDDEN, 8))]),
        ("medium", [(torch.bfloat16, (BATCH, 3 * HIDDEN, 129))]),
        ("long", [(torch.bfloat16, (BATCH, 3 * HIDDEN, 2)), (torch.float32, (BATCH, HIDDEN, 16))]),
    ],
)
def test_state_is_small_and_its_own(kind, parts, device):
    subject = Hyena(kind, device, torch.bfloat16)
    with torch.inference_mode():
        _, state = subject.module(subject.input(), return_state=True)
        before = [part.clone() for part in state]
        subject.module(subject.input(seed=2), initial_state=state, return_state=True)
    assert [(part.dtype, part.shape) for part in state] == parts
    assert all(part.untyped_storage().nbytes() == part.nbytes for part in state)
    assert all(map(torch.equal, state, before))


@every_kind
def test_nan_reaches_no_other_sequence(kind, device):
    subject = Hyena(kind, device)
    x = subject.input()
    clean = subject.module(x)
    x[1, -2] = torch.nan
    spoiled = subject.module(x)
    assert torch.equal(spoiled[::2], clean[::2])
    assert spoiled[1, -1].isnan().all()


@every_kind
def test_is_one_autograd_node_and_repeats(kind, device):
    subject = Hyena(kind, device)
    y = subject.module(subject.input().requires_grad_())
    assert {type(node).__name__ for node, _ in y.grad_fn.next_functions} == {"AccumulateGrad"}
    first = step(subject.module, subject.input(), CURRENT)
    for _ in range(6):  # A GPU comes to replay the passes as graphs.
        assert_same_bits(step(subject.module, subject.input(), CURRENT), first)


@pytest.mark.parametrize(("child", "kind"), list(zip(CHILDREN, [*KINDS, "long"], strict=True)))
def test_hooked_child_is_called(child, kind, device):
    subject = Hyena(kind, device)
    fired = hook(subject.module.get_submodule(child))
    subject.check_steps(DELAYED)
    assert len(fired) == 2


def test_children_can_be_plain_modules(device):
    subject = Hyena("medium", device, input_format="sbhd")
    layer, x = subject.module, subject.input()
    expected = layer(x)
    tensors = {name: tensor.cpu().double() for name, tensor in layer.mixer.state_dict().items()}

    class Mixer(torch.nn.Module):
        def forward(self, signal):
            return mix(signal.cpu().double(), tensors).to(signal)

    proj = torch.nn.Linear(HIDDEN, HIDDEN, device=device)
    proj.load_state_dict(layer.proj.state_dict())
    layer.mixer, layer.proj = Mixer(), proj
    assert relative_error(layer(x), expected) < 1e-5


@pytest.mark.parametrize("recipe", [None, CURRENT], ids=["plain", "current"])
def test_children_with_other_options_stay_in_the_pass(recipe, device):
    subject = Hyena("short", device)
    layer = subject.module
    layer.layernorm_qkv = ng.LayerNormLinear(HIDDEN, 3 * HIDDEN, normalization="RMSNorm", device=device)
    layer.layernorm_qkv.weight.data.copy_(noise((3 * HIDDEN, HIDDEN), 3) / 8)
    layer.layernorm_qkv.bias.data.copy_(noise(3 * HIDDEN, 4))
    layer.proj.save_original_input = True
    assert "layernorm_qkv.bias" in subject.check(recipe)


def test_custom_quantizers_see_the_matrices_as_any_layer_shows_them(device):
    subject = Hyena("medium", device)
    expected, _ = subject.expect(subject.input(), CURRENT)
    actual = step(subject.module, subject.input(), CustomRecipe(current_scaling_ref_quantizer_factory))
    assert_within(actual, expected, subject.bound(CURRENT))


def test_quantized_weights_leave_the_mixer_as_it_is(device):
    subject = Hyena("long", device)
    with ng.quantized_model_init(recipe=CURRENT):
        layer = ng.HyenaLayer(HIDDEN, FFN, "long", device=device)
    layer.load_state_dict(subject.module.state_dict())
    quantized = {name for name, weight in layer.named_parameters() if isinstance(weight, ng.QuantizedTensor)}
    assert quantized == {"layernorm_qkv.weight", "proj.weight", "layernorm_mlp.fc1_weight", "layernorm_mlp.fc2_weight"}
    expected, _ = subject.expect(subject.input(), CURRENT)
    assert_within(step(layer, subject.input(), CURRENT), expected, subject.bound(CURRENT))


def test_recomputation_changes_no_bit(device):
    subject = Hyena("long", device)
    run, x = streamed(subject.module, 24), subject.input()
    recomputed = step(subject.module, x, through=lambda x: checkpoint(run, x, use_reentrant=False))
    assert_same_bits(recomputed, step(subject.module, x, through=run))


def test_microbatches_accumulate_in_main_grad(device):
    subject = Hyena("long", device, fuse_wgrad_accumulation=True)
    layer, x = subject.module, subject.input()
    expected, _ = subject.expect(x, CURRENT)
    weights = {name: layer.get_parameter(name) for name in ("layernorm_qkv.weight", "proj.weight")}
    for parameter in layer.parameters():
        parameter.main_grad = torch.full_like(parameter, torch.nan)
    for first in (True, False):
        step(layer, x, CURRENT, is_first_microbatch=first)
    assert all(weight.grad is None for weight in weights.values())
    halves = {name: weight.main_grad / 2 for name, weight in weights.items()}
    assert_within(halves, {name: expected[name] for name in weights}, subject.bound(CURRENT))


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize("recipe", [None, DELAYED], ids=["plain", "delayed"])
@pytest.mark.unsanitized
def test_no_kernel_rearranges_the_activations(kind, recipe):
    subject = Hyena(kind, "cuda", torch.bfloat16)
    x = subject.input(SHAPE)
    step(subject.module, x, recipe)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(subject.module, x, recipe)
        torch.cuda.synchronize()
    kernels = [event.name for event in profile.events() if "ng::" in event.name]
    assert kernels
    # A GPU without FP8 tensor cores widens the codes of every product.
    widening = () if ng.is_fp8_available() else ("ng::copy<ng::e4m3, ng::bf16", "ng::copy<ng::e5m2, ng::bf16")
    kernels = [name for name in kernels if not any(copy in name for copy in widening)]
    assert not [name for name in kernels if "ng::copy" in name or "ng::transpose" in name]
