"""A matrix that lies column by column is read where it is, and gives the bits of one that lies row by row."""

import pytest
import torch

import narrowgauge.torch as ng
from support.bounds import assert_same_bits
from support.fp8 import E4M3
from support.layouts import normal

QUANTIZERS = {
    "runs": ng.Float8BlockQuantizer(E4M3, force_pow_2_scales=False, block_scaling_dim=1),
    "squares": ng.Float8BlockQuantizer(E4M3, force_pow_2_scales=False),
    "mxfp8": ng.MXFP8Quantizer(E4M3),
    "nvfp4": ng.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True, stochastic_rounding=True),
}


def quantize(x, quantizer):
    torch.manual_seed(1)
    return quantizer.quantize_impl(x)._tensors().values()


@pytest.mark.parametrize("shape", [(136, 264), (131, 7)], ids=str)
@pytest.mark.parametrize("name", QUANTIZERS)
def test_codes_and_scales_do_not_depend_on_the_layout(name, shape, device):
    x = normal(*shape, dtype=torch.bfloat16).to(device)
    for actual, expected in zip(*(quantize(t, QUANTIZERS[name]) for t in (x.T.contiguous().T, x)), strict=True):
        assert_same_bits(actual, expected)
