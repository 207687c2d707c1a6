"""Grouped quantizers give each group the bits that NumPy gives it alone."""

import ctypes
import itertools

import numpy as np
import pytest
import torch

from support import blocks, fp8
from support.blocks import FP4, KINDS, MX, RUNS, SQUARES, uneven
from support.bounds import assert_same_bits
from support.c_api import DELAYED, ApiError, Groups, Output, PerGroup, Quantizer, invoke
from support.grouped import Split, even, on_host, padded_to_tiles, tiles_of
from support.grouped_quantize import assert_quantizes, assert_sums, output_for
from support.layouts import blank, laid_out, normal, state

SIZES = [0, 130, 1, 0, 128, 37, 0]
EXACT_KINDS = {"e4m3": fp8.E4M3, "e5m2": fp8.E5M2} | {name: kind for name, kind in KINDS.items() if not kind.noise}


@pytest.mark.parametrize("kind", EXACT_KINDS.values(), ids=EXACT_KINDS)
def test_each_group_is_quantized_as_if_alone(ng, kind):
    split = Split(SIZES)
    x, sums = uneven(split.rows, 144), blank([split.count, 144])
    output, *codes = output_for(kind, split, 144, column_sums=sums)
    ng.grouped_quantize(x, split.struct(), output)
    assert_quantizes(x, *codes)
    assert_sums(x, split, sums)


@pytest.mark.parametrize("kind", [fp8.E4M3, SQUARES, FP4], ids=["e4m3", "squares", "fp4"])
def test_odd_widths_layouts_and_empty_matrices(ng, kind):
    for sizes, cols, layout in [([3, 129], 131, "transposed"), ([5, 0, 2], 7, "unaligned"), ([0, 0], 16, "dense")]:
        split = Split(sizes, counts=torch.tensor(sizes, dtype=torch.int32))
        x, plain = laid_out(uneven(split.rows, cols), layout), blank([split.rows, cols], torch.bfloat16, layout)
        output, *codes = output_for(kind, split, cols, layout, plain=plain)
        ng.grouped_quantize(x, split.struct(), output)
        assert_quantizes(x, *codes)
        assert_same_bits(plain, x)


def test_delayed_scaling_has_a_scale_and_an_amax_for_each_group(ng):
    split = Split(SIZES, counts=on_host(SIZES))
    x, scales = uneven(split.rows, 48), laid_out(torch.rand(split.count) * 50 + 1, "strided")
    before = torch.tensor([0, 0, 1e3, 2, 0, 0, 0])
    amax = state(before, "strided")
    output, rowwise, columnwise = output_for(
        fp8.E4M3, split, 48, quantizer=Quantizer(scaling=DELAYED, scale=scales, amax=amax)
    )
    ng.bitwise.grouped_quantize(x, split.struct(), output)
    assert_same_bits(rowwise.scale_inv, 1 / scales)
    for index, part in enumerate(split.parts(x)):
        assert amax[index] == max(before[index], fp8.amax_of(part))
        codes = fp8.encode(padded_to_tiles(part), scales[index], fp8.E4M3)
        assert_same_bits(rowwise.group(index).data, codes[: len(part)])
        assert_same_bits(columnwise.group(index).data, codes.T)


def test_stochastic_rounding_is_unbiased_and_differs_between_groups(ng):
    split, kind = Split([70] * 16), blocks.Kind(FP4.scaling, noise=(3, 4))
    part = normal(70, 32, dtype=torch.bfloat16)
    output, *orientations = output_for(kind, split, 32)
    ng.bitwise.grouped_quantize(part.repeat(16, 1), split.struct(), output)
    for codes in orientations:
        values = torch.stack([codes.group(index).values() for index in range(16)])
        errors = (values[..., :70].mT if codes.columnwise else values) - part
        # Sixteen independent errors average to a quarter of one.
        assert errors.mean(0).norm() < 0.35 * errors[0].norm()


@pytest.mark.parametrize("kind", [fp8.E4M3, SQUARES, MX], ids=["e4m3", "squares", "mx"])
def test_weights_that_lie_apart_or_are_stacked(ng, kind):
    split, x = even(3, 136), uneven(3 * 136, 144)
    parts = [part.clone() for part in split.parts(x)]
    mixed = [laid_out(part, layout) for part, layout in zip(parts, ["pitched", "transposed", "dense"], strict=True)]
    for weights in PerGroup(parts=parts), PerGroup(parts=mixed), PerGroup(stacked=x.view(3, 136, 144)):
        output, *codes = output_for(kind, split, 144)
        ng.grouped_quantize_matrices(weights, split.struct(), output)
        assert_quantizes(x, *codes)


@pytest.mark.parametrize("on_the_host", [False, True])
def test_more_groups_than_a_block_has_threads(ng, on_the_host):
    sizes = np.random.default_rng(0).choice([0, 0, 0, 0, 0, 0, 0, 1, 3], 1100).tolist()
    split = Split(sizes, counts=on_host(sizes) if on_the_host else None)
    x, sums = uneven(split.rows, 8), blank([split.count, 8])
    ng.grouped_quantize(x, split.struct(), Output(column_sums=sums))
    assert_sums(x, split, sums)


def test_the_tiles_are_the_most_that_any_counts_need():
    for count, rows in [(1, 0), (1, 128), (1, 129), (3, 2), (3, 130), (3, 131), (2, 400)]:
        splits = (cuts for cuts in itertools.product(range(rows + 1), repeat=count - 1) if sum(cuts) <= rows)
        most = max(sum(map(tiles_of, (*cuts, rows - sum(cuts)))) for cuts in splits)
        tiles = (ctypes.c_int64 * 1)()
        invoke("group_tiles", Groups(count=count, rows=rows, counts=torch.zeros(count, dtype=torch.int32)), tiles)
        assert tiles[0] == most == Split([rows] + [0] * (count - 1)).tiles


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("kind", [fp8.E4M3, RUNS], ids=["e4m3", "runs"])
def test_a_gpu_cuts_hostile_counts_to_fit(ng, kind):
    for counts, sizes in [
        ([-5, 2**62, 2**62, 7], [0, 200, 0, 0]),
        ([150, -(2**63), 60, 1], [150, 0, 50, 0]),
        ([1, 2, 0, 3],) * 2,
    ]:
        split, x = Split(sizes, 200, torch.tensor(counts)), uneven(200, 144)
        output, *codes = output_for(kind, split, 144, column_sums=blank([4, 144]))
        ng.grouped_quantize(x, split.struct(), output)
        assert_quantizes(x, *codes)


def test_the_cpu_refuses_a_tensor_of_wrong_counts():
    with pytest.raises(ApiError, match=r"groups.counts adds up to 5, but there are 4 rows"):
        invoke("grouped_quantize", normal(4, 8), Split([2, 3], 4).struct(), Output(column_sums=blank([2, 8])), None)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"host_counts": on_host([1, 2])}, r"groups.host_counts adds up to 3, but there are 4 rows"),
        ({"host_counts": on_host([-1, 5])}, r"groups.host_counts\[0\] is -1, but there are 4 rows"),
        ({"host_counts": on_host([2, 2]), "counts": torch.tensor([2, 2])}, "both host_counts and counts"),
        ({"counts": torch.tensor([2.0, 2.0])}, "groups.counts has dtype float32. Convert it to int32 or int64"),
        ({"counts": torch.tensor([4])}, r"groups.counts has shape \[1\]"),
        ({"count": 3}, "4 rows, which 3 groups cannot share equally"),
        ({"count": 0}, "groups has count 0"),
        ({"rows": 6}, r"x has shape \[4, 8\], but groups.rows is 6"),
        ({"rows": 2**32}, "Split the call"),
    ],
)
def test_bad_groups(ng, groups, message):
    with pytest.raises(ApiError, match=message):
        ng.grouped_quantize(normal(4, 8), Groups(**{"count": 2, "rows": 4} | groups), Output(column_sums=blank([2, 8])))


def test_bad_tensors(ng):
    split, x = even(2, 4), normal(8, 16)
    for member, tensor, message in [
        ("scale_inv", blank([1]), r"y.scale_inv has shape \[1\]"),
        ("columnwise", blank([16, 8], fp8.E4M3), r"y.columnwise has shape \[16, 8\].*\[16, 256\]"),
        ("columnwise", blank([16, 256], fp8.E4M3, "unaligned"), "align them to 16"),
    ]:
        output = output_for(fp8.E4M3, split, 16)[0]
        output.members[member] = tensor
        with pytest.raises(ApiError, match=message):
            ng.grouped_quantize(x, split.struct(), output)
    with pytest.raises(ApiError, match=r"x\[1\] has shape \[3, 16\]"):
        ng.grouped_quantize_matrices(PerGroup(parts=[x[:4], x[5:]]), split.struct(), output)
    with pytest.raises(ApiError, match="x has neither `stacked` nor `parts`"):
        ng.grouped_quantize_matrices(PerGroup(), split.struct(), output)
