import math

import pytest
import torch

from support import philox
from support.blocks import FP4_GRADIENT, MX, RUNS
from support.bounds import WIDE, U, assert_same_bits, assert_within, rounded
from support.c_api import ApiError, DropoutOptions, Output
from support.fp8 import E5M2
from support.layouts import LAYOUTS, blank, laid_out, normal
from support.producers import check_blocks, check_fused, check_plain
from support.references import dropout

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# Counter, key and result, from the known-answer tests of the Random123 library.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def mask(ng, shape, probability, **state):
    return dropout(torch.ones(shape), probability=probability, **state).plain(ng.bitwise) != 0


def full_case(shape, dtype=BF16, layout="dense"):
    x, bias, residual = (laid_out(normal(*size, dtype=dtype), layout) for size in (shape, shape[-1:], shape))
    return dropout(x, bias, residual, 0.3)


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_the_reference_generator_gives_the_known_answers(counter, key, expected):
    assert [int(word) for word in philox.philox(counter, key)] == expected


def test_the_kernel_draws_the_known_answer(ng):
    draws = [word >> shift & 0xFFFF for word in KNOWN_ANSWERS[0][2] for shift in (0, 16)]
    for col, draw in enumerate(draws):
        kept = [mask(ng, [8], threshold / 2**16, seed=0, offset=0)[col] for threshold in (draw, draw + 1)]
        assert kept == [True, False]


@pytest.mark.parametrize(("seed", "offset"), [(1, 0), (-1, -1), (0x0123456789ABCDEF, 2**40 + 3)])
@pytest.mark.parametrize("shape", [(130, 136), (130, 131)], ids=str)
def test_the_mask_follows_the_state(ng, shape, seed, offset):
    assert torch.equal(mask(ng, shape, 0.4, seed=seed, offset=offset), philox.kept(*shape, 0.4, seed, offset))


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.9])
def test_the_share_that_is_dropped(ng, probability):
    kept = mask(ng, (512, 512), probability)
    deviation = math.sqrt(probability * (1 - probability) / kept.numel())
    assert abs(1 - kept.double().mean() - probability) < 4 * deviation


def test_a_dropped_infinity_or_nan_is_zero(ng):
    x, residual = torch.tensor([[math.inf, math.nan] * 4]), normal(1, 8)
    assert_same_bits(dropout(x, normal(8), residual, 1.0).plain(ng), residual)


@pytest.mark.parametrize("probability", [0.0, 0.3])
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_each_step_is_optional(ng, has_bias, has_residual, probability):
    bias, residual = normal(24) if has_bias else None, normal(9, 24) if has_residual else None
    check_plain(ng, dropout(normal(9, 24), bias, residual, probability))


def test_options_are_optional(ng):
    x, bias, y = normal(3, 8), normal(8), blank([3, 8])
    ng.bitwise.bias_dropout_add(x, bias, None, None, Output(plain=y))
    assert_same_bits(y, x + bias)


@pytest.mark.parametrize("cols", [136, 131])
@pytest.mark.parametrize("dtypes", [*([dtype] * 3 for dtype in WIDE), [BF16, FP32, FP16], [FP32, BF16, BF16]], ids=str)
def test_dtypes(ng, dtypes, cols):
    x, bias, residual = (
        normal(9, cols, dtype=dtypes[0]),
        normal(cols, dtype=dtypes[1]),
        normal(9, cols, dtype=dtypes[2]),
    )
    check_plain(ng, dropout(x, bias, residual, 0.3))


@pytest.mark.parametrize("shape", [(0, 8), (4, 0), (1,), (7, 1), (129, 129), (260, 264), (2, 3, 5, 8)], ids=str)
def test_shapes(ng, shape):
    check_plain(ng, full_case(shape))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_the_mask_does_not_depend_on_the_layout(ng, layout):
    check_plain(ng, full_case((3, 7, 24), layout=layout))
    check_plain(ng, full_case((3, 7, 24)), layout)


def test_broadcast_residual(ng):
    x, row = normal(5, 16, dtype=BF16), normal(16, dtype=BF16)
    check_plain(ng, dropout(x, row, row.expand(5, 16), 0.3))


@pytest.mark.parametrize("probability", [0.0, 0.3])
@pytest.mark.parametrize("shape", [(0, 8), (3, 100, 136), (130, 131)], ids=str)
def test_backward_takes_the_same_mask_and_sums_the_bias_gradient(ng, shape, probability):
    case = dropout(normal(*shape, dtype=BF16), probability=probability, backward=True)
    grad_x, grad_bias = blank(shape, BF16), blank(shape[-1:])
    case.run(ng, Output(plain=grad_x, column_sums=grad_bias))
    assert_within(grad_x, case.exact, rounded(case.exact, case.error, BF16))
    exact = case.matrix(case.exact)
    assert_within(grad_bias, exact.sum(0), (len(exact) + 6) * U * exact.abs().sum(0), "the bias gradient")


@pytest.mark.parametrize("shape", [(144, 136), (131, 133)], ids=str)
def test_fused_fp8(ng, shape):
    check_fused(ng, full_case(shape))
    check_fused(ng, dropout(normal(*shape, dtype=BF16), probability=0.3, backward=True), E5M2)


@pytest.mark.parametrize(("kind", "cols"), [(RUNS, 136), (MX, 133), (FP4_GRADIENT, 136)])
def test_fused_blocks(ng, kind, cols):
    check_blocks(ng, full_case((140, cols)), kind)


@pytest.mark.parametrize(
    ("bias", "residual", "options", "message"),
    [
        (torch.ones(4), None, {}, r"bias has shape \[4\].*\[8\]"),
        (None, torch.ones(8), {}, r"residual has shape \[8\].*\[4, 8\]"),
        (None, torch.ones(4, 8).int(), {}, "residual has dtype int32"),
        (None, None, {"probability": 1.5}, "dropout is 1.5. Pass a probability"),
        (None, None, {"probability": math.nan}, "dropout is nan"),
        (None, None, {"probability": 0.5}, "random_state is missing"),
        (
            None,
            None,
            {"probability": 0.5, "random_state": torch.ones(2).int()},
            "random_state has dtype int32",
        ),
        (
            None,
            None,
            {"probability": 0.5, "random_state": torch.ones(1).long()},
            r"random_state has shape \[1\]",
        ),
    ],
)
def test_bad_input(ng, bias, residual, options, message):
    with pytest.raises(ApiError, match=f"^ng_bias_dropout_add: .*{message}"):
        ng.bias_dropout_add(normal(4, 8), bias, residual, DropoutOptions(**options), Output(plain=blank([4, 8])))
