"""Transformer Engine's debug features, through the real nvdlfw-inspect."""

import contextlib
import math
import re

import experts_harness as experts
import pytest
import torch
from debug_reference import FP8, WIDE, assert_products, coded, linear_case
from layer_harness import CURRENT, DELAYED, SHAPE, build, noise, relative_error, step

import narrowgauge.torch as ng
from narrowgauge.torch import _call, debug
from support import blocks, fp8, manual
from support.statistics import block_ratio

api = pytest.importorskip("nvdlfw_inspect.api")
BaseLogger = pytest.importorskip("nvdlfw_inspect.logging").BaseLogger


class Scalars(BaseLogger):
    def __init__(self):
        self.values = {}

    def log_scalar(self, name, value, iteration, **_):
        assert (name, iteration) not in self.values
        self.values[name, iteration] = value


@contextlib.contextmanager
def debugging(folder, layers=".*", **features):
    section = {name: {"enabled": True} | options for name, options in features.items()}
    config = {"a": {"enabled": True, "layers": {"layer_name_regex_pattern": layers}, "transformer_engine": section}}
    logger = Scalars()
    try:
        api.initialize(config, [debug.FEATURE_DIR], logger, str(folder))
        yield logger.values
    finally:
        api.end_debug()


def test_the_documented_file_logs_to_disk(tmp_path):
    (block,) = manual.blocks("docs/debugging.md", "yaml")
    (tmp_path / "debug.yaml").write_text(block.text)
    layer, x = build("TransformerLayer", "cpu"), noise(SHAPE, 1)
    api.initialize(str(tmp_path / "debug.yaml"), debug.FEATURE_DIR, log_dir=str(tmp_path))
    try:
        api.infer_and_assign_layer_names(layer)
        step(layer, x, DELAYED)
        api.step()
    finally:
        api.end_debug()
    (log,) = (tmp_path / "nvdlfw_inspect_statistics_logs").iterdir()
    logged = dict(re.findall(r"INFO - (\S+)\s+iteration=000000\s+value=(\S+)", log.read_text()))
    assert logged["model.layernorm_mlp.fc2_weight_max"] == f"{layer.layernorm_mlp.fc2_weight.max():.4f}"
    assert "model.layernorm_mlp.fc1_gradient_mxfp8_underflows%" in logged


def test_tensor_statistics_over_microbatches(device, tmp_path):
    layer, x, grad = linear_case(device)
    blockwise = [{"max_blockwise_dynamic_range": {"block_size": 8, "dims": dims}} for dims in (1, 2)]
    stats = ["min", "max", "mean", "std", "l1_norm", "l2_norm", "cur_amax", "dynamic_range", *blockwise]
    with debugging(tmp_path, LogTensorStats={"stats": stats, "tensors": ["activation", "weight", "dgrad"]}) as logged:
        dgrad = torch.cat([step(layer, rows, gradient=grad)["input"] for rows in (x, 3 * x)])
        assert not logged
        api.step()
    expected = {}
    for name, tensor in {"activation": torch.cat([x, 3 * x]), "weight": layer.weight, "dgrad": dgrad}.items():
        wide = tensor.detach().cpu().double()
        sizes = wide.abs()
        figures = wide.min(), wide.max(), wide.mean(), wide.std(), sizes.sum(), wide.norm(), sizes.max()
        own = dict(zip(stats[:8], (*figures, (sizes.max() / sizes.min()).log2()), strict=True))
        suffix = "" if name == "dgrad" else "_max_over_orientations"
        for dims, shapes in ((1, [(1, 8), (8, 1)] if suffix else [(1, 8)]), (2, [(8, 8)])):
            ratio = max(block_ratio(wide, *shape) for shape in shapes)
            own[f"max_blockwise_dynamic_range_block_size_8_dims_{dims}{suffix}"] = math.log2(ratio)
        expected |= {(f"fc_{name}_{stat}", 0): float(value) for stat, value in own.items()}
    assert logged == pytest.approx(expected, rel=1e-9)


def test_quantization_statistics_for_the_recipe_and_for_others(device, tmp_path):
    layer, x, grad = linear_case(device)
    x[:10], x[10:14] = 1e-5, 500
    own = ["underflows%", "overflows%", "fp8_delayed_scaling_overflows%", "scale_inv_min"]
    others = ["fp8_current_scaling_mse", "fp8_current_scaling_scale_inv_max", "mxfp8_mse_columnwise"]
    tensors = [{"tensor": "activation", "stats": own}, {"tensor": "gradient", "stats": others}]
    with debugging(tmp_path, LogFp8TensorStats={"tensors_struct": tensors}) as logged:
        step(layer, x, DELAYED, gradient=grad)
        api.step()
    grad, tiny = grad.cpu(), 100 * (x.abs() <= 2**-10).double().mean().item()
    kinds = fp8.E5M2, blocks.KINDS["mx-e5m2"]  # In the format that the recipe gives gradients.
    errors = [(coded(grad, kind, True) - grad).square().mean().item() for kind in kinds]
    figures = tiny, 10, 10, 1, errors[0], grad.abs().max().item() / 57344, errors[1]
    names = [f"fc_{entry['tensor']}_{stat}" for entry in tensors for stat in entry["stats"]]
    assert logged == pytest.approx({(name, 0): value for name, value in zip(names, figures, strict=True)}, rel=1e-5)


def test_steps_that_log_nothing_run_the_plain_plan(tmp_path):
    layer, x, _ = linear_case("cpu")
    tensors = [
        {"tensor": "activation", "freq": 2, "start_step": 1, "end_step": 4},
        {"tensor": "output", "start_end_list": [[0, 0], [4, 5]]},
    ]
    plans = []
    _call.observers.append(plans.append)
    try:
        layer(x)
        with debugging(tmp_path, LogTensorStats={"stats": ["max"], "tensors_struct": tensors}) as logged:
            for index in range(7):
                layer(x + index)
                api.step()
        layer(x)
    finally:
        _call.observers.remove(plans.append)
    assert [index for index, plan in enumerate(plans[1:]) if plan is not plans[0]] == [0, 2, 4, 5]
    assert [index for name, index in logged if "output" in name] == [0, 4, 5]
    expected = {("fc_activation_max", index): (x + index).max().item() for index in (2, 4)}
    assert {key: value for key, value in logged.items() if "activation" in key[0]} == expected


FAKES = [
    {"gemm": "fprop", "tensors": ["activation"]},
    {"gemm": "dgrad", "tensors_struct": [{"tensor": "weight", "quant_format": "MXFP8E4M3"}, {"tensor": "gradient"}]},
]
CHANGES = {
    "layer": ({"DisableFP8Layer": {}}, CURRENT, [WIDE] * 3),
    "off": ({"DisableFP8Layer": {"enabled": False}}, CURRENT, FP8),
    "gemm": ({"DisableFP8GEMM": {"gemms": ["fprop", "wgrad"]}}, CURRENT, [WIDE, FP8[1], WIDE]),
    "rescaled": (
        {"PerTensorScaling": {"gemms": ["fprop", "dgrad", "wgrad"], "tensors": ["activation", "weight", "gradient"]}},
        DELAYED,
        FP8,
    ),
    "fake": (
        {"FakeQuant": {"quant_format": "FP8E5M2", "gemms_struct": FAKES}},
        CURRENT,
        [(fp8.E5M2, None), (fp8.E5M2, blocks.MX), FP8[2]],
    ),
}


@pytest.mark.parametrize(("features", "recipe", "kinds"), CHANGES.values(), ids=CHANGES)
def test_features_that_change_products(device, tmp_path, features, recipe, kinds):
    (layer, x, grad), other = linear_case(device), build("Linear", device, bias=False)
    with debugging(tmp_path, "^fc$", **features):
        assert_products(step(layer, x, recipe, gradient=grad), x, layer.weight, grad, kinds)
        assert_products(step(other, x, CURRENT, gradient=grad), x, other.weight, grad, FP8)


def test_results_are_faked_before_anything_is_added(device, tmp_path):
    layer = build("TransformerLayer", device, bias=False, fuse_wgrad_accumulation=True, fuse_qkv_params=True, name="t")
    for parameter in layer.parameters():
        parameter.main_grad = torch.ones_like(parameter)
    x, mlp = noise(SHAPE, 1, device=device), layer.layernorm_mlp
    layer.self_attention.proj.weight.data.zero_()  # So the layer is x + mlp(x).
    step(layer, x)
    branch, gradient = mlp(x)[0].flatten(0, 1), mlp.fc2_weight.main_grad - 1
    mlp.fc2_weight.main_grad.fill_(1)
    options = {"quant_format": "FP8E5M2", "gemms": ["fprop", "wgrad"], "tensors": ["output", "wgrad"]}
    with debugging(tmp_path, "fc2", FakeQuant=options):
        results = step(layer, x)
    # An E5M2 rounding is 5e-2 of a tensor. A few values may take the next code.
    assert relative_error((results["output 0"] - x).flatten(0, 1), coded(branch, fp8.E5M2)) < 1e-2
    assert relative_error(mlp.fc2_weight.main_grad - 1, coded(gradient, fp8.E5M2)) < 1e-2


def test_grouped_linear(device, tmp_path):
    layer = experts.experts(device, torch.float32, sizes=(48, 32), bias=False, name="moe")
    x = experts.tokens(layer)
    features = {"LogTensorStats": {"stats": ["max"], "tensors": ["activation"]}, "DisableFP8Layer": {}}
    with debugging(tmp_path, "gemm_[12]", **features) as logged:
        y = step(layer, x, CURRENT, m_splits=experts.COUNTS)["output 0"].split(experts.COUNTS)
        api.step()
    rows = x.split(experts.COUNTS)
    assert logged == {("moe.gemm_2_activation_max", 0): rows[2].max().item()}
    assert relative_error(y[2], coded(rows[2], None) @ coded(layer.weight2, None).T) < 1e-5
    assert relative_error(y[3], coded(rows[3], fp8.E4M3) @ coded(layer.weight3, fp8.E4M3).T) < 6e-3


def _run_rank(rank, folder, results):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    layer = ng.Linear(4, 2, init_method=torch.nn.init.ones_, name="fc", device="cpu")
    with debugging(folder, LogTensorStats={"stats": ["l1_norm"], "tensors": ["activation", "weight"]}) as logged:
        layer(torch.full([1 + rank, 4], 1.0 + rank))
        api.step()
    results.put(logged)


def test_ranks_are_joined(tmp_path):
    context = torch.multiprocessing.get_context("fork")
    results = context.Queue()
    ranks = [context.Process(target=_run_rank, args=(rank, tmp_path, results), daemon=True) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for _ in ranks:
        assert results.get(timeout=60) == {("fc_activation_l1_norm", 0): 4 + 16, ("fc_weight_l1_norm", 0): 8}


FPROP = {"gemms": ["fprop"], "tensors": ["weight"]}
MAX = {"stats": ["max"], "tensors": ["weight"]}


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"LogTensorStats": MAX | {"stats": ["median"]}}, "a stat is 'median'. Pass 'min' or"),
        ({"LogTensorStats": MAX | {"frequency": 2}}, "frequency is not an option here. Its options are stats, freq"),
        ({"LogTensorStats": MAX | {"freq": 0}}, "freq is 0. Pass an integer of 1 or more"),
        ({"LogTensorStats": MAX | {"start_end_list": [3]}}, "start_end_list has 3. Give pairs"),
        ({"LogTensorStats": {"stats": ["max"]}}, "both or neither of tensors and tensors_struct"),
        ({"LogFp8TensorStats": MAX}, r"a stat is 'max'. Write \[<recipe>_\]<stat>"),
        ({"LogFp8TensorStats": {"stats": ["mse"], "tensors": ["output"]}}, "a tensor in tensors is 'output'"),
        ({"LogFp8TensorStats": MAX | {"stats": ["fp8_delayed_scaling_mse"]}}, "fc, which has no delayed scaling"),
        ({"DisableFP8GEMM": {"gemms": "fprop"}}, "gemms is 'fprop'. Give a list"),
        ({"DisableFP8Layer": {"enabled": "yes"}}, "enabled is missing, or is no truth value"),
        ({"FakeQuant": FPROP}, "quant_format is None. Pass 'FP8E4M3' or"),
        ({"FakeQuant": FPROP | {"tensors": ["gradient"]}}, "none of its tensors belongs to one of its gemms"),
        ({"PerTensorScaling": FPROP}, "the weight of fc has mxfp8 scaling"),
        ({"PerTensorScaling": FPROP, "DisableFP8Layer": {}}, "which another feature runs unquantized"),
    ],
)
def test_bad_options(tmp_path, features, message):
    layer, x, _ = linear_case("cpu")
    with debugging(tmp_path, **features), pytest.raises(ValueError, match=f"^{next(iter(features))}: .*{message}"):
        step(layer, x, ng.recipe.MXFP8BlockScaling())
