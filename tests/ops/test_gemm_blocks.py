"""Products of block-scaled operands, against float64 on the same codes."""

from dataclasses import replace

import pytest
import torch

from support import blocks, fp8
from support.block_products import PAIRS, check, quantized_pair
from support.blocks import FP4, FP4_GRADIENT, MX, RUNS, uneven
from support.bounds import WIDE, U, assert_within
from support.c_api import ApiError, Operand
from support.layouts import blank, laid_out, normal, state

every_pair = pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)


@every_pair
@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_every_pair_with_every_term(ng, pair, dtype):
    a, b = quantized_pair(pair, 136, 264, 288)
    bias, addend = normal(264, dtype=dtype), normal(136, 264, dtype=dtype)
    check(ng, a, b, blank([136, 264], dtype))
    check(ng, a, b, blank([136, 264], dtype), bias, addend)
    out = state(addend)
    check(ng, a, b, out, addend=out)


@every_pair
def test_empty_thin_and_ragged_products(ng, pair):
    for m, n, k in [(0, 8, 16), (8, 8, 0), (1, 1, 1), (8, 8, 16), (7, 16, 32), (16, 12, 144), (130, 131, 133)]:
        check(ng, *quantized_pair(pair, m, n, k), blank([m, n], torch.bfloat16), normal(n, dtype=torch.bfloat16))


@pytest.mark.parametrize("name", ["runs-squares", "mx", "fp4"])
@pytest.mark.parametrize("layout", ["transposed", "unaligned", "pitched"])
def test_layouts_of_codes_and_scales(ng, name, layout):
    a, b = quantized_pair(PAIRS[name], 40, 136, 288)
    operands = [x.operand(data=laid_out(x.data, layout), scale_inv=laid_out(x.scale_inv, layout)) for x in (a, b)]
    check(ng, a, b, blank([40, 136], torch.bfloat16, layout), operands=operands)
    operands = [x.operand(scale_inv=laid_out(x.scale_inv, layout)) for x in (a, b)]
    check(ng, a, b, blank([40, 136], torch.bfloat16), operands=operands)


def test_one_scale_beside_blocks(ng):
    a, b, out = blocks.quantized(uneven(24, 64), MX), fp8.encode(normal(40, 64), 1, fp8.E4M3), blank([24, 40])
    ng.gemm(a.operand(), Operand(data=b, scale_inv=torch.tensor([0.5])), None, out)
    assert_within(out, a.values() @ b.double().T / 2, 66 * U * a.values().abs() @ b.double().abs().T)


@pytest.mark.parametrize("kind", [RUNS, MX, FP4, FP4_GRADIENT], ids=["runs", "mx", "fp4", "fp4-gradient"])
def test_a_weight_gradient_from_padded_columnwise_codes(ng, kind):
    """The transform cancels, also where a ragged edge spreads it into the padding."""
    gradient, x = normal(37, 24, dtype=torch.bfloat16), normal(37, 40, dtype=torch.bfloat16)
    a = blocks.quantize(ng, gradient, kind, padded=True)[1]
    b = blocks.quantize(ng, x, replace(kind, noise=None), padded=True)[1]
    out, exact = blank([24, 40]), gradient.double().T @ x.double()
    check(ng, a, b, out)
    assert (out - exact).norm() / exact.norm() < (0.05 if kind in (RUNS, MX) else 0.2)


def test_bad_operands(ng):
    a, b = quantized_pair((FP4, FP4), 8, 8, 32)
    with pytest.raises(ApiError, match=r"a has shape \[8, 32\] and b \[8, 48\]"):
        ng.gemm(a.operand(), blocks.quantized(normal(8, 48), FP4).operand(), None, blank([8, 8]))
    with pytest.raises(ApiError, match="b has dtype float32"):
        ng.gemm(a.operand(), Operand(data=normal(8, 32)), None, blank([8, 8]))
    with pytest.raises(ApiError, match="b has dtype uint8"):
        ng.gemm(Operand(data=normal(8, 32)), b.operand(), None, blank([8, 8]))
