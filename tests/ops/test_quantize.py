"""Quantization and its inverse, bit for bit against ml_dtypes."""

import math

import pytest
import torch

from support import fp8
from support.bounds import WIDE, U, assert_same_bits, assert_within, bits, rounded
from support.c_api import CURRENT, DELAYED, ApiError, Flipped, Operand, Output, Quantizer
from support.fp8 import E4M3, E5M2, FORMATS
from support.layouts import LAYOUTS, blank, laid_out, normal, state
from support.quantize import check_quantize

# With 8 columns to a run, 16 rows to a vector of the transpose, and 128 of each to a tile.
SHAPES = [(0, 8), (5, 0), (0, 0), (1, 1), (8,), (1, 8), (7, 1), (3, 5), (128, 128), (129, 129), (129, 136)]
SHAPES += [(272, 264), (300, 387), (2, 3, 5, 24)]


def all_codes(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize("layout", ["dense", "unaligned"])
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value(ng, source, dtype, layout):
    x = laid_out(torch.arange(-(2**15), 2**15, dtype=torch.int16).view(source).reshape(256, 256), layout)
    for scale in [1.0, 0.3, 2.0**120]:
        check_quantize(ng, x, dtype, scale)


@pytest.mark.parametrize("layout", ["dense", "unaligned"])
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_float32_ties_and_their_neighbours(ng, dtype, layout):
    values = fp8.decode(all_codes(dtype))[:128].nan_to_num(nan=480.0, posinf=65536.0)
    ties = (values[:-1] + values[1:]) / 2
    near = [ties.nextafter(torch.tensor(toward)) for toward in (0.0, math.inf)]
    x = torch.stack([ties, *near, values[1:]], dim=1)
    check_quantize(ng, laid_out(torch.cat([x, -x], dim=1), layout), dtype, 1.0)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (E4M3, [0x7E, 0xFE, 0x7E, 0x7F, 0x80, 0x01, 0x00, 0x38]),
        (E5M2, [0x7B, 0xFB, 0x7B, 0x7F, 0x80, 0x18, 0x14, 0x3C]),
    ],
)
def test_known_codes(ng, dtype, expected):
    x = torch.tensor([math.inf, -math.inf, 1e30, math.nan, -0.0, 2**-9, 2**-10, 1.0625])
    codes, _ = check_quantize(ng, x, dtype, 1.0)
    assert bits(codes).tolist() == expected


@pytest.mark.parametrize("scale", [None, 37.5], ids=["current", "delayed"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(ng, shape, scale):
    for layout in ["dense", "pitched"]:
        check_quantize(ng, normal(*shape, dtype=torch.bfloat16), E4M3, scale, layout)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("source", WIDE, ids=str)
def test_current_scaling(ng, source, dtype):
    x = normal(130, 136, dtype=source)
    x[129, 135] = -9
    codes, _ = check_quantize(ng, x, dtype)
    assert fp8.decode(codes)[129, 135] == -fp8.LARGEST[dtype]


@pytest.mark.parametrize(
    ("largest", "options", "scale"),
    [
        (0.0, {}, 1.0),
        (0.0, {"amax_epsilon": 0.5}, 896.0),
        (2.0, {"amax_epsilon": 0.5}, 224.0),
        (2.0, {"power_of_two": 1}, 128.0),
        (3.5, {"power_of_two": 1}, 128.0),
        (math.inf, {}, 1.0),
        (math.nan, {}, 1.0),
        (1e-44, {}, fp8.FLOAT_MAX),
        (1e-44, {"power_of_two": 1}, 2.0**127),
        (2.0**127, {}, 448 * 2.0**-127),
    ],
)
def test_current_scale_at_the_edges(ng, largest, options, scale):
    x = torch.zeros(4, 32)
    x[2, 17] = largest
    codes, used = check_quantize(ng, x, E4M3, **options)
    assert used == scale
    assert not bits(codes)[x == 0].any()


def test_current_scaling_needs_no_amax_tensor(ng):
    x = normal(9, 16, dtype=torch.bfloat16)
    for size in [8, 1]:  # The second call finds no trace of the first.
        rowwise, scale = blank(x.shape, E4M3), blank([1])
        ng.bitwise.quantize(x * size, Output(quantizer=Quantizer(scaling=CURRENT), rowwise=rowwise, scale=scale))
        assert scale.item() == fp8.current_scale(fp8.amax_of(x * size), E4M3)
        assert_same_bits(rowwise, fp8.encode(x * size, scale.item(), E4M3))


def test_delayed_scaling_only_raises_amax(ng):
    amax = state([3.0])
    quantizer = Quantizer(scaling=DELAYED, scale=torch.tensor(64.0), amax=amax)
    for largest, expected in [(2.0, 3.0), (-5.0, 5.0), (math.nan, 5.0), (4.0, 5.0), (-math.inf, math.inf)]:
        x, columnwise = torch.full([3, 8], largest), blank([8, 3], E4M3)
        ng.bitwise.quantize(x, Output(quantizer=quantizer, columnwise=columnwise))
        assert amax.item() == expected
        assert_same_bits(columnwise, fp8.encode(x, 64, E4M3).T)


@pytest.mark.parametrize("shape", [(0, 8), (130, 136)], ids=str)
def test_amax_alone_is_overwritten(ng, shape):
    x, amax = normal(*shape, dtype=torch.bfloat16), state([100.0])
    ng.bitwise.quantize(x, Output(quantizer=Quantizer(amax=amax)))
    assert amax.item() == fp8.amax_of(x)


@pytest.mark.parametrize("scale", [None, 50.0])
@pytest.mark.parametrize("shape", [(136, 264), (131, 7)])
def test_matrix_that_lies_column_by_column(ng, shape, scale):
    check_quantize(ng, laid_out(normal(*shape, dtype=torch.bfloat16), "transposed"), E4M3, scale)


@pytest.mark.parametrize("output_layout", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(ng, layout, output_layout):
    check_quantize(ng, laid_out(normal(3, 48, 136, dtype=torch.bfloat16), layout), E4M3, 50.0, output_layout)


@pytest.mark.parametrize("shape", [(1, 16), (5, 1), (1, 1)], ids=str)
def test_broadcast_input(ng, shape):
    check_quantize(ng, normal(*shape, dtype=torch.bfloat16).expand(5, 16), E4M3)


def test_negative_strides(ng):
    x, y, sums = normal(6, 16), blank([6, 16]), blank([16])
    ng.quantize(Flipped(x), Output(plain=y))
    assert_same_bits(y, x.flip(0))
    ng.quantize(x[:1], Output(column_sums=Flipped(sums)))
    assert_same_bits(sums, x[0].flip(0))
    ng.quantize(2 * x, Output(plain=Flipped(y)))
    assert_same_bits(y, 2 * x.flip(0))


def test_more_axes_than_a_copy_takes(ng):
    x = laid_out(normal(*[2] * 10, dtype=torch.bfloat16), "transposed")
    check_quantize(ng, x, E4M3, 50.0)


@pytest.mark.parametrize("layout", ["dense", "unaligned", "transposed"])
@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (5, 1), (16, 32), (129, 136), (2, 7, 19)], ids=str)
def test_padding_is_zero_and_moves_no_scale(ng, shape, layout):
    x = normal(*shape, dtype=torch.bfloat16)
    rows, cols = math.prod(shape[:-1]), shape[-1]
    rowwise, columnwise = (
        blank([rows, cols + -cols % 16], E4M3, layout),
        blank([cols, rows + -rows % 16], E4M3, layout),
    )
    scale = blank([1])
    output = Output(quantizer=Quantizer(scaling=CURRENT), rowwise=rowwise, columnwise=columnwise, scale=scale, padded=1)

    ng.bitwise.quantize(x, output)

    assert scale.item() == fp8.current_scale(fp8.amax_of(x), E4M3)
    codes = bits(fp8.encode(x, scale.item(), E4M3)).reshape(rows, cols)
    assert_same_bits(bits(rowwise), torch.nn.functional.pad(codes, [0, -cols % 16]), "rowwise")
    assert_same_bits(bits(columnwise), torch.nn.functional.pad(codes.T, [0, -rows % 16]), "columnwise")


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (1, 1), (300, 136), (129, 131), (8400, 8)], ids=str)
def test_column_sums_are_right_and_repeat(ng, shape, dtype):
    x = normal(*shape, dtype=torch.bfloat16)
    sums, again = blank(shape[1:], dtype), blank(shape[1:], dtype, "strided")
    ng.quantize(x, Output(column_sums=sums))
    ng.quantize(x, Output(column_sums=again))
    exact = x.double().sum(0)
    depth = 128 + shape[0] / 128  # Within a tile, and then over the tiles.
    assert_within(sums, exact, rounded(exact, depth * U * x.double().abs().sum(0), dtype))
    assert_same_bits(again, sums)


@pytest.mark.parametrize(
    ("wide", "layout"),
    [*((wide, "dense") for wide in WIDE), (torch.float32, "unaligned"), (torch.float32, "transposed")],
    ids=str,
)
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_dequantize_every_code(ng, dtype, wide, layout):
    codes = all_codes(dtype).reshape(2, 8, 16)
    for scale_inv in [1.0, 1.3, 2.0**-140]:
        y = blank(codes.shape, wide, layout)
        ng.dequantize(Operand(data=laid_out(codes, layout), scale_inv=torch.tensor(scale_inv)), y)
        expected = (fp8.decode(codes) * torch.tensor(scale_inv)).to(wide)
        assert torch.equal(y.isnan(), expected.isnan())
        assert_same_bits(y[~y.isnan()], expected[~y.isnan()])


def delayed(**members):
    return Quantizer(**{"scaling": DELAYED, "scale": torch.ones(1), **members})


BAD_OUTPUTS = [
    ({"plain": blank([4, 9])}, r"y.plain has shape \[4, 9\]. Pass a tensor of shape \[4, 8\]"),
    ({"plain": blank([4, 8], torch.float16)}, "y.plain has dtype float16. Convert it to float32"),
    ({"plain": torch.zeros(1, 8).expand(4, 8)}, r"y.plain is written.*strides \[0, 1\]"),
    ({"rowwise": blank([4, 8], torch.uint8)}, "y.rowwise has dtype uint8 or bool. Pass a float8"),
    ({"rowwise": blank([32], E4M3)}, r"y.rowwise has shape \[32\]"),
    ({"columnwise": blank([4, 8], E4M3)}, r"y.columnwise has shape \[4, 8\].*\[8, 4\]"),
    ({"columnwise": blank([8, 4], E5M2)}, "y.columnwise has dtype float8_e5m2. Convert it to float8_e4m3fn"),
    ({"padded": 1}, r"y.rowwise has shape \[4, 8\].*\[4, 16\]"),
    ({"padded": 2}, "y.padded is 2. Pass 0 or 1"),
    ({"scale": blank([2])}, r"y.scale has shape \[2\]"),
    ({"scale_inv": blank([1], torch.bfloat16)}, "y.scale_inv has dtype bfloat16"),
    ({"column_sums": blank([4])}, r"y.column_sums has shape \[4\].*\[8\]"),
    ({"column_sums": blank([8], torch.int32)}, "y.column_sums has dtype int32"),
    ({"rowwise": None}, "y has a scaling, but no codes"),
    ({"quantizer": None}, "y sets rowwise.*but has no scaling"),
    ({"quantizer": None, "rowwise": None}, "y asks for nothing"),
    ({"quantizer": Quantizer(scaling=6)}, "y.quantizer.scaling is 6. Pass one of the NG_SCALING_"),
    ({"quantizer": Quantizer(scaling=CURRENT)}, "y.scale_inv is NULL"),
    ({"quantizer": Quantizer(scaling=CURRENT, amax_epsilon=-1.0)}, "amax_epsilon is -1"),
    ({"quantizer": Quantizer(scaling=CURRENT, amax_epsilon=math.nan)}, "amax_epsilon is nan"),
    ({"quantizer": delayed(scaling=CURRENT)}, "y.quantizer.scale is set, but only delayed"),
    ({"quantizer": delayed(scale=None)}, "y.quantizer.scale is NULL"),
    ({"quantizer": delayed(scale=torch.ones(3))}, r"y.quantizer.scale has shape \[3\]"),
    ({"quantizer": delayed(amax=blank([1], torch.float16))}, "y.quantizer.amax has dtype float16"),
    ({"quantizer": delayed(power_of_two=1)}, "power_of_two 1.*only current and block scaling"),
]


@pytest.mark.parametrize(("members", "message"), BAD_OUTPUTS)
def test_bad_output(ng, members, message):
    output = Output(**{"quantizer": delayed(), "rowwise": blank([4, 8], E4M3), **members})
    with pytest.raises(ApiError, match=f"^ng_quantize: .*{message}"):
        ng.quantize(normal(4, 8), output)


def test_bad_input(ng):
    codes, one, y = all_codes(E4M3), torch.ones(1), blank([256])
    with pytest.raises(ApiError, match="x has dtype float8_e4m3fn"):
        ng.quantize(codes, Output(plain=y))
    with pytest.raises(ApiError, match=r"x has shape \[\]"):
        ng.quantize(torch.tensor(1.0), Output(plain=y))
    with pytest.raises(ApiError, match="scale_inv is missing"):
        ng.dequantize(Operand(data=codes), y)
    with pytest.raises(ApiError, match="x has dtype float32"):
        ng.dequantize(Operand(data=normal(256), scale_inv=one), y)
    with pytest.raises(ApiError, match=r"y has shape \[255\]"):
        ng.dequantize(Operand(data=codes, scale_inv=one), blank([255]))
    with pytest.raises(ApiError, match="y has dtype int32"):
        ng.dequantize(Operand(data=codes, scale_inv=one), blank([256], torch.int32))
