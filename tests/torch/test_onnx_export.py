"""`onnx_export`: what it leaves alone, and what it refuses."""

import copy
import sys
import threading

import onnx
import pytest
import torch
import torch.distributed as dist
from layer_harness import CURRENT, DELAYED, HIDDEN, SHAPE, assert_same_bits, build, noise, relative_error
from onnx_harness import Call, export, in_onnxruntime

import narrowgauge.torch as ng
from narrowgauge.recipe import DelayedScaling, Float8CurrentScaling, NVFP4BlockScaling
from narrowgauge.torch import _ranks
from narrowgauge.torch.export import is_in_onnx_export_mode, te_translation_table


def test_transformer_engines_sequence_of_calls_writes_a_file(tmp_path):
    """Its export once broke with a new release of PyTorch."""
    layer, x = build("LayerNormMLP", "cpu").eval(), noise(SHAPE, 0)
    with ng.autocast(recipe=DELAYED):
        layer(x)
    with torch.inference_mode(), ng.autocast(recipe=DELAYED):
        expected = layer(x[:7, :2])
        with ng.onnx_export(enabled=True):
            torch.onnx.export(
                layer,
                (x,),
                tmp_path / "mlp.onnx",
                dynamo=True,
                custom_translation_table=te_translation_table,
                input_names=["x"],
                dynamic_shapes=({0: "length", 1: "batch"},),
            )
    proto = onnx.load(tmp_path / "mlp.onnx")
    assert [axis.dim_param for axis in proto.graph.output[0].type.tensor_type.shape.dim] == ["length", "batch", ""]
    (y,) = in_onnxruntime(proto).run(None, {"x": x[:7, :2].numpy()})
    assert relative_error(torch.from_numpy(y), expected) < 2e-3


def test_exporting_changes_no_state():
    """Not even with amaxes pending, under another recipe whose history is shorter."""
    model, inputs = Call(build("Linear", "cpu"), recipe=DELAYED).eval(), {"x": noise(SHAPE, 0)}
    model(inputs)
    with torch.no_grad():
        model({"x": 8 * inputs["x"]})
    layer, random_state = model.module, torch.get_rng_state()
    before, meta = copy.deepcopy(model.state_dict()), dict(layer.fp8_meta)
    model.recipe = DelayedScaling(amax_history_len=2)
    export(model, inputs)
    assert_same_bits(model.state_dict(), before)
    assert (layer.fp8, layer.fp8_meta) == (True, meta)
    assert torch.equal(torch.get_rng_state(), random_state)
    with ng.autocast(recipe=DELAYED):
        pass
    assert layer.fp8_meta["scaling_fwd"].scale[0] == pytest.approx(448 / (8 * inputs["x"]).abs().max())


def test_the_mode_nests_belongs_to_its_thread_and_ends_with_an_exception():
    seen = []

    def look():
        with ng.onnx_export(enabled=True):
            thread = threading.Thread(target=lambda: seen.append(is_in_onnx_export_mode()))
            thread.start()
            thread.join()
            with ng.onnx_export():
                seen.append(is_in_onnx_export_mode())
            seen.append(is_in_onnx_export_mode())
            raise KeyError

    with pytest.raises(KeyError):
        look()
    assert [*seen, is_in_onnx_export_mode()] == [False, False, True, False]


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ModuleNotFoundError, match=r"onnxscript is not installed.*pip install 'narrowgauge\[onnx\]'"):
        ng.onnx_export(enabled=True).__enter__()
    assert not is_in_onnx_export_mode()


def heads(t):
    return [t["x"].unflatten(2, (4, 16))] * 3


REFUSED = {
    r"Linear: it is quantized to NVFP4": lambda: Call(build("Linear", "cpu"), recipe=NVFP4BlockScaling()),
    r"DotProductAttention: it is in training mode and has dropout.*eval\(\)": lambda: Call(
        ng.DotProductAttention(4, 16, attention_dropout=0.1), lambda m, t: m(*heads(t))
    ),
    r"DotProductAttention: the recipe has fp8_dpa": lambda: Call(
        ng.DotProductAttention(4, 16), lambda m, t: m(*heads(t)), Float8CurrentScaling(fp8_dpa=True)
    ),
    r"GroupedLinear: it multiplies groups of rows": lambda: Call(
        ng.GroupedLinear(2, HIDDEN, 16, device="cpu"), lambda m, t: m(t["x"][0], [1, 2])
    ),
    r"fft_causal_conv1d: it is an op without a translation": lambda: Call(
        None, lambda _, t: ng.fft_causal_conv1d(t["x"], t["x"][0], tap_order="fir")
    ),
    r"causal_conv1d_update: it changes state in place": lambda: Call(
        None,
        lambda _, t: ng.causal_conv1d_update(
            t["x"][..., 0], t["x"][..., :3].clone(), t["x"][0, :, :4], tap_order="fir"
        ),
    ),
}


@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")
@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_exported_is_refused_by_name(message):
    with pytest.raises(NotImplementedError, match=f"^{message}"):
        export(REFUSED[message](), {"x": noise(SHAPE, 0)})


@pytest.mark.parametrize(
    "make",
    [
        lambda group: ng.Linear(HIDDEN, 16, parallel_mode="row", tp_group=group, device="cpu"),
        lambda group: ng.ops.Sequential(ng.ops.AllReduce(group)),
    ],
    ids=["tp_group", "collective"],
)
def test_communication_is_refused_by_name(make, monkeypatch):
    monkeypatch.setattr(_ranks, "LEAST_RANKS", 1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(NotImplementedError, match=r"^\w+: it communicates with other ranks"):
            export(Call(make(dist.group.WORLD)).eval(), {"x": noise(SHAPE, 0)})
    finally:
        dist.destroy_process_group()


def test_mistakes_in_the_call_are_named():
    layer, inputs = build("Linear", "cpu"), {"x": noise(SHAPE, 0)}
    with pytest.raises(ValueError, match=r"^Linear: it is exported under DelayedScaling, but has no scales yet"):
        export(Call(layer, recipe=DELAYED).eval(), inputs)
    assert [*layer.state_dict()] == ["weight", "bias"]
    with ng.quantized_model_init(recipe=CURRENT):
        stored = ng.Linear(HIDDEN, 16, device="cpu")
    with pytest.raises(ValueError, match=r"^Linear: weight is kept quantized.* Call requires_grad_\(False\)"):
        export(Call(stored, recipe=CURRENT).eval(), inputs)
    with pytest.raises(ValueError, match=r"^onnx_export: .* Pass it custom_translation_table="):
        export(Call(layer).eval(), inputs, custom_translation_table=None)
    with pytest.raises(NotImplementedError, match=r"^Linear: .* opset_version is 18.* Pass 19 or more"):
        export(Call(layer, recipe=CURRENT).eval(), inputs, opset_version=18)
