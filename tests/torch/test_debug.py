"""narrowgauge.torch.debug: statistics against float64, and changed products against ml_dtypes' formats."""

import contextlib
import copy
import math

import experts_harness as experts
import pytest
import torch
from compile_harness import Twins
from debug_reference import FP8, WIDE, assert_products, coded, linear_case
from layer_harness import (
    CURRENT,
    DELAYED,
    HIDDEN,
    SHAPE,
    assert_same_bits,
    build,
    deterministic,
    noise,
    relative_error,
    scaling_states,
    step,
)
from torch.utils.checkpoint import checkpoint

import narrowgauge.torch as ng
from narrowgauge.recipe import CustomRecipe, DelayedScaling, Float8BlockScaling, MXFP8BlockScaling, NVFP4BlockScaling
from narrowgauge.torch import _call, debug
from support import blocks, fp8
from support.statistics import assert_fields, of_codes, of_values

ALL = "activation", "weight", "gradient", "output", "dgrad", "wgrad"
FORMATS = {"mx": MXFP8BlockScaling(), "fp4": NVFP4BlockScaling()}


def test_known_shares_underflow_and_saturate(device):
    """Delayed scaling's first scales are 1, so the limits are the formats' own."""

    def built(rows, cols, small, large):
        pattern = [1e-7] * small + [-1e5] * large + [0.0] + [1.0] * (19 - small - large)
        return torch.tensor(pattern).repeat(rows * cols // 20)[torch.randperm(rows * cols)].view(rows, cols).to(device)

    layer = ng.Linear(HIDDEN, 80, name="fc", device=device)
    layer.weight.data = built(80, HIDDEN, 1, 4)
    with debug.inspect() as inspector:
        step(layer, built(40, HIDDEN, 5, 2), DELAYED, gradient=built(40, 80, 3, 1))
    report = inspector.report()
    for tensor, shares in {"activation": (0.25, 0.1), "weight": (0.05, 0.2), "gradient": (0.15, 0.05)}.items():
        found = [row.statistics for row in report.rows if row.tensor == tensor and row.gemm]
        assert [(each.underflow, each.saturation) for each in found] == [shares] * 2


@pytest.mark.parametrize("options", [{}, {"fuse_wgrad_accumulation": True, "delay_wgrad_compute": True}])
def test_every_tensor_against_float64(device, options):
    layer, x, grad = linear_case(device, **options)
    layer.weight.main_grad = torch.ones_like(layer.weight)
    with debug.inspect(tensors=ALL, formats=FORMATS) as inspector:
        results = step(layer, x, CURRENT, gradient=grad)
    layer.backward_dw()
    report = inspector.report()

    wgrad = layer.weight.main_grad - 1 if options else results["weight"]
    tensors = dict(
        zip(ALL, (x, layer.weight.detach(), grad, results["output 0"], results["input"], wgrad), strict=True)
    )
    for name, tensor in tensors.items():
        found, wide = report.values("fc", name), tensor.double()
        if name != "wgrad" or not options:  # main_grad has rounded it.
            assert_fields(found, of_values(wide))
        figures = found.mean, found.std, found.l1_norm, found.l2_norm, found.amax
        exact = wide.mean(), wide.std(), wide.abs().sum(), wide.norm(), wide.abs().max()
        assert figures == pytest.approx([value.item() for value in exact], rel=1e-5, abs=1e-6)
    magnitudes = x.abs().double()
    assert report.values("fc", "activation").dynamic_range == pytest.approx(
        (magnitudes.max() / magnitudes.min()).log2().item()
    )
    for name, gemm, format, kind, columnwise in [
        ("activation", "fprop", "recipe", fp8.E4M3, False),
        ("gradient", "wgrad", "recipe", fp8.E5M2, True),
        ("weight", "dgrad", "recipe", fp8.E4M3, True),
        ("activation", "wgrad", "mx", blocks.MX, True),
        ("activation", "fprop", "fp4", blocks.FP4, False),
        ("weight", "dgrad", "fp4", blocks.KINDS["fp4-squares"], True),
    ]:
        found, values = report.quantization("fc", name, gemm, format), coded(tensors[name], kind, columnwise)
        assert_fields(found, of_codes(tensors[name].cpu(), values))
        assert found.error == pytest.approx(relative_error(values, tensors[name]), rel=1e-5)
        assert found.mse == pytest.approx((values - tensors[name].cpu()).square().mean().item(), rel=1e-5)


def _transformer(device):
    options = {"activation": "swiglu", "hidden_dropout": 0.1}
    return build("TransformerLayer", device, torch.bfloat16, **options), noise(SHAPE, 1, torch.bfloat16, device), {}


def _hyena(device):
    layer = ng.HyenaLayer(HIDDEN, 96, "short", params_dtype=torch.bfloat16, device=device)
    return layer, noise((2, 24, HIDDEN), 1, torch.bfloat16, device), {}


def _experts(device):
    layer = build("GroupedMLP", device, torch.bfloat16, num_gemms=3, hidden_size=HIDDEN, ffn_hidden_size=96)
    return layer, noise((140, HIDDEN), 1, torch.bfloat16, device), {"m_splits": [5, 0, 135]}


@pytest.mark.parametrize(
    ("make", "recipe"),
    [
        (_transformer, DELAYED),
        (_transformer, DelayedScaling(amax_history_len=4, fp8_mha=True)),
        (_transformer, NVFP4BlockScaling()),
        (_hyena, Float8BlockScaling()),
        (_experts, DELAYED),
        (_experts, None),
    ],
    ids=["delayed", "fp8_mha", "nvfp4", "hyena", "experts", "experts-plain"],
)
def test_logging_changes_no_bit(device, make, recipe):
    layer, x, keywords = make(device)

    def train(layer, context):
        torch.manual_seed(1)
        with deterministic(), context:
            steps = [step(layer, x, recipe, is_first_microbatch=first, **keywords) for first in (True, False)]
        states = {(key, i): t for key, pair in scaling_states(layer).items() for i, t in enumerate(pair)}
        return {(i, name): t for i, results in enumerate(steps) for name, t in results.items()} | states

    watched = copy.deepcopy(layer)
    inspector = debug.inspect(watched, tensors=ALL, formats={"fp4": FORMATS["fp4"]})
    assert_same_bits(train(watched, inspector), train(layer, contextlib.nullcontext()))
    report = inspector.report()
    layers = 6 if make is _experts else 4
    assert len(report.ranking("fp4")) == layers
    assert all(0.05 < row.statistics.error < 0.3 for row in report.ranking("fp4"))
    assert all(0.005 < row.statistics.error < 0.3 for row in report.ranking())
    assert len(report.ranking()) == (layers if recipe else 0)


def test_a_fused_operand_is_measured_without_the_residual(device):
    layer = build("TransformerLayer", device, name="block")
    x = noise(SHAPE, 1, device=device)
    with debug.inspect(layers="*.self_attention", tensors=("activation", "output")) as inspector, torch.no_grad():
        layer(x)
    qkv = layer.self_attention.layernorm_qkv
    normalized = torch.nn.functional.layer_norm(x, [HIDDEN], qkv.layer_norm_weight, qkv.layer_norm_bias)
    report = inspector.report()
    found = report.values("block.self_attention.layernorm_linear_qkv", "activation")
    assert found.l1_norm == pytest.approx(normalized.abs().sum().item(), rel=1e-5)
    branch, bias = layer.self_attention(x)
    found = report.values("block.self_attention.proj", "output")
    assert found.l2_norm == pytest.approx((branch + bias).norm().item(), rel=1e-5)
    assert {row.layer for row in report.rows} == {qkv.name, "block.self_attention.proj"}
    assert str(report).splitlines()[0].split() == ["layer", "tensor", "min", "max", "mean", "std"]


def test_the_report_ranks_layers_by_error(device):
    model = torch.nn.Sequential(*(ng.Linear(HIDDEN, HIDDEN, device=device) for _ in range(4)))
    with torch.no_grad():
        model[0].weight.fill_(0.25)  # This is exact.
        model[1].weight[0, 0] = 600  # Under a scale of 1, these lose a quarter and a half.
        model[2].weight[0, 0] = 900
        model[3].weight[0, 0] = math.nan
        with debug.inspect(model, tensors="weight") as inspector, ng.autocast(recipe=DELAYED):
            model(torch.ones(8, HIDDEN, device=device))
    report = inspector.report()
    assert [row.layer for row in report.ranking()] == ["3", "2", "1", "0"]
    errors = [row.statistics.error for row in report.ranking()]
    assert errors == pytest.approx([math.nan, 1 - 448 / 900, 1 - 448 / 600, 0], abs=1e-4, nan_ok=True)
    assert str(report).splitlines()[2].split()[:5] == ["2", "weight", "in", "fprop", "50.22%"]


def test_passes_add_up_until_a_reset_and_a_weight_counts_once(device):
    layer, x, grad = linear_case(device)
    inspector = debug.inspect(layer)
    for scale in (1, 2):
        with inspector, ng.autocast(recipe=CURRENT):
            y = layer(x * scale)
        y.backward(grad)  # It follows its forward pass. The input wants no gradient, so there is no dgrad.
        step(layer, x * 100, CURRENT)
    report = inspector.report()
    assert_fields(report.values("fc", "activation"), of_values(torch.cat([x, 2 * x])))
    assert_fields(report.values("fc", "weight"), of_values(layer.weight.detach()))
    both = torch.cat([grad, grad]).cpu()
    assert_fields(report.quantization("fc", "gradient"), of_codes(both, coded(both, fp8.E5M2)))
    inspector.reset()
    assert inspector.report().rows == []


@pytest.mark.parametrize("gemm", range(3))
@pytest.mark.parametrize("save_original_input", [False, True])
def test_disabling_one_product_leaves_the_others(device, gemm, save_original_input):
    layer, x, grad = linear_case(device, save_original_input=save_original_input)
    with debug.disable_quantization(gemms=("fprop", "dgrad", "wgrad")[gemm]):
        results = step(layer, x, CURRENT, gradient=grad, is_first_microbatch=True)
    assert_products(results, x, layer.weight, grad, [WIDE if i == gemm else FP8[i] for i in range(3)])
    assert_products(step(layer, x, CURRENT, gradient=grad, is_first_microbatch=False), x, layer.weight, grad, FP8)


@pytest.mark.parametrize("recipe", [DELAYED, NVFP4BlockScaling()], ids=["delayed", "nvfp4"])
def test_a_disabled_layer_is_the_unquantized_one(device, recipe):
    layer = build("LayerNormMLP", device, torch.bfloat16, activation="swiglu")
    x = noise(SHAPE, 1, torch.bfloat16, device)
    with debug.disable_quantization(layer), debug.inspect(layer) as inspector:
        results = step(layer, x, recipe)
    assert_same_bits(results, step(layer, x))
    assert inspector.report().ranking() == []
    if recipe is DELAYED:  # Its scales are ready for when it is quantized again.
        amax = inspector.report().values("LayerNormMLP.fc2", "activation").amax
        assert layer.fp8_meta["scaling_fwd"].scale[3].item() == pytest.approx(448 / amax)


@pytest.mark.parametrize("recipe", [None, DELAYED], ids=["plain", "delayed"])
def test_faking_a_format_and_nesting(device, recipe):
    layer, x, grad = linear_case(device)
    fake = debug.fake_quantization(recipe=FORMATS["mx"], tensors=["activation", "gradient"])
    with fake, debug.disable_quantization(gemms="dgrad"), debug.inspect() as inspector:
        results = step(layer, x, recipe, gradient=grad)
    assert_products(results, x, layer.weight, grad, [(blocks.MX, None), WIDE, (blocks.MX, blocks.MX)])
    found = inspector.report().quantization("fc", "gradient", "wgrad")
    assert_fields(found, of_codes(grad.cpu(), coded(grad, blocks.MX, True)))


def test_faking_nvfp4_gives_what_the_recipe_does(device):
    """The Hadamard transform is undone, and the noise is drawn as the recipe draws it."""
    layer = build("Linear", device, bias=False)
    x = noise((48, HIDDEN), 1, device=device)
    torch.manual_seed(1)
    real = step(layer, x, FORMATS["fp4"])
    torch.manual_seed(1)
    with debug.fake_quantization(recipe=FORMATS["fp4"]):
        faked = step(layer, x)
    assert max(relative_error(faked[name], real[name]) for name in real) < 1e-5


@pytest.mark.parametrize("stored", [False, True])
def test_each_expert_is_a_layer(device, stored):
    with ng.quantized_model_init(enabled=stored, recipe=CURRENT):
        layer = ng.GroupedLinear(5, 48, 32, name="moe", device=device)
    x, counts = experts.tokens(layer), torch.tensor(experts.COUNTS, device=device)
    with debug.inspect(layers=["moe.gemm_[012]"], tensors=ALL) as inspector:
        results = step(layer, x, CURRENT, m_splits=counts)
    report = inspector.report()
    assert sorted(row.layer for row in report.ranking()) == ["moe.gemm_0", "moe.gemm_1", "moe.gemm_2"]
    assert {row.tensor for row in report.rows if row.layer == "moe.gemm_1"} == {"weight", "wgrad"}  # It has no rows.
    for index in (0, 2):
        name, rows = f"moe.gemm_{index}", x.split(experts.COUNTS)[index].cpu()
        weight = getattr(layer, f"weight{index}").detach()
        weight = (weight.dequantize() if stored else weight).cpu()
        assert_fields(report.quantization(name, "activation", "wgrad"), of_codes(rows, coded(rows, fp8.E4M3)))
        assert_fields(report.values(name, "wgrad"), of_values(results[f"weight{index}"]))
        assert_fields(report.values(name, "weight"), of_values(weight))
        for gemm in ("fprop", "dgrad"):
            error = 0 if stored else relative_error(coded(weight, fp8.E4M3), weight)
            assert report.quantization(name, "weight", gemm).error == pytest.approx(error, abs=1e-6)


@pytest.mark.parametrize("chosen", ["*", "*.gemm_2"])
def test_experts_are_changed_together_or_alone(device, chosen):
    layer = experts.experts(device, torch.float32, sizes=(48, 32), bias=False)
    x, grad = experts.tokens(layer), noise((sum(experts.COUNTS), 32), 2, device=device)
    with debug.fake_quantization(layer, chosen, recipe=FORMATS["mx"], gemms=["dgrad", "wgrad"]):
        results = step(layer, x, CURRENT, gradient=grad, m_splits=experts.COUNTS)
    for index in (0, 2):
        own = {name: results[name].split(experts.COUNTS)[index] for name in ("output 0", "input")}
        rows, grad_rows = (t.split(experts.COUNTS)[index] for t in (x, grad))
        kinds = [FP8[0], *[(blocks.MX, blocks.MX)] * 2] if chosen == "*" or index == 2 else FP8
        own["weight"] = results[f"weight{index}"]
        assert_products(own, rows, getattr(layer, f"weight{index}"), grad_rows, kinds)


def test_a_quantizer_in_python_is_measured_and_not_called_again():
    calls = []

    class Counted(ng.Float8CurrentScalingQuantizer):
        def quantize(self, tensor, **options):
            calls.append(tensor.shape)
            return super().quantize(tensor, **options)

    layer, x, grad = linear_case("cpu")
    recipe = CustomRecipe(lambda role: Counted(fp8.E4M3, device="cpu"))
    step(layer, x, recipe, gradient=grad)
    unwatched = len(calls)
    with debug.inspect() as inspector:
        step(layer, x, recipe, gradient=grad)
    assert len(calls) == 2 * unwatched
    assert_fields(inspector.report().quantization("fc", "activation"), of_codes(x, coded(x, fp8.E4M3)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_repeats_the_changes_and_counts_nothing_twice(device, reentrant):
    layer = experts.experts(device, torch.float32, sizes=(48, 32), name="moe")
    x = experts.tokens(layer).requires_grad_()

    def run(call):
        layer.zero_grad()
        with debug.disable_quantization(layers="moe.gemm_2"), debug.inspect() as inspector, ng.autocast(recipe=CURRENT):
            y = call(x, experts.COUNTS)
        y.square().sum().backward()
        return {name: parameter.grad for name, parameter in layer.named_parameters()}, inspector.report().rows

    gradients, rows = run(lambda *arguments: checkpoint(layer, *arguments, use_reentrant=reentrant))
    expected_gradients, expected_rows = run(layer)
    assert_same_bits(gradients, expected_gradients)
    assert rows == expected_rows


@pytest.mark.parametrize("gemms", [["fprop"], ["dgrad"], ["fprop", "wgrad"]], ids="+".join)
@pytest.mark.parametrize("recipe", [DELAYED, FORMATS["fp4"]], ids=["delayed", "nvfp4"])
def test_so_does_an_mlp_that_recomputes_itself(device, recipe, gemms):
    def run(**options):
        layer = build("LayerNormMLP", device, torch.bfloat16, **options)
        torch.manual_seed(1)
        with debug.fake_quantization(recipe=FORMATS["mx"], gemms=gemms), debug.inspect(tensors=ALL) as inspector:
            return step(layer, noise(SHAPE, 1, torch.bfloat16, device), recipe), inspector.report().rows

    (results, rows), (expected_results, expected_rows) = run(checkpoint=True), run()
    assert_same_bits(results, expected_results)
    assert rows == expected_rows


def test_a_compiled_layer_follows_the_contexts(device):
    """A change needs a new graph, even where a debugger was on before."""
    layer = experts.experts(device, torch.float32, count=2, sizes=(48, 32), name="moe")
    x = experts.tokens(layer, [3, 5])
    twins = Twins(model=layer)
    with debug.inspect(layer) as compiled, debug.inspect(twins.twin) as eager:
        twins.step(x.requires_grad_(), [3, 5], recipe=CURRENT)
    assert compiled.report().rows == eager.report().rows != []
    with debug.disable_quantization(layers="moe.gemm_1"):
        y = twins.step(x, [3, 5], recipe=CURRENT)["output 0"]
    assert relative_error(y[3:], x[3:].double() @ layer.weight1.double().T + layer.bias1) < 1e-5


def test_it_costs_nothing_when_off(device):
    """A layer that is not chosen, and a chosen one afterwards, run the very plans that they ran before."""
    model = torch.nn.Sequential(build("LayerNormMLP", device), build("Linear", device))
    x, plans = noise(SHAPE, 1, device=device), []
    _call.observers.append(plans.append)
    try:
        step(model, x, CURRENT)
        with contextlib.suppress(ZeroDivisionError), debug.inspect(model, "1"), debug.disable_quantization(model, "1"):
            step(model, x, CURRENT)
            _ = 1 / 0
        step(model, x, CURRENT)
    finally:
        _call.observers.remove(plans.append)
    assert [plan is before for plan, before in zip(plans[2:], plans[:2] * 2, strict=True)] == [True, False, True, True]


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_nothing_waits_for_the_gpu_and_a_graph_goes_on_measuring():
    layer, x, _ = linear_case("cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with debug.inspect(tensors=ALL) as inspector, torch.no_grad(), ng.autocast(recipe=CURRENT):
        with torch.cuda.stream(stream):
            for _ in range(10):  # The later ones are replayed, as any pass's are.
                layer(x)
        with torch.cuda.graph(graph, stream=stream):  # Any wait would fail this.
            layer(x)
    x *= 2
    for _ in range(3):
        graph.replay()
    assert_fields(inspector.report().values("fc", "activation"), of_values(torch.cat([x / 2] * 10 + [x] * 3)))


def _differing_experts():
    layer = ng.GroupedMLP(2, 16, 16, device="cpu")
    with debug.disable_quantization(layer, "*.gemm_1"):
        layer(torch.ones(2, 16), [1, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: debug.inspect(m, "*.fc3"), ValueError, r"inspect: layers has '\*.fc3'.* such as 'LayerNormMLP.fc1'"),
        (lambda m: debug.inspect("fc1"), TypeError, "inspect: model is 'fc1'.* patterns as layers="),
        (lambda m: debug.inspect(m, [m]), TypeError, "inspect: layers is .* Pass a pattern"),
        (lambda m: debug.inspect(torch.nn.Linear(2, 2)), ValueError, r"no narrowgauge layer.* Call convert\(\)"),
        (lambda m: debug.inspect(tensors=["input"]), ValueError, r"tensors is \['input'\].* 'activation'"),
        (lambda m: debug.inspect(formats=[CURRENT]), TypeError, "inspect: formats is .* Pass a mapping"),
        (lambda m: debug.inspect(formats={"d": DELAYED}), ValueError, r"formats\['d'\] is a DelayedScaling"),
        (lambda m: debug.disable_quantization(gemms=()), ValueError, r"disable_quantization: gemms is \(\)"),
        (lambda m: debug.fake_quantization(recipe="fp4"), TypeError, "fake_quantization: recipe is 'fp4'"),
        (
            lambda m: debug.fake_quantization(recipe=CURRENT, gemms="fprop", tensors="gradient"),
            ValueError,
            "tensors is 'gradient', which gemms 'fprop' do not read",
        ),
        (lambda m: debug.inspect().report().values("fc", "weight"), KeyError, "nothing was measured for fc weight"),
        (lambda m: debug.inspect().report().ranking("fp4"), ValueError, "format is 'fp4'. Pass 'recipe'"),
        (lambda m: _differing_experts(), NotImplementedError, "GroupedMLP: .* fc1.gemm_1 is to differ"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(ng.LayerNormMLP(16, 16, device="cpu"))


def test_a_pattern_that_no_layer_has_matched_warns():
    layer, x, _ = linear_case("cpu")
    with pytest.warns(UserWarning, match="name that matches 'cf'"), debug.disable_quantization(layers=["fc", "cf"]):
        layer(x)
