"""Grouped products against float64 on the same codes. Whatever belongs to no group is NaN in the operands."""

import math

import pytest
import torch

from support import fp8
from support.blocks import RUNS
from support.bounds import assert_same_bits, assert_within, rounded
from support.c_api import Api, ApiError, GroupedGemmOptions, GroupedOperand, Operand, PerGroup
from support.grouped import Split, even, on_host
from support.grouped_products import BF16, FP32, RECIPES, check_by_rows, check_over_rows, operand_of, product
from support.layouts import blank, laid_out, normal

SIZES = [0, 300, 1, 0, 128, 70, 0]
every_recipe = pytest.mark.parametrize("recipe", RECIPES)
main_recipes = pytest.mark.parametrize("recipe", ["bf16", "e4m3", "block"])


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


@pytest.mark.parametrize("recipe", ["block", "block-any-scale"])
def test_scales_of_a_sum_that_goes_round_the_stages_twice(ng, recipe):
    check_by_rows(ng, recipe, Split([130, 70]), 264, 1168)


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
