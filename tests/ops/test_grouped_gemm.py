"""Grouped products against float64 on the same codes. Whatever belongs to no group is NaN in the operands."""

import math
from dataclasses import replace

import pytest
import torch

from support import fp8
from support.blocks import FP4, KINDS, MX, RUNS, SQUARES, Kind, uneven
from support.bounds import WIDE, U, assert_same_bits, assert_within, rounded
from support.c_api import BLOCK, Api, ApiError, GroupedGemmOptions, GroupedOperand, Operand, PerGroup
from support.grouped import GroupedCodes, Split, even, on_host
from support.layouts import blank, laid_out, normal, state

FP32, FP16, BF16 = WIDE
SIZES = [0, 300, 1, 0, 128, 70, 0]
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
every_recipe = pytest.mark.parametrize("recipe", RECIPES)
main_recipes = pytest.mark.parametrize("recipe", ["bf16", "e4m3", "block"])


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


@every_recipe
def test_forward_with_bias(ng, recipe):
    check_by_rows(ng, recipe, Split(SIZES), 264, 272, bias="stacked")


@every_recipe
def test_input_gradient(ng, recipe):
    check_by_rows(ng, recipe, Split(SIZES, counts=on_host(SIZES)), 272, 136, columnwise=True)


@every_recipe
def test_weight_gradient(ng, recipe):
    check_over_rows(ng, recipe, Split(SIZES), 136, 264)


@pytest.mark.parametrize("recipe", ["e4m3", "hybrid"])
def test_fast_accumulation(ng, recipe):
    check_by_rows(ng, recipe, Split(SIZES), 264, 656, bias="apart", fast=True)


@main_recipes
def test_accumulation_into_separate_gradients(ng, recipe):
    split = Split([130, 0, 5, 64])
    check_over_rows(ng, recipe, split, 72, 40, FP32, accumulate=True, apart=["dense", "dense", None, "dense"])
    check_over_rows(ng, recipe, split, 72, 40, FP32, accumulate=True, apart=["dense", "pitched", "transposed", None])
    check_over_rows(ng, recipe, split, 72, 40, accumulate=True)


@pytest.mark.parametrize("columnwise", [False, True])
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_wide_weights_that_lie_apart(ng, columnwise, layout):
    split, out = Split([130, 0, 40]), blank([170, 72], BF16)
    a, rows = operand_of(BF16, split, 136, False)
    weights = [laid_out(normal(*([136, 72] if columnwise else [72, 136]), dtype=BF16), layout) for _ in range(3)]
    groups = even(3, len(weights[0])).struct()
    ng.grouped_gemm(
        a, GroupedOperand(groups=groups, matrices=PerGroup(parts=weights), columnwise=int(columnwise)), None, out
    )
    for actual, part, weight in zip(split.parts(out), rows, weights, strict=True):
        exact, error = product(ng, BF16, part, (weight.T if columnwise else weight).double())
        assert_within(actual, exact, rounded(exact, error, BF16))


@main_recipes
@pytest.mark.parametrize("layout", ["dense", "unaligned", "transposed", "strided"])
def test_odd_shapes_in_any_layout(ng, recipe, layout):
    split = Split([3, 0, 130])
    check_by_rows(ng, recipe, split, 13, 131, bias="apart", layout=layout)
    check_by_rows(ng, recipe, split, 130, 7, columnwise=True, layout=layout)
    check_over_rows(ng, recipe, split, 131, 5, accumulate=True, layout=layout)


@main_recipes
def test_empty_and_thin_products(ng, recipe):
    for sizes, n, k in [([0, 0], 16, 16), ([2, 1], 0, 16), ([2, 1], 16, 0), ([1], 1, 1), ([1, 1], 8, 16)]:
        check_by_rows(ng, recipe, Split(sizes), n, k, bias="stacked")
        check_over_rows(ng, recipe, Split(sizes), n, k)


@main_recipes
def test_even_groups_of_rows(ng, recipe):
    check_by_rows(ng, recipe, even(3, 130), 24, 32)
    check_over_rows(ng, recipe, even(3, 130), 24, 32)


def test_a_nan_stays_in_its_group(ng):
    split, x, out = Split([70, 30, 70]), normal(170, 64, dtype=BF16), blank([3, 64, 64], BF16)
    x[70:100] = math.nan
    operand = GroupedOperand(groups=split.struct(), values=Operand(data=x.T), columnwise=1)
    ng.grouped_gemm_over_rows(operand, operand, None, PerGroup(stacked=out))
    assert out.isnan().flatten(1).float().mean(1).tolist() == [0, 1, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["bf16", "fp32", "e4m3", "block"])
def test_a_gpu_cuts_hostile_counts_to_fit(recipe):
    for counts, sizes in [
        ([-5, 2**62, 2**62, 7], [0, 400, 0, 0]),
        ([350, -(2**63), 60, 1], [350, 0, 50, 0]),
        ([1, 2, 0, 3],) * 2,
        ([0] * 4,) * 2,
    ]:
        split = Split(sizes, 400, torch.tensor(counts))
        check_by_rows(Api("cuda"), recipe, split, 264, 144, bias="stacked")
        check_over_rows(Api("cuda"), recipe, split, 136, 72)


@pytest.mark.gpu
@pytest.mark.unsanitized
@main_recipes
def test_many_tiles_to_a_block_repeat_bit_for_bit(recipe):
    """Past 32 tiles a block, Hopper's kernel looks up a second batch of them."""
    results = []
    for _ in range(2):
        torch.manual_seed(0)
        by_rows = check_by_rows(Api("cuda"), recipe, Split([2500, 0, 77, 1100, 129]), 1544, 656)
        results.append((by_rows, check_over_rows(Api("cuda"), recipe, Split([300, 0, 77]), 2184, 1288)))
    for first, second in zip(*results, strict=True):
        assert_same_bits(first, second)
    check_over_rows(Api("cuda"), recipe, Split([0, 0, 0, 0, 0, 0, 0, 0, 0, 5] * 230), 8, 16)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["bf16", "e4m3", "block", "fp4"])
def test_lesser_gpus(lesser_gpu, recipe):
    check_by_rows(Api("cuda"), recipe, Split(SIZES), 264, 272, bias="stacked")
    check_by_rows(Api("cuda"), recipe, Split(SIZES), 272, 136, columnwise=True)
    check_over_rows(Api("cuda"), recipe, Split(SIZES), 136, 264, FP32, accumulate=True)


def test_bad_operands(ng):
    split, out = Split([3, 5]), blank([8, 16], BF16)
    a, b = operand_of(fp8.E4M3, split, 32, False)[0], operand_of(fp8.E4M3, even(2, 16), 32, False)[0]
    for operands, message in [
        (
            (a, operand_of(fp8.E4M3, even(2, 16), 48, False)[0]),
            "a's rows have 32 elements, but b's matrices sum over 48",
        ),
        ((a, operand_of(fp8.E4M3, even(3, 16), 32, False)[0]), "a has 2 groups and b 3"),
        ((a, operand_of(RUNS, even(2, 16), 32, False)[0]), "a and b have different scalings"),
        (
            (a, operand_of(fp8.E4M3, even(2, 8), 32, False)[0]),
            r"out has shape \[8, 16\]. Pass a tensor of shape \[8, 8\]",
        ),
        ((a, a), "b.groups has counts"),
        ((operand_of(fp8.E4M3, split, 32, True)[0], b), "a.columnwise is 1"),
    ]:
        with pytest.raises(ApiError, match=message):
            ng.grouped_gemm(*operands, None, out)
    with pytest.raises(ApiError, match=r"bias\[1\] has shape \[15\]"):
        ng.grouped_gemm(a, b, GroupedGemmOptions(bias=PerGroup(parts=[normal(16), normal(15)])), out)
    with pytest.raises(ApiError, match=r"options\.accumulate is 1, but it is only for ng_grouped_gemm_over_rows"):
        ng.grouped_gemm(a, b, GroupedGemmOptions(accumulate=1), out)
    a.members["values"].members["scale_inv"] = torch.ones(1)
    with pytest.raises(ApiError, match=r"a's scale_inv has shape \[1\]"):
        ng.grouped_gemm(a, b, None, out)


def test_bad_operands_over_rows(ng):
    split, out = Split([3, 5]), PerGroup(stacked=blank([2, 16, 16]))
    a = operand_of(BF16, split, 16, True)[0]
    with pytest.raises(ApiError, match=r"a\.groups and b\.groups differ"):
        ng.grouped_gemm_over_rows(a, operand_of(BF16, Split([4, 4]), 16, True)[0], None, out)
    with pytest.raises(ApiError, match=r"b\.columnwise is 0"):
        ng.grouped_gemm_over_rows(a, operand_of(BF16, split, 16, False)[0], None, out)
    with pytest.raises(ApiError, match=r"out has shape \[2, 16, 16\]"):
        ng.grouped_gemm_over_rows(a, operand_of(BF16, split, 8, True)[0], None, out)
    with pytest.raises(ApiError, match=r"options\.bias is set"):
        ng.grouped_gemm_over_rows(a, a, GroupedGemmOptions(bias=out), out)
