"""Replays what Transformer Engine computed on an H100."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import narrowgauge.torch as ng
from support import blocks, fp8
from support.c_api import CURRENT, Api, Operand, Output, Quantizer
from support.layouts import blank

# Relative L2 error. Hopper's FP8 sums are inexact, and in a chain that moves some values to the next FP8 code.
FLOAT32, FP8_ONE_PRODUCT, FP8_CHAIN = 2e-4, 4e-3, 3e-2
BOUNDS = {
    "attention_alibi": FLOAT32,
    "attention_bottom_right": FLOAT32,
    "attention_max_logit": FLOAT32,
    "attention_off_by_one": FLOAT32,
    "attention_window": FLOAT32,
    "fp8_block_linear_128": FP8_ONE_PRODUCT,
    "fp8_current_linear_128": FP8_ONE_PRODUCT,
    "fp8_delayed_linear_128": FP8_ONE_PRODUCT,
    "fp8_delayed_mlp": FP8_CHAIN,
    "grouped_linear": FLOAT32,
    "layer_bert": FLOAT32,
    "layer_decoder": FLOAT32,
    "layer_falcon": FLOAT32,
    "layer_gpt": FLOAT32,
    "layer_llama": FLOAT32,
    "layer_window_qknorm": FLOAT32,
    "mlp_clamped_swiglu": FLOAT32,
    "norm_linear_split": FLOAT32,
}


def read(name):
    with safe_open(Path(__file__).with_name(f"{name}.safetensors"), "pt") as file:
        return json.loads(file.metadata()["case"]), {key: file.get_tensor(key) for key in file.offset_keys()}


def under(prefix, tensors):
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def replay(case, recorded, device):
    placement = {"params_dtype": getattr(torch, case["dtype"]), "device": device}
    module = getattr(ng, case["cls"])(**case["init"], **{} if case["cls"] == "DotProductAttention" else placement)
    module.load_state_dict(under("state/", recorded))
    inputs = {name: tensor.to(device) for name, tensor in sorted(under("in/", recorded).items())}
    trained = {name: inputs[name].requires_grad_() for name in under("grad_in/", recorded)}
    positional = [inputs.pop(name) for name in list(inputs) if name.isdigit()]
    recipe = case["recipe"] and getattr(ng.recipe, case["recipe"][0])(**case["recipe"][1])
    with ng.autocast(enabled=recipe is not None, recipe=recipe):
        outputs = module(*positional, **inputs, **case["forward"])
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    outputs[0].backward(recorded["dy"].to(device))

    results = {f"grad_in/{name}": tensor.grad for name, tensor in trained.items()}
    results |= {f"out/{i}": output for i, output in enumerate(outputs)}
    results |= {f"grad/{name}": parameter.grad for name, parameter in module.named_parameters()}
    for key in under("after/", recorded):
        field, way = key.rsplit("_", 1)
        results[f"after/{key}"] = getattr(module.fp8_meta[f"scaling_{way}"], field)
    return results


@pytest.mark.parametrize("name", BOUNDS)
def test_recording(name, device):
    case, recorded = read(name)

    results = replay(case, recorded, device)

    assert results.keys() == {key for key in recorded if key.startswith(("out/", "grad", "after/"))}
    for key, result in results.items():
        expected = recorded[key].double()
        assert (result.shape, result.dtype) == (expected.shape, recorded[key].dtype), key
        # A key's bias has a gradient of zero in exact arithmetic, so there is a floor.
        size = max(expected.norm(), 5e-2 * expected.numel() ** 0.5)
        assert (result.detach().cpu().double() - expected).norm() / size <= BOUNDS[name], key


def test_every_recording_is_replayed():
    assert {path.stem for path in Path(__file__).parent.glob("*.safetensors")} == {*BOUNDS, *QUANTIZERS}


QUANTIZERS = {
    "quantize_block1d_160": blocks.RUNS,
    "quantize_block2d_160": blocks.SQUARES,
    "quantize_current_160": None,
    "quantize_nvfp4_1d_160": blocks.FP4,
    "quantize_nvfp4_2d_160": blocks.KINDS["fp4-squares"],
}


@pytest.mark.parametrize(("name", "kind"), QUANTIZERS.items(), ids=QUANTIZERS)
def test_quantizer_recording_through_the_c_api(name, kind, device):
    api, recorded = Api(device).bitwise, read(name)[1]
    x, y = recorded["in/0"].clone(), blank([160, 192])
    if kind:
        operand = blocks.quantize(api, x, kind)[0].operand()
    else:
        codes, scale_inv = blank(x.shape, fp8.E4M3), blank([1])
        api.quantize(x, Output(quantizer=Quantizer(scaling=CURRENT), rowwise=codes, scale_inv=scale_inv))
        operand = Operand(data=codes, scale_inv=scale_inv)
    api.dequantize(operand, y)
    torch.testing.assert_close(y, recorded["out/0"], rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", QUANTIZERS)
def test_quantizer_recording_through_its_class(name, device):
    case, recorded = read(name)
    dtypes = {"kFloat8E4M3": torch.float8_e4m3fn, "kFloat4E2M1": torch.float4_e2m1fn_x2}
    quantizer = getattr(ng, case["cls"])(**{key: dtypes.get(value, value) for key, value in case["init"].items()})
    y = quantizer(recorded["in/0"].to(device)).dequantize(dtype=torch.float32)
    torch.testing.assert_close(y.cpu(), recorded["out/0"], rtol=1e-6, atol=0)
