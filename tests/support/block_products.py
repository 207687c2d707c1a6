"""Checks of products of block-scaled operands, against float64 on the same codes."""

from dataclasses import replace

from support import blocks
from support.blocks import FP4, KINDS, MX, RUNS, SQUARES, Kind, uneven
from support.bounds import U, assert_within, rounded
from support.c_api import BLOCK, GemmOptions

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
