"""The recipes and quantizers of the tests of quantized tensors, and what NumPy says that they round a matrix to."""

import torch
from layer_harness import CURRENT, DELAYED

import narrowgauge.torch as ng
from support import blocks, fp8

E4M3, E5M2, E2M1 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2

# Each with the kind of its blocks. None is one scale for the tensor.
QUANTIZERS = {
    "current": (lambda **usage: ng.Float8CurrentScalingQuantizer(E4M3, **usage), None),
    "runs": (lambda **usage: ng.Float8BlockQuantizer(E4M3, block_scaling_dim=1, **usage), blocks.RUNS),
    "squares": (lambda **usage: ng.Float8BlockQuantizer(E4M3, **usage), blocks.SQUARES),
    "mx": (lambda **usage: ng.MXFP8Quantizer(E5M2, **usage), blocks.KINDS["mx-e5m2"]),
    "fp4": (lambda **usage: ng.NVFP4Quantizer(E2M1, **usage), blocks.FP4),
    "fp4-squares": (lambda **usage: ng.NVFP4Quantizer(with_2d_quantization=True, **usage), blocks.KINDS["fp4-squares"]),
}
RECIPES = {
    "delayed": DELAYED,
    "current": CURRENT,
    "block": ng.recipe.Float8BlockScaling(),
    "mxfp8": ng.recipe.MXFP8BlockScaling(),
    "nvfp4": ng.recipe.NVFP4BlockScaling(disable_stochastic_rounding=True),
}
WEIGHT_KINDS = {"delayed": None, "current": None, "block": blocks.SQUARES, "mxfp8": blocks.MX}
WEIGHT_KINDS["nvfp4"] = blocks.KINDS["fp4-squares"]


def rounded(x, kind, columnwise=False):
    """In float64."""
    matrix = x.detach().cpu().reshape(-1, x.shape[-1])
    if kind is None:
        scale = fp8.current_scale(fp8.amax_of(matrix), E4M3)
        return (fp8.decode(fp8.encode(matrix, scale, E4M3)).double() / float(scale)).view(x.shape)
    values = blocks.quantized(matrix, kind, columnwise).values()
    return (values[:, : len(matrix)].T if columnwise else values[:, : x.shape[-1]]).reshape(x.shape)


def assert_holds(actual, expected):
    """Up to the FP32 roundings of dequantizing, which are far finer than any code."""
    values = actual.dequantize(dtype=torch.float32) if isinstance(actual, ng.QuantizedTensor) else actual
    torch.testing.assert_close(values.detach().cpu().double(), expected.cpu().double(), rtol=4e-7, atol=0)


def bytes_of(tensor):
    """All the memory that a quantized tensor keeps alive."""
    return sum(getattr(tensor, name).untyped_storage().nbytes() for name in tensor.__tensor_flatten__()[0])
