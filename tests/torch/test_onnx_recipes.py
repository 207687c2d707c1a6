"""Exported layers in FP8 and in 16 bits."""

import functools

import pytest
import torch
from layer_harness import CLIPPING, CURRENT, HEAD_SIZE, HIDDEN, LLAMA, bound_for, build, noise, relative_error
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from onnx_harness import Call, Exported

import narrowgauge.torch as ng
from narrowgauge.recipe import Float8BlockScaling, Float8CurrentScaling, MXFP8BlockScaling
from narrowgauge.torch import ops

WIDE = 200  # Its last block is short under every recipe.
RECIPES = {
    "delayed": CLIPPING,
    "current": CURRENT,
    "powers of two": Float8CurrentScaling(use_power_2_scales=True),
    "block": Float8BlockScaling(),
    "mxfp8": MXFP8BlockScaling(),
}
EXPORTED, OTHERS = (5, 3), [(9, 2), (1, 1)]


def inputs_of(length, batch, device="cpu", dtype=torch.float32):
    # Magnitudes vary so widely that a wrong scale, even by a power of two, flushes or clips some values.
    wide = noise((length, batch, WIDE), 1) * 2 ** (8 * torch.linspace(-1, 1, WIDE))
    wide[0, 0, 32:64] = 0
    inputs = {"x": noise((batch, length, HIDDEN), 0), "wide": wide}
    return {name: x.to(device, dtype) for name, x in inputs.items()}


def warmed_up(call, inputs):
    call(inputs)
    return call


def wide_linear(recipe, stored=False, device="cpu", **options):
    with ng.quantized_model_init(enabled=stored, recipe=recipe):
        module = ng.Linear(WIDE, 136, device=device, **options)
    return Call(module, lambda m, t: m(t["wide"]), recipe)


def llama(recipe, device="cpu", dtype=torch.float32):
    angles = noise((16, 1, 1, HEAD_SIZE), 7, device=device)
    return Call(
        build("TransformerLayer", device, dtype, **LLAMA), lambda m, t: m(t["x"], rotary_pos_emb=angles), recipe
    )


def conv1d(recipe, stored):
    """Its weight is [in_features, out_features]."""
    from transformers.pytorch_utils import Conv1D

    model = torch.nn.Sequential(Conv1D(136, WIDE))
    with ng.quantized_model_init(enabled=stored, recipe=recipe):
        ng.convert(model, min_size=0)
    return Call(model, lambda m, t: m(t["wide"]), recipe)


def rounding(recipe):
    """Its output is the quantized values themselves."""
    return Call(ops.Sequential(ops.Quantize()), lambda m, t: m(t["wide"]), recipe)


KINDS = {
    "Linear": functools.partial(wide_linear, parameters_split={"a": 8, "b": 128}),
    "stored Linear": functools.partial(wide_linear, stored=True),
    "Conv1D": functools.partial(conv1d, stored=False),
    "stored Conv1D": functools.partial(conv1d, stored=True),
    "Llama": llama,
    "rounding": rounding,
}
# An opset, a kind and a recipe.
CASES = [
    *[(20, "rounding", name) for name in RECIPES],
    *[(20, "Linear", name) for name in ("current", "block")],
    *[(20, "stored Linear", name) for name in ("current", "block", "mxfp8")],
    (20, "Conv1D", "current"),
    (20, "stored Conv1D", "mxfp8"),
    (20, "Llama", "delayed"),
    (21, "rounding", "block"),
    (21, "Linear", "mxfp8"),
]


@functools.cache
def exported(opset):
    inputs = inputs_of(*EXPORTED)
    calls = {
        f"{name} {kind}": warmed_up(KINDS[kind](RECIPES[name]), inputs) for its, kind, name in CASES if its == opset
    }
    return Exported(calls, inputs_of, EXPORTED, opset_version=opset)


pytestmark = pytest.mark.xdist_group("onnx recipes")


@pytest.mark.parametrize(("opset", "kind", "recipe"), CASES)
def test_onnxruntime_agrees_in_fp8(opset, kind, recipe):
    """One rounding to E4M3 is 2.6e-2 of a tensor. In a chain, a value that differs in its last bit may change code."""
    for sizes in OTHERS:
        ((theirs, ours),) = exported(opset).results(f"{recipe} {kind}", *sizes)
        if kind == "rounding":
            torch.testing.assert_close(theirs, ours, rtol=3e-7, atol=0)
        assert relative_error(theirs, ours) < (2e-3 if kind == "Llama" else 2e-6)


def nodes_of(proto, op_type):
    return [node for node in proto.graph.node if node.op_type == op_type]


def test_codes_are_float8_and_have_blocked_scales_from_opset_21():
    for opset, lengths in [(20, set()), (21, {32, 128})]:
        proto = exported(opset).proto
        types = {value.name: value.type.tensor_type.elem_type for value in proto.graph.value_info}
        nodes = nodes_of(proto, "QuantizeLinear")
        assert {types[node.output[0]] for node in nodes} == {TensorProto.FLOAT8E4M3FN}
        assert {each.i for node in nodes for each in node.attribute if each.name == "block_size"} - {0} == lengths


def test_a_weight_that_is_kept_quantized_takes_a_byte_an_element():
    weights = [each for each in exported(20).proto.graph.initializer if "stored" in each.name and len(each.dims) == 2]
    assert [each.data_type for each in weights if WIDE in each.dims] == [TensorProto.UINT8] * 4


def test_16_bit_layers_and_pytorchs_autocast_agree():
    """onnxruntime has no BF16 product on the CPU, so the reference evaluator runs these, in FP8's first opset."""

    def under_autocast(module, t):
        with torch.autocast("cpu", torch.bfloat16):
            return module(t["x"])

    calls = {
        "fp16": Call(build("LayerNormMLP", "cpu", torch.float16), lambda m, t: m(t["x"].half())),
        "bf16": Call(build("TransformerLayer", "cpu", torch.bfloat16), lambda m, t: m(t["x"].bfloat16())),
        "autocast": Call(build("LayerNormLinear", "cpu"), under_autocast),
        "mxfp8": Call(build("LayerNormLinear", "cpu"), under_autocast, RECIPES["mxfp8"]),
    }
    model = Exported(calls, inputs_of, EXPORTED, ReferenceEvaluator, opset_version=19)
    for name, bound in {"fp16": 1e-3, "bf16": 8e-3, "autocast": 4e-3, "mxfp8": 1e-3}.items():
        ((theirs, ours),) = model.results(name, *OTHERS[0])
        assert relative_error(theirs, ours) < bound, name


@pytest.mark.gpu
def test_a_model_on_the_gpu_is_exported_where_it_lies():
    """The GPU sums FP8 products less exactly than onnxruntime, which a whole layer magnifies."""
    pytest.importorskip("onnxscript")
    make = functools.partial(inputs_of, device="cuda")
    calls = {"Llama": llama(None, "cuda"), "delayed Llama": llama(CLIPPING, "cuda")}
    for name in ("delayed", "current", "mxfp8"):
        calls[name] = wide_linear(RECIPES[name], stored=name == "current", device="cuda")
    model = Exported({name: warmed_up(call, make(*EXPORTED)) for name, call in calls.items()}, make, EXPORTED)
    for name in calls:
        ((theirs, ours),) = model.results(name, *OTHERS[0])
        kind = "TransformerLayer" if "Llama" in name else "Linear"
        assert relative_error(theirs, ours) < bound_for(kind, torch.float32, calls[name].recipe, "cuda"), name
    assert all(parameter.is_cuda for parameter in model.model.parameters())
