"""DotProductAttention under fp8_dpa: values, quantized tensors and delayed scaling's state."""

import io
import math

import pytest
import torch
from layer_harness import assert_same_bits, noise
from torch.utils.checkpoint import checkpoint

import narrowgauge.torch as ng
from narrowgauge import recipe as recipes
from narrowgauge.recipe import DelayedScaling, Float8CurrentScaling, Format
from support import attention
from support import fp8_attention as fp8
from support.attention import CAUSAL, Extents, Problem, Results, Shape
from support.bounds import assert_within
from support.fp8 import E4M3, E5M2

SHAPE = Shape(2, 70, 70, 4, 2, 128, 128)
BF16 = torch.bfloat16
CURRENT = Float8CurrentScaling(fp8_dpa=True)
DELAYED = DelayedScaling(fp8_dpa=True, amax_history_len=3)
HEADS = "query", "key", "value"


def make(**options):
    return ng.DotProductAttention(4, 128, 2, **{"qkv_format": "bshd"} | options)


def random(**options):
    return Problem.random(SHAPE, BF16, window=CAUSAL, **options)


def leaves(problem, device):
    return [getattr(problem, name).to(device, copy=True).requires_grad_() for name in HEADS]


def run(module, problem, device, recipe, to_layout=lambda tensor: tensor, **keywords):
    """One training step. `to_layout` takes a tensor from the problem's layout to the module's."""
    inputs = leaves(problem, device)
    with ng.autocast(recipe=recipe):
        out = module(*map(to_layout, inputs), **keywords)
    out.backward(to_layout(problem.grad_out.to(device)).flatten(-2))
    result = torch.empty_like(inputs[0])
    to_layout(result).copy_(out.detach().unflatten(-1, (4, 128)))
    return Results(result.cpu(), None, None, *(tensor.grad.cpu() for tensor in inputs))


@pytest.mark.parametrize(
    ("recipe", "grad_format"),
    [
        (CURRENT, E5M2),
        (Float8CurrentScaling(fp8_format=Format.E4M3, fp8_mha=True), E4M3),
        (recipes.Float8BlockScaling(fp8_dpa=True), E4M3),
        (recipes.MXFP8BlockScaling(fp8_format=Format.HYBRID, fp8_dpa=True), E5M2),
        (recipes.NVFP4BlockScaling(fp8_dpa=True), E4M3),
        (recipes.CustomRecipe(lambda role: None, fp8_dpa=True), E5M2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_recipes_without_state_give_attention_current_scaling(recipe, grad_format, device):
    problem, module = random(), make()
    results = run(module, problem, device, recipe)
    fp8.assert_right(fp8.with_rounded_inputs(problem, grad_format), results, fp8.has_fp8_kernels(device))
    assert module.fp8
    assert not module.state_dict()


@pytest.mark.parametrize("layout", ["sbhd", "thd"])
def test_layouts(layout, device):
    if layout == "sbhd":
        problem, to_layout, keywords = random(), lambda tensor: tensor.transpose(0, 1), {}
    else:
        extents = Extents.packed([40, 26], gap=2)
        problem = Problem.random(
            SHAPE._replace(batch=1), BF16, window=CAUSAL, query_extents=extents, key_extents=extents
        )
        to_layout = lambda tensor: tensor[0]  # noqa: E731
        keywords = {"cu_seqlens_q": extents.cumulative.to(device), "cu_seqlens_q_padded": extents.starts.to(device)}
    module = make(qkv_format=layout, attn_mask_type="padding_causal" if keywords else "causal")
    results = run(module, problem.with_nan_in_padding(), device, CURRENT, to_layout, **keywords)
    fp8.assert_right(fp8.with_rounded_inputs(problem), results, fp8.has_fp8_kernels(device))


def test_without_fp8_backward_the_gradient_is_not_quantized(device):
    """In FP32, where rounding the gradient to FP8 would be far outside the bounds."""
    problem, module = Problem.random(SHAPE, torch.float32, window=CAUSAL), make()
    module.fp8_backward = False
    with ng.record_attention_backends() as served:
        results = run(module, problem, device, CURRENT)
    rounded = fp8.with_rounded_inputs(problem).but(grad_out=problem.grad_out)
    is_native = served[0][0] == fp8.NATIVE
    exact = fp8.assert_right(rounded, results, is_native)
    assert fp8.relative_errors(results, exact)["value"] < (0.02 if is_native else 1e-3)
    assert served[0][1].endswith("on widened codes: fp8_backward is False")


def test_a_recipe_without_the_flags_leaves_attention_alone(device):
    problem, module = random(), make()
    attention.assert_right(problem, run(module, problem, device, DelayedScaling()))
    assert not module.fp8
    assert not module.state_dict()


def test_bias_and_sinks_have_gradients_and_the_back_ends_are_named(device):
    problem = random(bias=noise((1, 4, 70, 70), 1, BF16), has_sink=True, sink_logits=noise([4], 2))
    module, bias = make(softmax_type="learnable").to(device), problem.bias.to(device, copy=True).requires_grad_()
    module.softmax_offset.data.copy_(problem.sink_logits)
    with ng.record_attention_backends() as served:
        results = run(
            module, problem, device, CURRENT, core_attention_bias_type="post_scale_bias", core_attention_bias=bias
        )
        run(make(), problem, device, CURRENT)
    results.bias, results.sink_logits = bias.grad, module.softmax_offset.grad
    fp8.assert_right(fp8.with_rounded_inputs(problem), results, native=False)
    assert all("on widened codes" in name for name in served[0])
    assert (served[1] == (fp8.NATIVE, fp8.NATIVE)) == fp8.has_fp8_kernels(device)


@pytest.mark.parametrize("fp8_output", [False, True])
def test_backward_keeps_codes(fp8_output, device):
    problem, sizes = random(), []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes) or tensor, lambda x: x),
        ng.autocast(recipe=CURRENT),
    ):
        make()(*leaves(problem, device), fp8_output=fp8_output)
    codes = sum(getattr(problem, name).numel() for name in HEADS)
    log_sum_exp, out = 4 * 2 * 4 * 70, problem.query.numel() * (1 if fp8_output else 2)
    assert 0 <= sum(sizes) - (codes + out + log_sum_exp) < 2048


def test_delayed_scaling_follows_its_history(device):
    """Slots 0 to 2 are those of query, key and value, and backward's slot 3 is that of grad_out."""
    module, amaxes = make(), []
    formats = E4M3, E4M3, E4M3, E5M2
    for size in (1.0, 0.25, 4.0, 0.125, 0.125, 0.125):
        problem = random()
        problem = problem.but(value=problem.value * size, grad_out=problem.grad_out * size * 2**-10)
        largest = torch.stack(amaxes[-3:]).amax(0) if amaxes else None
        scales = torch.ones(4) if largest is None else torch.tensor([448, 448, 448, 57344]) / largest
        stood_for = {
            name: fp8.rounded(getattr(problem, name), format, 2.0 ** math.floor(math.log2(scale)))
            for name, format, scale in zip(fp8.INPUTS, formats, scales, strict=True)
        }
        fp8.assert_right(problem.but(**stood_for), run(module, problem, device, DELAYED), fp8.has_fp8_kernels(device))
        amaxes.append(torch.tensor([getattr(problem, name).abs().max().item() for name in fp8.INPUTS]))

    forward, backward = module.fp8_meta["scaling_fwd"], module.fp8_meta["scaling_bwd"]
    history = torch.cat([forward.amax_history[:, :3], backward.amax_history[:, 3:4]], 1).cpu()
    assert torch.equal(history, torch.stack([torch.zeros(4), *amaxes[-2:]]))
    scales = torch.cat([forward.scale[:3], backward.scale[3:4]]).cpu()
    assert torch.equal(scales, torch.tensor([448, 448, 448, 57344]) / torch.stack(amaxes[-3:]).amax(0))
    assert (forward.scale[3:] == 1).all()


@pytest.mark.parametrize("fp8_mha", [False, True])
def test_calibration_records_amax_and_quantizes_nothing(fp8_mha, device):
    problem, module = random(grad_out=None), make()
    with torch.no_grad(), ng.autocast(False, calibrating=True, recipe=DelayedScaling(fp8_dpa=True, fp8_mha=fp8_mha)):
        module(*(8 * tensor for tensor in leaves(problem, device)))
        out = module(*leaves(problem, device)).unflatten(-1, (4, 128))
    attention.assert_right(problem, Results(out.cpu()))
    amaxes = [getattr(problem, name).abs().max().item() for name in HEADS]
    expected = [*([0, 0, max(amaxes)] if fp8_mha else amaxes), out.abs().max().item()]
    assert module.fp8_meta["scaling_fwd"].amax_history[0, :4].tolist() == expected


def test_a_state_dict_resumes_a_run(device):
    problems, first, second = [random(), random(), random()], make(), make()
    run(first, problems[0], device, DELAYED)
    torch.save(first.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    shapes = {
        "version": (),
        "scale_fwd": (9,),
        "amax_history_fwd": (3, 9),
        "scale_bwd": (6,),
        "amax_history_bwd": (3, 6),
    }
    assert {key: value.shape for key, value in state.items()} == {f"fp8_meta_{k}": v for k, v in shapes.items()}
    second.load_state_dict(state)
    for problem in problems[1:]:
        assert torch.equal(*(run(module, problem, device, DELAYED).out for module in (first, second)))
    assert_same_bits(second.state_dict(), first.state_dict())
    assert not ng.plain_state_dict(state)


def test_a_state_dict_without_scales_or_with_damaged_ones_changes_nothing(device):
    module = make()
    run(module, random(), device, DELAYED)
    before = {key: value.clone() for key, value in module.state_dict().items()}
    module.load_state_dict({})
    for change, message in (
        ({"fp8_meta_scale_fwd": torch.ones(3)}, r"DotProductAttention .* needs \[9\]"),
        ({"fp8_meta_scale_bwd": torch.zeros(6)}, "scale_bwd is .* Load scales that are positive"),
        ({"fp8_meta_version": torch.tensor(2)}, "fp8_meta_version is 2, and this release reads version 1"),
    ):
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(before | change)
    assert_same_bits(module.state_dict(), before)


@pytest.mark.parametrize(("recipe", "entries"), [(DELAYED, 5), (DelayedScaling(), 0), (CURRENT, 0)])
def test_the_state_can_be_made_in_advance(recipe, entries):
    module = make()
    with ng.autocast(recipe=recipe):
        module.init_fp8_metadata()
    assert len(module.state_dict()) == entries


@pytest.mark.parametrize("recipe", [CURRENT, DELAYED], ids=["current", "delayed"])
def test_fp8_output(recipe, device):
    problem, module = random(wants_max_logit=True), make(return_max_logit=True)
    inputs = leaves(problem, device)
    with ng.autocast(recipe=recipe):
        module(*inputs, fp8_output=True)[0].backward(problem.grad_out.to(device).flatten(2))
    inputs = leaves(problem, device)
    with ng.autocast(recipe=recipe):
        out, max_logit = module(*inputs, fp8_output=True)
    out.backward(problem.grad_out.to(device).flatten(2))

    assert (type(out), out.dtype, out.shape, out._fp8_dtype) == (ng.Float8Tensor, BF16, (2, 70, 512), E4M3)
    values = (out._data.view(E4M3).double() * out._scale_inv).cpu().unflatten(-1, (4, 128))
    assert_within(out.dequantize().unflatten(-1, (4, 128)), values, 2**-8 * values.abs())
    assert out._data.view(E4M3).float().abs().max() > 400
    results = Results(values, None, max_logit, *(tensor.grad for tensor in inputs))
    exact, bounds = fp8.exact_and_bounds(fp8.with_rounded_inputs(problem), results, fp8.has_fp8_kernels(device))
    bounds.out += (2**-4 + 2**-7) * (exact.out.abs() + bounds.out) + 2**-10 * out._scale_inv.item()
    for name, actual in results.items():
        assert_within(actual, getattr(exact, name), 1.25 * getattr(bounds, name), name)


@pytest.mark.parametrize("packed", [False, True], ids=["separate", "views of one"])
def test_quantized_inputs_are_read_as_they_are(packed, device):
    """Their scale is not the one that attention would choose, and most would change if they were rounded again."""
    problem = Problem.random(SHAPE, torch.float32, window=CAUSAL)
    quantizer = ng.Float8Quantizer(torch.tensor([45.0], device=device), torch.zeros(1, device=device), E4M3)
    inputs = leaves(problem, device)
    if packed:
        quantized = quantizer(torch.cat(inputs, 2)).split([4, 2, 2], 2)
    else:
        quantized = quantizer(inputs[0]), inputs[1], quantizer(inputs[2])
    with ng.autocast(recipe=CURRENT):
        out = make()(*quantized)
    out.backward(problem.grad_out.to(device).flatten(2))
    scales = {"query": 45.0, "key": 45.0 if packed else None, "value": 45.0}
    stood_for = {name: fp8.rounded(getattr(problem, name), scale=scale) for name, scale in scales.items()}
    results = Results(out.detach().unflatten(-1, (4, 128)), None, None, *(tensor.grad for tensor in inputs))
    fp8.assert_right(fp8.with_rounded_inputs(problem).but(**stood_for), results, fp8.has_fp8_kernels(device))


def test_other_quantized_inputs_are_read_as_values(device):
    problem, module = random(grad_out=None), make()
    quantized = [ng.MXFP8Quantizer(E4M3)(tensor) for tensor in leaves(problem, device)]
    with ng.autocast(recipe=CURRENT):
        assert torch.equal(module(*quantized), module(*(tensor.dequantize() for tensor in quantized)))


def test_recomputation(device):
    def attend(recipe, *inputs):
        with ng.autocast(recipe=recipe):
            return module(*inputs)

    problem, module = random(), make()
    inputs = leaves(problem, device)
    out = checkpoint(attend, CURRENT, *inputs, use_reentrant=False)
    out.backward(problem.grad_out.to(device).flatten(2))
    results = Results(out.detach().unflatten(-1, (4, 128)), None, None, *(tensor.grad for tensor in inputs))
    fp8.assert_right(fp8.with_rounded_inputs(problem), results, fp8.has_fp8_kernels(device))


def test_bad_input_is_named(device):
    module, (query, key, value) = make(), leaves(random(), device)
    for context in (ng.autocast(False, recipe=CURRENT), ng.autocast(recipe=DelayedScaling())):
        with context, pytest.raises(ValueError, match=r"^DotProductAttention: fp8_output is True, but .* fp8_dpa=True"):
            module(query, key, value, fp8_output=True)
    quantize = ng.Float8CurrentScalingQuantizer(E4M3)
    with ng.autocast(recipe=DELAYED):
        for inputs, keywords, message in (
            ((query, key, value), {"fp8_output": "yes"}, "fp8_output is 'yes'"),
            ((query, quantize(query), value), {}, r"key_layer has shape \[2, 70, 4, 128\]"),
            ((query, key, quantize(value.float())), {}, "value_layer has dtype float32. Convert it to bfloat16"),
            ((query, key, value[:, :9]), {}, "the length of value is 9, but that of key is 70"),
        ):
            with pytest.raises(ValueError, match=f"^DotProductAttention: {message}"):
                module(*inputs, **keywords)
    assert not module.fp8_meta["scaling_fwd"].amax_history.any()
    with pytest.raises(ValueError, match="DelayedScaling: fp8_dpa is 'on'"):
        DelayedScaling(fp8_dpa="on")
