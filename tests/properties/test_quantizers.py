"""The quantizers and what reads their codes, against NumPy on ml_dtypes' formats."""

import torch

from support import blocks, fp8, grouped_quantize, shards, statistics
from support.bounds import U, assert_same_bits, assert_within, rounded
from support.c_api import NVFP4, Operand, PerGroup, StatisticsOptions
from support.cases import for_all
from support.grouped import Split, even
from support.layouts import blank, normal, state
from support.quantize import check_quantize
from support.scale_update import check_update

GROUPED_KINDS = [*fp8.FORMATS, *(kind for kind in blocks.KINDS.values() if not kind.noise)]


def matrix(case, most=260):
    return blocks.uneven(case.size(most), case.size(most), case.dtype())


@for_all
def test_per_tensor(case):
    x, dtype = normal(*case.leading(), case.size(260), dtype=case.dtype()), case.pick(fp8.FORMATS)
    codes, scale = check_quantize(case.api, x, dtype, case.maybe(200.0))
    y, scale_inv = blank(x.shape, case.dtype()), torch.tensor(1 / scale)
    case.api.dequantize(Operand(data=codes.detach(), scale_inv=scale_inv), y)
    assert_same_bits(y, (fp8.decode(codes) * scale_inv).to(y.dtype))


@for_all
def test_blocks(case):
    x, kind = matrix(case), case.pick(blocks.KINDS.values())
    blocks.assert_quantizes(x, *blocks.quantize(case.api.bitwise, x, kind, padded=case.flag()))


@for_all
def test_reading_blocks(case):
    x, kind = matrix(case), case.pick([blocks.RUNS, blocks.SQUARES, blocks.MX, blocks.FP4])
    codes, y = blocks.quantized(x, kind), blank(x.shape, case.dtype())
    case.api.dequantize(codes.operand(), y)
    exact = codes.values()[:, : x.shape[1]]
    assert_within(y, exact, rounded(exact, 4 * U * exact.abs() * (kind is blocks.FP4), y.dtype))
    expected = blocks.swizzled(codes)
    case.api.swizzle_scales(codes.operand(), out := blank(expected.shape, torch.uint8))
    assert_same_bits(out, expected)


@for_all
def test_groups(case):
    split, kind = Split([case.size(130) for _ in range(case.size(4, 1))]), case.pick(GROUPED_KINDS)
    x = blocks.uneven(split.rows, case.size(140), case.dtype())
    sums = blank([split.count, x.shape[1]])
    output, *codes = grouped_quantize.output_for(kind, split, x.shape[1], column_sums=sums)
    case.api.grouped_quantize(x, split.struct(), output)
    grouped_quantize.assert_quantizes(x, *codes)
    grouped_quantize.assert_sums(x, split, sums)


@for_all
def test_matrices(case):
    split, cols, kind = even(case.size(3, 1), case.size(130)), case.size(140), case.pick(GROUPED_KINDS)
    x = blocks.uneven(split.rows, cols, case.dtype())
    stacked = x.view(split.count, split.sizes[0], cols)
    given = PerGroup(stacked=stacked) if case.flag() else PerGroup(parts=[part.clone() for part in stacked])
    output, *codes = grouped_quantize.output_for(kind, split, cols)
    case.api.grouped_quantize_matrices(given, split.struct(), output)
    grouped_quantize.assert_quantizes(x, *codes)


@for_all
def test_shards(case):
    kind = case.pick(kind for kind in blocks.KINDS.values() if not (kind.hadamard or kind.noise))
    rows, cols = case.size(140), 16 * case.size(9) if kind.scaling == NVFP4 else case.size(140)
    unit = 2 if kind.scaling == NVFP4 else 1
    cuts = sorted(unit * case.between(0, rows * cols // unit) for _ in range(2))
    shards.check(case.api, blocks.uneven(rows, cols, case.dtype()), kind, cuts, case.maybe(torch.bfloat16))


@for_all
def test_scale_update(case):
    sizes = [(case.size(1030, 1), case.size(6)) for _ in range(case.size(4, 1))]
    states = [(state(torch.rand(size[1])), state(torch.rand(size) * (torch.rand(size) < 0.7))) for size in sizes]
    check_update(case.api, states, format=case.flag(), amax_rule=case.flag(), margin=case.pick([0.0, 2.0]))


@for_all
def test_statistics(case):
    x, records = matrix(case, 140), state(torch.zeros(1, len(statistics.FIELDS), dtype=torch.float64))
    codes = case.maybe(blocks.quantized(x, case.pick([blocks.RUNS, blocks.SQUARES, blocks.MX])))
    case.api.statistics(x, StatisticsOptions(codes=codes and codes.operand()), records)
    expected = statistics.of_values(x) | (statistics.of_codes(x, codes.values()) if codes else {})
    statistics.assert_fields(records[0], expected)
