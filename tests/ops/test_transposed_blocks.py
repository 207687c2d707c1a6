"""A matrix that lies column by column is read where it is, and gives the bits of one that lies row by row."""

import pytest
import torch

from narrowgauge._specs import QuantizePass, Quantizer
from narrowgauge.torch._call import Call
from support.bounds import assert_same_bits
from support.layouts import normal

E4M3, E2M1 = "float8_e4m3fn", "float4_e2m1fn"
QUANTIZERS = {
    "runs": Quantizer("block", E4M3),
    "squares": Quantizer("block", E4M3, square=True),
    "mxfp8": Quantizer("mxfp8", E4M3),
    "nvfp4": Quantizer("nvfp4", E2M1, hadamard=True, stochastic=True),
}


def quantize(x, quantizer):
    call = Call("quantize", "x", x)
    return call.results(QuantizePass(0, quantizer, None, None, call.add("seed", torch.tensor([1, 2], device=x.device))))


@pytest.mark.parametrize("shape", [(136, 264), (131, 7)], ids=str)
@pytest.mark.parametrize("name", QUANTIZERS)
def test_codes_and_scales_do_not_depend_on_the_layout(name, shape, device):
    x = normal(*shape, dtype=torch.bfloat16).to(device)
    for actual, expected in zip(*(quantize(t, QUANTIZERS[name]) for t in (x.T.contiguous().T, x)), strict=True):
        assert_same_bits(actual, expected)
