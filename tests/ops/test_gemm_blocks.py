"""Products of block-scaled operands, against float64 on the same codes."""

from dataclasses import replace

import pytest
import torch

from support import blocks, fp8
from support.blocks import FP4, FP4_GRADIENT, KINDS, MX, RUNS, SQUARES, Kind, uneven
from support.bounds import WIDE, U, assert_within, rounded
from support.c_api import BLOCK, ApiError, GemmOptions, Operand
from support.layouts import blank, laid_out, normal, state

ANY_SCALE = Kind(BLOCK)
PAIRS = {
    "runs-squares": (RUNS, SQUARES),
    "squares-runs": (SQUARES, RUNS),
    "runs-runs": (RUNS, RUNS),
    "squares-squares": (SQUARES, SQUARES),
    "e5m2-any-scale": (KINDS["runs-e5m2-any-scale"], replace(ANY_SCALE, square=True)),
    "e5m2-twice": (KINDS["runs-e5m2-any-scale"],) * 2,
    "mx": (KINDS["mx-e5m2"], MX),
    "fp4": (FP4, KINDS["fp4-squares"]),
    "mx-runs": (MX, RUNS),
    "fp4-mx": (FP4, MX),
}
every_pair = pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)


def check(ng, a, b, out, bias=None, addend=None, operands=None):
    length = min(a.values().shape[1], b.values().shape[1])
    left, right = a.values()[:, :length], b.values()[:, :length]
    exact, magnitude = left @ right.T, left.abs() @ right.abs().T
    # Hopper's FP8 tensor cores keep about 14 bits of a block's sum.
    on_hopper = ng.device == "cuda" and a.kind.scaling == b.kind.scaling == BLOCK
    error = (2.0**-11 if on_hopper else (length + 4) * U) * magnitude
    terms = [term.double() for term in (addend, bias) if term is not None]
    # Some of cuBLASLt's kernels round before they add the bias, or add to `out` in place.
    if ng.device == "cuda" and (bias is not None or addend is out):
        error = rounded(exact + sum(terms[:-1]), error, out.dtype)
    exact, error = exact + sum(terms), error + 2 * U * sum(term.abs() for term in terms)
    ng.gemm(*(operands or (a.operand(), b.operand())), GemmOptions(bias=bias, addend=addend), out)
    assert_within(out, exact, rounded(exact, error, out.dtype))


def quantized_pair(pair, m, n, k):
    return blocks.quantized(uneven(m, k), pair[0]), blocks.quantized(uneven(n, k) / 8, pair[1])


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
