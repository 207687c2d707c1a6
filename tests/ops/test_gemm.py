"""GEMM. Small integers, whose sums are exact on every path, test the paths; real numbers test rounding."""

import pytest
import torch

from support import fp8
from support.bounds import WIDE, U, assert_same_bits, assert_within, rounded
from support.c_api import CURRENT, Api, ApiError, Flipped, GemmOptions, Operand, Output, Quantizer, invoke
from support.fp8 import E4M3, E5M2
from support.layouts import LAYOUTS, blank, laid_out, normal, state
from support.products import check_exact, integers, operands

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def check_terms(ng, m, n, k, a_dtype, b_dtype, dtype):
    a, b = integers(m, k, dtype=a_dtype), integers(n, k, dtype=b_dtype)
    bias, addend = integers(n, dtype=dtype), integers(m, n, dtype=dtype)
    for terms in [{}, {"bias": bias}, {"addend": addend}, {"bias": bias, "addend": addend}]:
        check_exact(ng, a, b, blank([m, n], dtype), **terms)
    out = state(addend)
    check_exact(ng, a, b, out, addend=out)


PAIRS = [(FP32, FP32), (FP16, FP16), (BF16, BF16), (E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)]


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_every_pair_of_types(ng, pair, dtype):
    check_terms(ng, 24, 40, 48, *pair, dtype)


EMPTY = [(0, 8, 16), (8, 0, 16), (8, 8, 0)]
THIN = [(1, 1, 1), (1, 8, 16), (8, 1, 16), (8, 8, 1)]
ODD = [(7, 8, 16), (8, 12, 16), (8, 8, 24), (13, 11, 19), (129, 136, 272), (520, 70, 33)]


@pytest.mark.parametrize("types", [(FP32, FP32), (BF16, BF16), (E4M3, BF16)], ids=str)
@pytest.mark.parametrize("shape", EMPTY + THIN + ODD, ids=str)
def test_shapes(ng, shape, types):
    check_terms(ng, *shape, types[0], *types)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("types", [(FP32, FP32), (BF16, BF16), (E4M3, BF16)], ids=str)
@pytest.mark.parametrize("rows", [24, 1])
def test_layouts(ng, types, layout, rows):
    source, dtype = types
    dense = {
        "a": integers(rows, 48, dtype=source),
        "b": integers(40, 48, dtype=source),
        "bias": integers(40, dtype=dtype),
        "addend": integers(rows, 40, dtype=dtype),
    }
    for names in [["a"], ["b"], ["a", "b"], ["bias"], ["addend"]]:
        moved = {name: laid_out(dense[name], layout) for name in names}
        check_exact(ng, out=blank([rows, 40], dtype), **dense | moved)
    check_exact(ng, out=blank([rows, 40], dtype, layout), **dense)
    out = state(dense["addend"], layout)
    check_exact(ng, out=out, **dense | {"addend": out})


@pytest.mark.parametrize("dtype", [FP32, E4M3], ids=str)
def test_broadcast_inputs_and_an_output_with_three_axes(ng, dtype):
    a, b = integers(1, 16, dtype=dtype).expand(6, 16), integers(8, 1, dtype=dtype).expand(8, 16)
    addend = integers(8, dtype=FP32).expand(2, 3, 8)
    check_exact(ng, a, b, blank([2, 3, 8]), bias=torch.ones(1).expand(8), addend=addend)


def test_rows_that_run_backwards(ng):
    a, b, addend, out = (
        integers(6, 16, dtype=FP32),
        integers(8, 16, dtype=FP32),
        integers(6, 8, dtype=FP32),
        blank([6, 8]),
    )
    ng.gemm(Operand(data=Flipped(a)), Operand(data=Flipped(b)), GemmOptions(addend=Flipped(addend)), Flipped(out))
    assert_within(out, a.double() @ b.flip(0).double().T + addend, 0)


def test_bias_is_first_rounded_to_the_type_of_out(ng):
    a, b, out = torch.ones(8, 16, dtype=BF16), torch.full([8, 16], -1 / 16, dtype=BF16), blank([8, 8], BF16)
    ng.gemm(Operand(data=a), Operand(data=b), GemmOptions(bias=torch.full([8], 1 + 2**-10)), out)
    assert not out.any()


def relative_error(device, k, dtype, fast_accumulation=0, tf32=0):
    """The worst error, as a share of the sum of the terms' magnitudes."""
    error = (k + 4) * 2 * U  # Tensor cores truncate.
    if device == "cuda" and tf32:
        error += 2 * 2**-10
    if device == "cuda" and dtype.itemsize == 1:
        # FP8 tensor cores cut each term to 13 bits below the largest, and move to FP32 after each stretch.
        error += (k if fast_accumulation else min(k, 128)) * 2**-13
    return error


@pytest.mark.parametrize(
    ("source", "dtype", "options"),
    [
        *((dtype, dtype, {}) for dtype in WIDE),
        (BF16, FP32, {}),
        (FP32, FP32, {"tf32": 1}),
        (E4M3, BF16, {}),
        (E4M3, FP32, {}),
        (E4M3, FP16, {"fast_accumulation": 1}),
        (E5M2, FP32, {}),
    ],
    ids=str,
)
def test_real_numbers_are_summed_in_fp32_and_repeat(ng, source, dtype, options):
    m, n, k = 72, 136, 256
    a, b, bias = normal(m, k, dtype=source), normal(n, k, dtype=source), normal(n, dtype=dtype)
    left, right, factor = operands(a, b, (0.37, 1.9))
    exact = factor * a.double() @ b.double().T + bias.double()
    magnitude = factor * a.double().abs() @ b.double().abs().T + bias.double().abs()
    bound = rounded(exact, relative_error(ng.device, k, source, **options) * magnitude, dtype)
    out, again, twin = (blank([m, n], dtype) for _ in range(3))
    for api, result in [(ng, out), (ng, again), (Api("cpu"), twin)]:
        api.gemm(left, right, GemmOptions(bias=bias, **options), result)
    assert_within(out, exact, bound)
    assert_same_bits(again, out)
    assert_within(out, twin, 2 * bound, "the difference from the CPU twin")


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("k", [16, 15], ids=["native", "widened"])
def test_every_finite_fp8_value_is_multiplied_exactly(ng, dtype, k):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    values = fp8.decode(codes).nan_to_num(0, 0, 0)
    a, b, out = torch.zeros(256, k), torch.zeros(8, k), blank([256, 8])
    a[:, 3], b[:, 3] = values, 1
    left, right, factor = operands(a.to(dtype), b.to(E4M3))
    ng.gemm(left, right, None, out)
    assert_within(out, factor * values.double()[:, None].expand(256, 8), 0)


def test_padded_operands_give_a_weight_gradient_of_any_size(ng):
    tokens = 21
    grad_y, x = integers(tokens, 8, dtype=BF16), integers(tokens, 24, dtype=BF16)
    quantized = []
    for values in [grad_y, x]:
        data, scale_inv = blank([values.shape[1], 32], E4M3), blank([1])
        quantizer = Quantizer(scaling=CURRENT, power_of_two=1)
        ng.quantize(values, Output(quantizer=quantizer, columnwise=data, scale_inv=scale_inv, padded=1))
        quantized.append(Operand(data=data, scale_inv=scale_inv))
    out = blank([8, 24])
    ng.gemm(*quantized, None, out)
    assert_within(out, grad_y.double().T @ x.double(), 0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_fp8_without_fp8_tensor_cores(request, dtype):
    if request.config.getoption("--cap"):
        pytest.skip("the whole run is capped already")
    invoke("limit_device", 80, 0)
    try:
        check_terms(Api("cuda"), 24, 40, 48, E4M3, E5M2, dtype)
    finally:
        invoke("limit_device", 0, 0)


CODES = torch.zeros(4, 16).to(E4M3)
ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": None}, "a is NULL"),
        ({"b": Operand()}, "b.data is NULL"),
        ({"a": Operand(data=torch.ones(4, 15))}, r"a has shape \[4, 15\] and b \[8, 16\]"),
        ({"a": Operand(data=torch.ones(2, 2, 16))}, r"a has shape \[2, 2, 16\]"),
        ({"a": Operand(data=torch.ones(4, 16).half())}, "b has dtype float32. Convert it to float16"),
        ({"a": Operand(data=torch.ones(4, 16).int())}, "a has dtype int32"),
        ({"a": Operand(data=torch.ones(4, 16), scale_inv=ONE)}, "only FP8 has scales"),
        ({"a": Operand(data=CODES, scale_inv=ONE)}, "b has dtype float32. Pass a float8"),
        ({"a": Operand(data=CODES, scale_inv=ONE), "b": Operand(data=CODES)}, "b's scale_inv is missing"),
        ({"out": blank([8, 4])}, r"out has shape \[8, 4\]. Pass a tensor of shape \[4, 8\]"),
        ({"out": blank([4, 8], E4M3)}, "out has dtype float8_e4m3fn"),
        ({"out": torch.ones(8).expand(4, 8)}, "out is written"),
        ({"options": GemmOptions(bias=torch.ones(4))}, r"bias has shape \[4\]"),
        ({"options": GemmOptions(addend=torch.ones(4, 8).half())}, "addend has dtype float16"),
        ({"options": GemmOptions(tf32=2)}, "options.tf32 is 2"),
    ],
)
def test_bad_input(ng, changes, message):
    good = {
        "a": Operand(data=normal(4, 16)),
        "b": Operand(data=normal(8, 16)),
        "options": None,
        "out": blank([4, 8]),
    }
    with pytest.raises(ApiError, match=f"^ng_gemm: .*{message}"):
        ng.gemm(*(good | changes).values())


def test_an_addend_that_is_another_view_of_out(ng):
    a, out = Operand(data=normal(8, 16)), state(normal(8, 8))
    with pytest.raises(ApiError, match=r"out and options\.addend share memory"):
        ng.gemm(a, a, GemmOptions(addend=out.T), out)


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [(E5M2, E4M3), (BF16, BF16)], ids=str)
def test_products_that_fill_the_gpu(ng, pair):
    """Hopper's own kernel takes these. Each size ends inside a tile, and most of the terms are zero."""
    a, b = (integers(lines, 528, dtype=FP32) * (torch.rand(lines, 528) < 0.25) for lines in (2040, 2040))
    for dtype in (BF16, FP32):
        check_exact(ng, a.to(pair[0]), b.to(pair[1]), blank([2040, 2040], dtype), integers(2040, dtype=dtype))
    if pair[0] == BF16:
        check_exact(ng, *(laid_out(x.bfloat16(), "transposed") for x in (a, b)), blank([2040, 2040], BF16))
