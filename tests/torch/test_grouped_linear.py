"""GroupedLinear's values: against float64, and against a loop over Linear under each recipe."""

import pytest
import torch
from experts_harness import COUNTS, IN, OUT, RECIPES, Loop, experts, loop_bound, tokens
from layer_harness import (
    CURRENT,
    DELAYED,
    DTYPES,
    assert_same_bits,
    assert_within,
    is_one_node,
    noise,
    quantizing,
    step,
)

import narrowgauge.torch as ng
from narrowgauge import _native
from narrowgauge.cli.bench import expert_rows


def in_float64(module, x, counts, dtype=None):
    """What `step` should return without quantization."""
    dtype = dtype or x.dtype
    leaves = {"input": x, **dict(module.named_parameters())}
    leaves = {name: leaf.detach().to(dtype).cpu().double().requires_grad_() for name, leaf in leaves.items()}
    parts = leaves["input"].flatten(0, -2).split(counts)
    y = torch.cat([rows @ leaves[f"weight{i}"].T + leaves.get(f"bias{i}", 0) for i, rows in enumerate(parts)])
    y = y.view(*x.shape[:-1], y.shape[-1])
    y.backward(noise(y.shape, 100, dtype).double())
    return {"output 0": y.detach()} | {name: leaf.grad for name, leaf in leaves.items()}


@pytest.mark.parametrize(("dtype", "bound"), [("fp32", 1e-5), ("fp16", 6e-4), ("bf16", 4e-3)])
def test_matches_float64(dtype, bound, device):
    module = experts(device, DTYPES[dtype])
    x = tokens(module)
    assert_within(step(module, x, m_splits=COUNTS), in_float64(module, x, COUNTS), bound)


@pytest.mark.parametrize(("recipe", "bound"), [("plain", 4e-3), ("current", 0.08)])
def test_odd_sizes_and_leading_axes(recipe, bound, device):
    module = experts(device, sizes=(37, 21))
    x = noise((37, 152, 2), 1, torch.bfloat16, device).permute(2, 1, 0)
    assert_within(step(module, x, RECIPES[recipe], m_splits=COUNTS), in_float64(module, x, COUNTS), bound)


def test_under_pytorch_autocast(device):
    module = experts(device, torch.float32)
    x = tokens(module)
    actual = step(module, x, autocast=torch.bfloat16, m_splits=COUNTS)
    assert (actual["output 0"].dtype, actual["weight0"].dtype) == (torch.bfloat16, torch.float32)
    assert_within(actual, in_float64(module, x, COUNTS, torch.bfloat16), 4e-3)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("save_original_input", [False, True])
def test_agrees_with_a_loop_over_linear(recipe, save_original_input, device):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    module = experts(device, dtype, save_original_input=save_original_input)
    loop = Loop(module)
    for seed, counts in enumerate((COUNTS, COUNTS[::-1], COUNTS)):
        x = tokens(module, counts, seed)
        actual, expected = (step(each, x, RECIPES[recipe], m_splits=counts) for each in (module, loop))
        assert_within(actual, expected, loop_bound(device, dtype))


@pytest.mark.parametrize("calibrating", [False, True])
def test_each_expert_has_the_scaling_state_of_a_linear(calibrating, device):
    module = experts(device)
    loop = Loop(module)
    for seed, counts in enumerate((COUNTS, COUNTS[::-1])):
        for each in (module, loop):
            with ng.autocast(not calibrating, calibrating, DELAYED):
                y = each(tokens(module, counts, seed), counts)
            y.backward(noise(y.shape, seed).to(y))
    state = module.state_dict()
    assert state["fp8_meta_amax_history_fwd"].any(0).view(-1, 3)[:, 1].all()
    for key in ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd"):
        expected = torch.cat([layer.state_dict()[f"fp8_meta_{key}"] for layer in loop.layers], -1)
        assert torch.equal(state[f"fp8_meta_{key}"], expected), key


def test_resumes_from_its_state_dict(device):
    module, resumed = (
        experts(device),
        ng.GroupedLinear(len(COUNTS), IN, OUT, params_dtype=torch.bfloat16, device=device),
    )
    x = tokens(module)
    first = step(module, x, DELAYED, m_splits=COUNTS)
    resumed.load_state_dict(module.state_dict())
    expected = step(module, x, DELAYED, m_splits=COUNTS)
    assert not torch.equal(expected["output 0"], first["output 0"])
    assert_same_bits(step(resumed, x, DELAYED, m_splits=COUNTS), expected)


def test_stochastic_rounding_follows_the_seed(device):
    module, recipe = experts(device), ng.recipe.NVFP4BlockScaling()
    x, results = tokens(module), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(step(module, x, recipe, m_splits=COUNTS))
    assert_same_bits(results[0], results[1])
    assert not torch.equal(results[0]["input"], results[2]["input"])
    assert_within(results[2], in_float64(module, x, COUNTS), 0.25)


def quantizers_of_one_kind(role):
    return ng.Float8CurrentScalingQuantizer(torch.float8_e4m3fn)


def unquantized_weights(role):
    return None if role == "linear_weight" else ng.MXFP8Quantizer(torch.float8_e4m3fn)


class InPython(ng.Float8CurrentScalingQuantizer):
    """A subclass is called, and not fused."""


@pytest.mark.parametrize(
    "factory", [quantizers_of_one_kind, unquantized_weights, lambda role: InPython(torch.float8_e4m3fn)]
)
def test_custom_recipes(factory, device):
    module, recipe = experts(device), ng.recipe.CustomRecipe(qfactory=factory)
    x, loop = tokens(module), Loop(module)
    expected = step(loop, x, recipe, m_splits=COUNTS)
    step(module, x, CURRENT, m_splits=COUNTS, is_first_microbatch=True)
    for first in (None, False, True, False):
        actual = step(module, x, recipe, m_splits=torch.tensor(COUNTS, device=device), is_first_microbatch=first)
        assert_within(actual, expected, loop_bound(device))

    module.delay_wgrad_compute = True
    assert "weight0" not in step(module, x, recipe, m_splits=COUNTS)
    module.backward_dw()
    assert_same_bits({name: getattr(module, name).grad for name in module.weight_names}, weights_of(actual))


def weights_of(results):
    return {name: value for name, value in results.items() if name.startswith("weight")}


def test_counts_in_any_form_share_one_plan(device):
    module = experts(device)
    x = tokens(module)
    expected = step(module, x, CURRENT, m_splits=COUNTS)
    strided = torch.tensor(COUNTS, device=device).repeat_interleave(2)[::2]
    for counts in (tuple(COUNTS), torch.tensor(COUNTS), torch.tensor(COUNTS, device=device).int(), strided):
        assert_same_bits(step(module, x, CURRENT, m_splits=counts), expected)

    def plans():
        forward = [plan for plans in _native.plans.values() for plan in plans]
        return forward, [len(plans) for plan in forward for plans in plan.followers.values()]

    before = plans()
    for counts in ([304, 0, 0, 0, 0], [0, 1, 1, 1, 301], [61, 61, 61, 61, 60]):
        step(module, x, CURRENT, m_splits=counts)
        step(module, x, CURRENT, m_splits=torch.tensor(counts, device=device))
    assert plans() == before
    assert is_one_node(module(x, COUNTS))


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_tokens_at_all(recipe, device):
    module = experts(device)
    results = step(module, tokens(module)[:0], RECIPES[recipe], m_splits=[0] * len(COUNTS))
    assert (results.pop("output 0").shape, results.pop("input").shape) == ((0, OUT), (0, IN))
    assert_same_bits(results, {name: torch.zeros_like(value) for name, value in module.named_parameters()})


@pytest.mark.parametrize("recipe", ["plain", "current"])
@pytest.mark.parametrize("sizes", [(0, 8), (8, 0)])
def test_no_features(recipe, sizes, device):
    module = experts(device, sizes=sizes)
    x = tokens(module)
    assert_within(step(module, x, RECIPES[recipe], m_splits=COUNTS), in_float64(module, x, COUNTS), 4e-3)


def test_one_expert_is_a_linear(device):
    module = experts(device, count=1)
    x = tokens(module, [70])
    assert_within(*(step(each, x, DELAYED, m_splits=[70]) for each in (module, Loop(module))), loop_bound(device))


def test_return_bias(device):
    module, unbiased = experts(device, return_bias=True), experts(device, bias=False)
    x = tokens(module)
    with quantizing(CURRENT):
        (y, biases), expected = module(x, COUNTS), unbiased(x, COUNTS)
    assert torch.equal(y, expected)
    assert all(bias is getattr(module, f"bias{i}") for i, bias in zip(range(len(COUNTS)), biases, strict=True))
    assert list(unbiased.state_dict()) == [f"weight{i}" for i in range(len(COUNTS))]


def test_frozen_experts(device):
    module = experts(device)
    x = tokens(module)
    expected = step(module, x, CURRENT, m_splits=COUNTS)
    for name in ("weight0", "weight3", "bias2", "bias4"):
        getattr(module, name).requires_grad_(False)
        del expected[name]
    assert_same_bits(step(module, x, CURRENT, m_splits=COUNTS), expected)
    module.requires_grad_(False)
    assert_same_bits(step(module, x, CURRENT, m_splits=COUNTS), {key: expected[key] for key in ("output 0", "input")})


@pytest.mark.parametrize(
    ("counts", "error", "message"),
    [
        ([5, 0, 129, 128, 41], ValueError, "m_splits adds up to 303, but there are 304 rows"),
        (torch.tensor([5, 0, 129, 128, 43]), ValueError, "m_splits adds up to 305, but there are 304 rows"),
        ([5, -1, 130, 128, 42], ValueError, r"m_splits\[1\] is -1"),
        (torch.tensor([5, -1, 130, 128, 42]), ValueError, r"m_splits\[1\] is -1"),
        ([5, 299], ValueError, "m_splits has 2 counts, but num_gemms is 5"),
        (torch.tensor([5, 299]), ValueError, "m_splits has (2 counts|shape .2.)"),
        ([5.0, 0, 129, 128, 42], TypeError, r"m_splits is \[5.0, .*5 integers"),
        (torch.tensor(COUNTS).float(), (TypeError, ValueError), "m_splits (has dtype float32|is .5.0)"),
        (torch.tensor(COUNTS, device="meta"), ValueError, "m_splits is on the meta device"),
        (None, TypeError, "m_splits is None"),
    ],
)
def test_bad_counts(counts, error, message, device):
    module = experts(device)
    with pytest.raises(error, match=f"GroupedLinear: {message}"):
        module(tokens(module), counts)


def test_bad_modules_and_inputs(device):
    for options, error, message in [
        ({"num_gemms": 0}, ValueError, "num_gemms is 0"),
        ({"num_gemms": 1025}, ValueError, "num_gemms is 1025, but the limit is 1024"),
        ({"tp_size": 0}, ValueError, "tp_size is 0"),
        ({"ub_name": "fc1", "ub_overlap_ag": True}, NotImplementedError, "ub_overlap_ag is True"),
        ({"parallel_mode": "rows"}, ValueError, "parallel_mode is 'rows'"),
    ]:
        with pytest.raises(error, match=f"GroupedLinear: {message}"):
            experts(device, **options)
    module = experts(device, bias=False)
    x = tokens(module)
    with pytest.raises(ValueError, match=r"the input has shape \[304, 8\], but weight has shape \[144, 160\]"):
        module(x[:, :8], COUNTS)
    with pytest.raises(ValueError, match="bias3 is being set, but would not be added"):
        module.bias3 = torch.nn.Parameter(x[0, :OUT])
    module.weight2 = torch.nn.Parameter(module.weight2[:8].detach())
    with pytest.raises(ValueError, match=r"GroupedLinear: weight\[2\] has shape \[8, 160\]"):
        module(x, COUNTS)


@pytest.mark.parametrize("recipe", ["delayed", "block"])
def test_the_bench_rows_check_and_run(recipe, device):
    workload = expert_rows.experts([16, 48], 64, 32, RECIPES[recipe], torch.device(device))
    assert workload.ours().shape == workload.baseline().shape == (64, 32)
