"""The block recipes' quantizers, their inverses and the scale swizzle, bit for bit against NumPy and ml_dtypes."""

import math
from dataclasses import replace

import pytest
import scipy.linalg
import torch

from support import blocks, fp8
from support.blocks import FP4, FP4_GRADIENT, KINDS, MX, RUNS, SQUARES, Kind, assert_quantizes, uneven
from support.bounds import WIDE, U, assert_same_bits, assert_within, bits, rounded
from support.c_api import BLOCK, CURRENT, MXFP8, NVFP4, ApiError, Operand, Quantizer
from support.fp8 import E4M3
from support.layouts import LAYOUTS, blank, laid_out, normal

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
main_kinds = pytest.mark.parametrize("kind", [RUNS, MX, FP4_GRADIENT], ids=["runs", "mx", "fp4"])

# Around the blocks of 16, 32 and 128, with runs of eight columns and without.
SHAPES = [(0, 8), (5, 0), (1, 1), (1, 8), (17, 33), (31, 24), (128, 128), (129, 136), (272, 264), (150, 259)]


def check(ng, x, kind, layout="dense", padded=False):
    rowwise, columnwise = blocks.quantize(ng.bitwise, x, kind, layout, padded)
    assert_quantizes(x, rowwise, columnwise)
    return rowwise, columnwise


@every_kind
def test_shapes(ng, kind):
    for shape in SHAPES:
        check(ng, uneven(*shape), kind)


@main_kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_other_input_types(ng, kind, dtype):
    check(ng, uneven(150, 136, dtype), kind)


@main_kinds
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(ng, kind, layout):
    check(ng, laid_out(uneven(140, 144), layout), kind, layout)


@main_kinds
def test_padding_is_zero_and_moves_no_scale(ng, kind):
    x = uneven(133, 40)
    lengths = 40, 144 if kind.hadamard else 133  # The transform fills its last block.
    for codes, length in zip(check(ng, x, kind, padded=True), lengths, strict=True):
        assert codes.data.shape[1] % 16 == 0
        assert not codes.values()[:, length:].any()


@main_kinds
def test_one_orientation_alone(ng, kind):
    x = uneven(130, 136)
    output, rowwise, _ = blocks.output_for(
        replace(kind, hadamard=False), 130, 136, columnwise=None, columnwise_scale_inv=None
    )
    ng.bitwise.quantize(x, output)
    output, _, columnwise = blocks.output_for(kind, 130, 136, rowwise=None, rowwise_scale_inv=None)
    ng.bitwise.quantize(x, output)
    assert_quantizes(x, rowwise, columnwise)


@main_kinds
def test_amax_plain_values_and_column_sums_beside_the_codes(ng, kind):
    x, plain, sums, amax = uneven(130, 136), blank([130, 136], torch.bfloat16), blank([136]), blank([1])
    output, rowwise, columnwise = blocks.output_for(kind, 130, 136, plain=plain, column_sums=sums)
    amax = rowwise.amax if kind.scaling == NVFP4 else amax
    output.members["quantizer"].members["amax"] = amax
    ng.quantize(x, output)
    assert_quantizes(x, rowwise, columnwise)
    assert_same_bits(plain, x)
    assert amax.item() == fp8.amax_of(x)
    assert_within(sums, x.double().sum(0), 130 * U * x.double().abs().sum(0))


@every_kind
def test_every_bf16_value(ng, kind):
    """In order, blocks have every size from subnormal to infinite; shuffled, most of a block underflows."""
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    check(ng, x.reshape(256, 256), kind)
    finite = x[x.abs() < 1e37]
    check(ng, finite[torch.randperm(len(finite))][: 128 * 128].reshape(128, 128), kind)


@every_kind
@pytest.mark.parametrize("size", [0.0, 1e-44, 1e-38, 1e-36, 1e-30, 1e36])
def test_tensors_at_the_ends_of_the_range(ng, kind, size):
    check(ng, (uneven(32, 48, torch.float64) * size).bfloat16(), kind)


@main_kinds
@pytest.mark.parametrize("size", [1e-44, 1e-38, 1e36])
def test_float32_at_the_ends_of_the_range(ng, kind, size):
    check(ng, (uneven(32, 48, torch.float64) * size).float(), kind)


@every_kind
@pytest.mark.parametrize("special", [math.nan, -math.nan, math.inf, -math.inf])
def test_one_value_that_is_not_finite(ng, kind, special):
    x = uneven(40, 160)
    x[17, 35] = special
    rowwise, columnwise = check(ng, x, kind)
    if math.isnan(special):
        assert rowwise.values()[17, 35].isnan()
        assert columnwise.values()[35, 17].isnan()
        assert rowwise.values()[:, 128:].isfinite().all()


def test_amax_epsilon_bounds_the_scales(ng):
    rowwise, _ = check(ng, uneven(20, 200) * 2**-6, Kind(BLOCK, amax_epsilon=0.25))
    assert rowwise.scale_inv.min() == 1 / (torch.tensor(448.0) / 0.25) < rowwise.scale_inv.max()


def test_e2m1_ties_go_to_even_and_their_neighbours_do_not(ng):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    rows = [ties, ties.nextafter(torch.tensor(0.0)), ties.nextafter(torch.tensor(9.0))]
    x = torch.stack([torch.cat([row, -row, torch.tensor([6.0, 0.0])]) for row in rows])
    x = torch.cat([x, torch.full([1, 16], 2688.0)])  # So that the other blocks' scales are one.
    values = check(ng, x, FP4)[0].values()
    assert values[:3, :7].tolist() == [[0, 1, 1, 2, 2, 4, 4], [0, 0.5, 1, 1.5, 2, 3, 4], [0.5, 1, 1.5, 2, 3, 4, 6]]


@pytest.mark.parametrize("kind", [SQUARES, KINDS["fp4-squares"]], ids=["fp8", "fp4"])
def test_square_blocks_give_both_orientations_the_same_values(ng, kind):
    rowwise, columnwise = blocks.quantize(ng, uneven(272, 144), kind)
    assert torch.equal(rowwise.values(), columnwise.values().T)


def test_the_transform_is_the_signed_hadamard_matrix(ng):
    """Its rows become single values of 1, which E2M1 holds exactly."""
    matrix = torch.from_numpy(blocks.SIGNS[:, None] * scipy.linalg.hadamard(16) / 4).bfloat16()
    _, columnwise = blocks.quantize(ng, matrix, replace(FP4, hadamard=True))
    assert_within(columnwise.values(), torch.eye(16), 2 * U)


def noisy_values(ng, x, seed):
    return [codes.values() for codes in blocks.quantize(ng, x, replace(FP4, noise=(seed, 0)))]


def test_stochastic_rounding_is_unbiased(ng):
    """Each of 15 values is rounded 2^15 times in each orientation, in a block whose largest value is 6."""
    values = torch.tensor([0.01, 0.1, -0.25, 0.3, 0.7, -0.99, 1.1, 1.75, -1.9, 2.2, 2.9, -3.5, 4.1, 5.0, -5.9, 6.0])
    grid = torch.from_numpy(blocks.E2M1_VALUES[:8]).double()
    above = grid[torch.searchsorted(grid, values.abs().double())]
    below = grid[torch.searchsorted(grid, values.abs().double(), right=True) - 1]
    deviation = ((above - values.abs()) * (values.abs() - below)).sqrt()
    x = values.repeat(1024, 32)
    for draws in (noisy_values(ng, x, 1)[0], noisy_values(ng, x.T.contiguous(), 2)[1]):
        draws = draws.reshape(-1, 16)
        assert (((draws.abs() - above).abs() < 1e-6) | ((draws.abs() - below).abs() < 1e-6)).all()
        assert_within(draws.mean(0), values, 4.5 * deviation / len(draws) ** 0.5 + 1e-6, "the mean")
        errors = (draws - values)[:, :15] / deviation[:15]
        correlation = errors.T @ errors / len(errors) - torch.eye(15)
        assert correlation.fill_diagonal_(0).abs().max() < 0.03


def test_the_state_decides_the_noise_and_the_orientations_have_their_own(ng):
    x = torch.tensor([6.0, *[0.75] * 15]).bfloat16()
    x = torch.stack([x.roll(i) for i in range(16)]).repeat(8, 8)
    x = torch.maximum(x, x.T)
    (rows, cols), (again, _), (other, _) = (noisy_values(ng, x, seed) for seed in (1, 1, 2))
    assert torch.equal(rows, again)
    for different in (cols, other):
        assert 0.43 < (rows != different).float().mean() < 0.51  # A half of the 15 in 16 that can move.


@pytest.mark.parametrize("kind", [*list(KINDS.values())[:4], FP4], ids=[*list(KINDS)[:4], "fp4"])
@pytest.mark.parametrize(("cols", "layout"), [(272, "dense"), (131, "unaligned")])
def test_dequantize(ng, kind, cols, layout):
    codes = blocks.quantized(uneven(140, cols, torch.float32), kind)
    exact = codes.values()[:, :cols]
    for dtype in WIDE[:: 2 if layout == "dense" else 3]:
        y = blank([140, cols], dtype, layout)
        placed = {"data": laid_out(codes.data, layout), "scale_inv": laid_out(codes.scale_inv, "transposed")}
        ng.bitwise.dequantize(codes.operand(**placed), y)
        assert_within(y, exact, rounded(exact, U * exact.abs() * (kind is FP4), dtype))


@pytest.mark.parametrize(("byte", "expected"), [(0, 2.0**-127), (1, 2.0**-126), (254, 2.0**127), (255, math.nan)])
def test_mxfp8_scale_bytes_at_the_ends_dequantize(ng, byte, expected):
    """NVIDIA/TransformerEngine#3262."""
    codes, y = blocks.quantized(normal(32, 64), MX), blank([32, 64])
    bits(codes.data)[0, :32], codes.scale_inv[0, 0] = 56, byte
    ng.dequantize(codes.operand(), y)
    torch.testing.assert_close(y[0, :32], torch.full([32], expected), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(y[1:].double(), codes.values()[1:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_nan_makes_its_mxfp8_scale_byte_255(ng, dtype):
    """NVIDIA/TransformerEngine#3550."""
    x = normal(32, 32, dtype=dtype)
    x[5, 9] = math.nan
    rowwise, columnwise = blocks.quantize(ng, x, MX)
    assert (rowwise.scale_inv == 255).nonzero().tolist() == [[5, 0]]
    assert (columnwise.scale_inv == 255).nonzero().tolist() == [[9, 0]]


@every_kind
def test_zeros_stay_exact_with_finite_scales(ng, kind):
    """pytorch/ao#4713 and #4762."""
    for others in (0, 1):
        x, y = normal(4, 32, dtype=torch.bfloat16) * others, blank([4, 32])
        x[2] = 0
        rowwise, _ = blocks.quantize(ng, x, kind)
        ng.dequantize(rowwise.operand(), y)
        assert y.isfinite().all()
        assert rowwise.scale_inv.float().isfinite().all()
        assert not y[x.eq(0).all(1)].any()


@pytest.mark.parametrize("kind", [RUNS, SQUARES, MX, FP4], ids=["runs", "squares", "mx", "fp4"])
@pytest.mark.parametrize("shape", [(0, 32), (1, 16), (128, 128), (259, 400)])
def test_swizzle(ng, kind, shape):
    codes = blocks.quantized(uneven(*shape), kind)
    expected = blocks.swizzled(codes)

    out = blank(expected.shape, torch.uint8)
    ng.bitwise.swizzle_scales(codes.operand(scale_inv=laid_out(codes.scale_inv, "transposed")), out)

    assert_same_bits(out, expected)


BAD_OUTPUTS = [
    (MX, {"rowwise_scale_inv": None}, "y.rowwise_scale_inv is missing"),
    (MX, {"columnwise": None}, "y.columnwise_scale_inv is set, but it is only for codes"),
    (MX, {"rowwise_scale_inv": blank([4, 2])}, "y.rowwise_scale_inv has dtype float32. Convert it to uint8"),
    (RUNS, {"columnwise_scale_inv": blank([1, 40])}, r"y.columnwise_scale_inv has shape \[1, 40\].*\[40, 1\]"),
    (RUNS, {"scale_inv": blank([1])}, "y sets scale or scale_inv, but each block has its own"),
    (RUNS, {"quantizer": Quantizer(scaling=CURRENT)}, "y.rowwise_scale_inv is set, but it is only for"),
    (FP4, {"rowwise": blank([4, 24], E4M3)}, "y.rowwise has dtype float8_e4m3fn. Convert it to uint8"),
    (FP4, {"rowwise": blank([4, 20], torch.uint8)}, r"y.rowwise has shape \[4, 20\].*\[4, 24\]"),
    (FP4, {"quantizer": Quantizer(scaling=NVFP4)}, "y.quantizer.amax is NULL"),
    (FP4_GRADIENT, {"columnwise": None, "columnwise_scale_inv": None}, "hadamard_amax is set, but it is only for col"),
    (replace(FP4, hadamard=True, square=True), {}, "hadamard_amax is set, but it is only for NVFP4 without square"),
    (replace(FP4, noise=(1, 2, 3)), {}, r"y.quantizer.random_state has shape \[3\]"),
    (replace(FP4, power_of_two=True), {}, "power_of_two 1.*only current and block scaling"),
    (replace(MX, square=True), {}, "y.quantizer.square_blocks is set, but it is only for block scaling and NVFP4"),
    (replace(MX, noise=(1, 2)), {}, "y.quantizer.random_state is set, but it is only for NVFP4"),
]


@pytest.mark.parametrize(("kind", "members", "message"), BAD_OUTPUTS)
def test_bad_output(ng, kind, members, message):
    with pytest.raises(ApiError, match=f"^ng_quantize: .*{message}"):
        ng.quantize(normal(4, 40), blocks.output_for(kind, 4, 40, **members)[0])


BAD_OPERANDS = [
    (MX, {"scaling": 6}, "x.scaling is 6"),
    (MX, {"scaling": 0}, r"x's scale_inv has shape \[4, 2\]"),
    (MX, {"scaling": BLOCK}, "x's scale_inv has dtype uint8"),
    (MX, {"amax": torch.ones(1)}, "x's amax is set, but only NVFP4 has one"),
    (MX, {"power_of_two": 1}, "x.power_of_two is set, but it is only for"),
    (RUNS, {"square_blocks": 1}, r"x's scale_inv has shape \[4, 1\].*\[1, 1\]"),
    (FP4, {"amax": None}, "x's amax is missing"),
    (FP4, {"scaling": MXFP8}, "x has dtype uint8"),
    (FP4, {"data": torch.zeros(4, 20, dtype=torch.uint8)}, r"x has shape \[4, 20\]. Pass whole blocks"),
]


@pytest.mark.parametrize(("kind", "members", "message"), BAD_OPERANDS)
def test_bad_operand(ng, kind, members, message):
    with pytest.raises(ApiError, match=f"^ng_dequantize: {message}"):
        ng.dequantize(blocks.quantized(normal(4, 40), kind).operand(**members), blank([4, 40]))


def test_bad_results_of_dequantize_and_swizzle(ng):
    codes, out = blocks.quantized(normal(4, 40), FP4), blank([128, 4], torch.uint8)
    with pytest.raises(ApiError, match=r"y has shape \[4, 32\]. Pass a tensor of shape \[4, 48\]"):
        ng.dequantize(codes.operand(), blank([4, 32]))
    with pytest.raises(ApiError, match=r"out has shape \[4, 3\]. Pass a tensor of shape \[128, 4\]"):
        ng.swizzle_scales(codes.operand(), blank([4, 3], torch.uint8))
    with pytest.raises(ApiError, match="out is aligned to 1 bytes"):
        ng.swizzle_scales(codes.operand(), blank([128, 4], torch.uint8, "unaligned"))
    with pytest.raises(ApiError, match=r"x\.power_of_two is 0"):
        ng.swizzle_scales(blocks.quantized(normal(4, 40), Kind(BLOCK)).operand(), out)
    with pytest.raises(ApiError, match=r"x\.scaling is 0, which has no blocks"):
        ng.swizzle_scales(Operand(data=normal(4, 40)), out)
