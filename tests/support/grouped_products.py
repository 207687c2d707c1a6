"""Checks of grouped products. Whatever belongs to no group is NaN in the operands."""

import math
from dataclasses import replace

import torch

from support import fp8
from support.blocks import FP4, KINDS, MX, RUNS, SQUARES, Kind, uneven
from support.bounds import WIDE, U, assert_within, rounded
from support.c_api import BLOCK, GroupedGemmOptions, GroupedOperand, Operand, PerGroup
from support.grouped import GroupedCodes, even
from support.layouts import blank, laid_out, normal, state

FP32, FP16, BF16 = WIDE
# The kinds of the rows and of the weights, and the results' dtype.
RECIPES = {
    "bf16": (BF16, BF16, BF16),
    "fp16": (FP16, FP16, FP16),
    "fp32": (FP32, FP32, FP32),
    "e4m3": (fp8.E4M3, fp8.E4M3, BF16),
    "hybrid": (fp8.E5M2, fp8.E4M3, FP32),
    "e5m2": (fp8.E5M2, fp8.E5M2, FP16),
    "block": (RUNS, SQUARES, BF16),
    "block-any-scale": (Kind(BLOCK, fp8.E5M2, square=True), Kind(BLOCK), FP32),
    "mx": (MX, MX, BF16),
    "fp4": (FP4, KINDS["fp4-squares"], BF16),
}


def operand_of(kind, split, cols, columnwise, layout="pitched"):
    """Random rows as an operand, and each group's values with the sum along their rows."""
    matrix = uneven(split.rows, cols, kind if kind in WIDE else BF16) / 8
    if kind not in WIDE:
        codes = GroupedCodes(kind, split, cols, columnwise, layout)
        return codes.operand(), codes.fill(matrix)
    matrix[sum(split.sizes) :] = math.nan
    data = laid_out(matrix, layout)
    values = Operand(data=data.T if columnwise else data)
    parts = [part.T if columnwise else part for part in split.parts(matrix.double())]
    return GroupedOperand(groups=split.struct(), values=values, columnwise=int(columnwise)), parts


def product(ng, kind, a, b, fast=False):
    """a * b^T, and the bound on its error before it is rounded."""
    length = min(a.shape[1], b.shape[1])
    a, b = a[:, :length], b[:, :length]
    # Hopper's FP8 tensor cores truncate each term to about 14 bits of the largest. They sum 128 elements so, or all
    # of them if accumulation is fast.
    narrow = ng.device == "cuda" and (kind in fp8.FORMATS or (isinstance(kind, Kind) and kind.scaling == BLOCK))
    relative = 2.0**-10 * (max(1, length / 128) if fast else 1) if narrow else (length + 4) * U
    return a @ b.T, relative * (a.abs() @ b.abs().T)


def check_by_rows(ng, recipe, split, n, k, columnwise=False, bias=None, layout="pitched", fast=False):
    kind, weight_kind, dtype = RECIPES[recipe]
    a, rows = operand_of(kind, split, k, False, layout)
    weights = even(split.count, k if columnwise else n)
    b, matrices = operand_of(weight_kind, weights, n if columnwise else k, columnwise, layout)
    biases = normal(split.count, n, dtype=dtype) if bias else torch.zeros(split.count, n)
    given = {"parts": [row.clone() for row in biases]} if bias == "apart" else {"stacked": biases}
    out = blank([split.rows, n], dtype, layout)
    ng.grouped_gemm(a, b, GroupedGemmOptions(bias=bias and PerGroup(**given), fast_accumulation=int(fast)), out)
    for index, actual in enumerate(split.parts(out)):
        exact, error = product(ng, kind, rows[index], matrices[index], fast)
        exact, error = exact + biases[index], error + 2 * U * biases[index].double().abs()
        assert_within(actual, exact, rounded(exact, error, dtype), f"group {index}")
    assert (out[sum(split.sizes) :] == 0).all()
    return out


def check_over_rows(ng, recipe, split, m, n, dtype=None, accumulate=False, apart=None, layout="pitched"):
    """`apart` gives each result's layout, or None for one that is skipped."""
    kind, other_kind, usual_dtype = RECIPES[recipe]
    dtype = dtype or usual_dtype
    if recipe == "block":
        other_kind = kind
    elif recipe == "fp4":
        kind = other_kind = replace(kind, hadamard=True)
    (a, left), (b, right) = operand_of(kind, split, m, True, layout), operand_of(other_kind, split, n, True, layout)
    before = normal(split.count, m, n, dtype=dtype)
    outs = (
        [own and state(values, own) for values, own in zip(before, apart, strict=True)]
        if apart
        else state(before, layout)
    )
    out = PerGroup(parts=outs) if apart else PerGroup(stacked=outs)
    ng.grouped_gemm_over_rows(a, b, GroupedGemmOptions(accumulate=int(accumulate)), out)
    for index, actual in enumerate(outs):
        if actual is None:
            continue
        exact, error = product(ng, kind, left[index], right[index])
        if accumulate:
            exact, error = exact + before[index], rounded(exact, error, dtype)
        assert_within(actual, exact, rounded(exact, error, dtype), f"group {index}")
    return outs
