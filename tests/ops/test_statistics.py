"""ng_statistics against float64, on codes that NumPy has made."""

import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import scipy.linalg
import torch

from support import blocks, fp8, grouped
from support.c_api import NVFP4, ApiError, Operand, StatisticsOptions, invoke, stream_of
from support.layouts import LAYOUTS, laid_out, normal, state
from support.statistics import FIELDS, assert_fields, block_ratio, of_codes, of_values

KINDS = {name: blocks.KINDS[name] for name in ("runs-e5m2-any-scale", "squares", "mx", "fp4", "fp4-hadamard")}
HADAMARD = torch.from_numpy(blocks.SIGNS[:, None] * scipy.linalg.hadamard(16) / 4)


def empty_records(groups=1):
    return state(torch.zeros(groups, len(FIELDS), dtype=torch.float64))


def measure(ng, x, count=1, **options):
    records = empty_records(count)
    ng.statistics(x, StatisticsOptions(**options), records)
    return records


def spread(rows, cols):
    """Some of its elements are zero, and some so small that they underflow in any format."""
    x = blocks.uneven(rows, cols)
    return x * torch.tensor([1, 1, 1, 0, 2.0**-40, 1, 1])[torch.randint(7, x.shape)].to(x.dtype)


def lines_of(x, kind, columnwise):
    """The values that the codes of one orientation are for."""
    lines = (x.T if columnwise else x).double()
    if not (columnwise and getattr(kind, "hadamard", False)):
        return lines
    strips = torch.nn.functional.pad(lines, (0, -len(x) % 16)).unflatten(1, (-1, 16))
    return (strips @ HADAMARD).flatten(1)


def test_the_header_numbers_the_fields():
    header = (Path(__file__).parents[2] / "include" / "narrowgauge" / "statistics.h").read_text()
    numbered = {int(number): name.lower() for name, number in re.findall(r"NG_STAT_(\w+) = (\d+)", header)}
    assert numbered == dict(enumerate(FIELDS))


@pytest.mark.parametrize(
    ("layout", "dtype"), list(zip(LAYOUTS, [torch.bfloat16, torch.float32, torch.half] * 2, strict=False))
)
def test_values_and_blocks(ng, layout, dtype):
    x = spread(131, 150).to(dtype)
    for rows, cols in ((1, 32), (48, 1), (100, 100)):
        (record,) = measure(ng, laid_out(x, layout), block_rows=rows, block_cols=cols)
        assert_fields(record, of_values(x) | {"tensors": 1, "underflows": 0, "block_ratio": block_ratio(x, rows, cols)})


def test_calls_add_up_and_squares_have_the_range_of_fp64(ng):
    parts = [normal(2, 3, 40, scale=1e-30), normal(0, 40), normal(40, scale=1e-25)]
    records = empty_records()
    records[0, 1:] = math.nan  # No tensor has been counted, so the record is empty.
    for part in parts:
        ng.statistics(part, None, records)
    assert_fields(records[0], of_values(torch.cat([part.flatten() for part in parts])) | {"tensors": 3})
    assert_fields(measure(ng, normal(5, 7, scale=1e30).abs())[0], {"nonfinite": 0, "elements": 35})
    assert_fields(measure(ng, normal(4, 0))[0], {"tensors": 1, "elements": 0, "min": math.inf, "max": -math.inf})


def test_nan_reaches_the_sums_and_not_the_extremes(ng):
    x = torch.tensor([[1.0, math.nan, -3.0, math.inf, 0.0]])
    expected = {"nonfinite": 2, "zeros": 1, "min": -3, "max": math.inf, "least_magnitude": 1, "sum_squares": math.nan}
    assert_fields(measure(ng, x)[0], expected)


@pytest.mark.parametrize("columnwise", [False, True])
@pytest.mark.parametrize("dtype", fp8.FORMATS)
def test_known_shares_underflow_and_saturate(ng, dtype, columnwise):
    largest, scale = float(fp8.LARGEST[dtype]), 0.25
    # A tenth underflow and a twentieth saturate. Zeros, and values at the limit itself, do neither.
    pattern = [2.0**-20, -(2.0**-20), -1.01 * largest / scale, largest / scale, 0.0, *[3.3] * 15]
    x = torch.tensor(pattern).repeat(140)[torch.randperm(2800)].view(140, 20)
    codes = fp8.encode(x.T.contiguous() if columnwise else x, scale, dtype)
    operand = Operand(data=codes, scale_inv=torch.tensor([1 / scale]))
    (record,) = measure(ng, x, codes=operand, columnwise=int(columnwise))
    expected = of_codes(x.T if columnwise else x, codes.double() / scale) | {"min_scale": 4, "max_scale": 4}
    assert_fields(record, expected | {"elements": 2800, "underflows": 280, "saturations": 140})


@pytest.mark.parametrize("columnwise", [False, True])
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_block_formats(ng, kind, columnwise):
    x = spread(137, 170)
    codes = blocks.quantized(x, kind, columnwise)
    transformed = columnwise and kind.hadamard
    (record,) = measure(ng, x, codes=codes.operand(), columnwise=int(columnwise), hadamard=int(transformed))

    lines = lines_of(x, kind, columnwise)
    ones = torch.full_like(codes.data, 0x22) if kind.scaling == NVFP4 else torch.ones(codes.data.shape).to(kind.dtype)
    scales, coded = (c.values()[:, : lines.shape[1]] for c in (replace(codes, data=ones), codes))
    largest = 6 if kind.scaling == NVFP4 else float(fp8.LARGEST[kind.dtype])
    expected = of_codes(lines, coded) | {"min_scale": scales.min().item(), "max_scale": scales.max().item()}
    expected["saturations"] = ((lines.abs() > largest * scales * (1 + 2**-20)) & (coded != 0)).sum().item()
    assert expected["underflows"] > 0
    assert (expected["saturations"] > 0) == (kind.scaling == NVFP4)  # Only its scales are ever rounded down.
    if transformed:  # The transform is in FP32, where a sum may be exactly zero.
        assert_fields(record, expected | {"elements": lines.numel(), "sum_squares": of_values(x)["sum_squares"]}, 2e-3)
    else:
        assert_fields(record, expected | of_values(x))


@pytest.mark.parametrize("columnwise", [False, True])
@pytest.mark.parametrize("kind", [fp8.E4M3, blocks.SQUARES, blocks.FP4], ids=["current", "squares", "fp4"])
def test_each_group_has_a_record(ng, kind, columnwise):
    split = grouped.Split([5, 0, 140, 30])
    x = spread(split.rows, 40)
    codes = grouped.GroupedCodes(kind, split, 40, columnwise)
    values = codes.fill(x)
    options = {"groups": split.struct(), "codes": codes.operand().members["values"], "columnwise": int(columnwise)}
    records = measure(ng, x, split.count, block_rows=7, block_cols=3, **options)
    for record, part, coded in zip(records, split.parts(x), values, strict=True):
        lines = lines_of(part, kind, columnwise)
        expected = of_values(part) | of_codes(lines, coded[:, : lines.shape[1]]) | {"tensors": 1}
        assert_fields(record, expected | ({"block_ratio": block_ratio(part, 7, 3)} if len(part) else {}))


def test_wide_values_can_stand_for_codes(ng):
    x = normal(9, 33)
    (record,) = measure(ng, x, codes=Operand(data=x.round().bfloat16()))
    assert_fields(record, of_codes(x, x.round().double()) | {"saturations": 0, "max_scale": -math.inf})


@pytest.mark.gpu
def test_many_tiles_give_the_same_bits_every_time():
    x = torch.randn(4099, 2051, device="cuda", dtype=torch.bfloat16)
    records = torch.zeros(3, 1, len(FIELDS), dtype=torch.float64, device="cuda")
    for record in records:
        invoke("statistics", x, None, record, stream_of("cuda"))
    assert (records == records[0]).all()
    wide = x.double()
    assert_fields(records[0, 0], {"sum_squares": wide.square().sum().item(), "max": wide.max().item()})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_rows": 4}, "block_rows is 4 and block_cols 0. Pass two sizes from 1 to 32768"),
        ({"columnwise": 1}, "options.codes is NULL. Pass the codes"),
        ({"codes": Operand(data=normal(8, 4))}, r"codes has shape \[8, 4\].* Pass a tensor of shape \[4, 8\]"),
        ({"codes": Operand(data=normal(4, 8).to(fp8.E4M3))}, "codes' scale_inv"),
        ({"codes": Operand(data=normal(4, 8)), "hadamard": 1}, "only NVFP4's columnwise codes are transformed"),
        ({"groups": grouped.even(1, 5).struct()}, r"x has shape \[4, 8\], but groups.rows is 5"),
        ({"groups": grouped.even(2, 2).struct()}, r"records has shape \[1, 16\]"),
    ],
)
def test_bad_input(ng, options, message):
    with pytest.raises(ApiError, match=f"^ng_statistics: .*{message}"):
        measure(ng, normal(4, 8), **options)
