import pytest
import torch

from support.blocks import FP4, FP4_GRADIENT, MX, RUNS
from support.bounds import WIDE, assert_same_bits, assert_within, rounded
from support.c_api import ApiError, NormOptions, Output
from support.layouts import LAYOUTS, blank, laid_out, normal
from support.norm import check_backward, check_forward
from support.producers import check_blocks, check_fused
from support.references import Norm

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
both_norms = pytest.mark.parametrize("rms", [False, True], ids=["layer", "rms"])

# On a GPU, teams of one warp to sixteen hold a row in registers, and the last of each list is streamed.
ALIGNED_WIDTHS = [8, 768, 1032, 2304, 4096, 16384, 16392]
GENERAL_WIDTHS = [1, 129, 2047, 2049]


def random_norm(rms, shape, dtype=BF16, gamma_dtype=None, layout="dense", bias=True, **options):
    x = (normal(*shape, scale=2) + normal(*shape[:-1], 1)).to(dtype)
    gamma, beta = (laid_out(normal(shape[-1], dtype=gamma_dtype or dtype), layout) for _ in range(2))
    return Norm(rms, laid_out(x, layout), gamma, beta if bias and not rms else None, **options)


@both_norms
@pytest.mark.parametrize("cols", ALIGNED_WIDTHS + GENERAL_WIDTHS)
def test_widths(ng, rms, cols):
    # FP32 shows a single element that is left out of a long sum.
    norm = random_norm(rms, (11 if cols < 4096 else 3, cols), FP32)
    check_forward(ng, norm)
    check_backward(ng, norm, residual=True)


@both_norms
@pytest.mark.parametrize(
    ("dtype", "gamma_dtype", "cols"),
    [
        (FP16, FP16, 136),
        (BF16, BF16, 136),
        (BF16, FP32, 136),
        (FP32, BF16, 136),
        (BF16, BF16, 4096),
        (FP16, FP32, 131),
    ],
    ids=str,
)
def test_dtypes(ng, rms, dtype, gamma_dtype, cols):
    norm = random_norm(rms, (19, cols), dtype, gamma_dtype)
    check_forward(ng, norm)
    check_backward(ng, norm)


@both_norms
@pytest.mark.parametrize("shape", [(0, 136), (136,), (2, 3, 4, 136), (9000, 8)], ids=str)
def test_row_counts(ng, rms, shape):
    norm = random_norm(rms, shape)
    check_forward(ng, norm)
    check_backward(ng, norm)


@both_norms
@pytest.mark.parametrize("cols", [8, 1032, 2049])
def test_a_margin_that_leaves_one_multiprocessor(ng, rms, cols):
    norm = random_norm(rms, (75, cols), FP32, sm_margin=1000)
    check_forward(ng, norm)
    check_backward(ng, norm, residual=True)


@both_norms
@pytest.mark.parametrize(
    "options", [{"zero_centered_gamma": 1}, {"epsilon": 0.0}, {"epsilon": 0.5}, {"bias": False}], ids=str
)
def test_options(ng, rms, options):
    norm = random_norm(rms, (9, 136), **options)
    check_forward(ng, norm)
    check_backward(ng, norm)


@both_norms
def test_one_is_added_to_gamma_in_fp32(ng, rms):
    gamma = torch.full([136], 2.0**-12, dtype=BF16)
    check_forward(ng, Norm(rms, normal(3, 136), gamma, zero_centered_gamma=1))


def test_a_large_mean_does_not_swallow_the_variance(ng):
    norm = Norm(False, normal(5, 768) + 1000, normal(768), normal(768))
    check_forward(ng, norm)
    check_backward(ng, norm, residual=True)


@both_norms
def test_fp16_squares_do_not_overflow(ng, rms):
    gamma = normal(136, dtype=FP16)
    check_forward(ng, Norm(rms, normal(3, 136, dtype=FP16, scale=1e4), gamma, None if rms else gamma))


@both_norms
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(ng, rms, layout):
    shape = (4, 4, 4, 136)
    check_forward(ng, random_norm(rms, shape, layout=layout))
    check_forward(ng, random_norm(rms, shape), layout)
    check_backward(ng, random_norm(rms, shape, layout=layout), residual=True)
    check_backward(ng, random_norm(rms, shape), residual=True, layout=layout)
    check_backward(ng, random_norm(rms, shape), residual=True, output_layout=layout)


def test_channels_last_input(ng):
    norm = Norm(False, normal(4, 4, 4, 4).to(memory_format=torch.channels_last), normal(4), normal(4))
    check_forward(ng, norm)
    check_backward(ng, norm, residual=True)


@both_norms
def test_the_broadcast_gradient_of_a_sum(ng, rms):
    check_backward(ng, random_norm(rms, (9, 136)), grad_y=torch.ones((), dtype=BF16).expand(9, 136))


@both_norms
def test_one_gradient_for_both_branches_is_left_unchanged(ng, rms):
    norm, gradient, grad_x = random_norm(rms, (9, 136)), normal(9, 136, dtype=BF16), blank([9, 136], BF16)
    before = gradient.clone()
    norm.run_backward(ng, gradient, gradient, grad_x, None, None)
    exact, error = norm.gradients(before, before)[0]
    assert_within(grad_x, exact, rounded(exact, error, BF16))
    assert_same_bits(gradient, before)


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("index", [1, 2], ids=["gamma", "beta"])
def test_one_parameter_gradient_alone_in_any_dtype(ng, index, dtype):
    norm, grad_y = random_norm(False, (9, 136)), normal(9, 136, dtype=BF16)
    results = [blank([136], dtype) if i == index else None for i in range(3)]
    norm.run_backward(ng, grad_y, None, *results)
    exact, error = norm.gradients(grad_y)[index]
    assert_within(results[index], exact, rounded(exact, error, dtype))


@both_norms
@pytest.mark.parametrize("shape", [(0, 136), (144, 136), (131, 133)], ids=str)
def test_fused_fp8(ng, rms, shape):
    check_fused(ng, random_norm(rms, shape).forward())


@pytest.mark.parametrize("kind", [RUNS, MX, FP4, FP4_GRADIENT], ids=["runs", "mx", "fp4", "fp4-gradient"])
def test_fused_blocks(ng, kind):
    check_blocks(ng, random_norm(False, (140, 136)).forward(), kind)


def test_fused_fp8_of_zeros(ng):
    check_fused(ng, Norm(True, torch.zeros(4, 136, dtype=BF16), normal(136, dtype=BF16)).forward())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(4, 9)}, r"has shape \[4, 9\], but the norm's weight has 8"),
        ({"x": torch.ones(())}, r"x has shape \[\]"),
        ({"x": torch.ones(4, 8).long()}, "has dtype int64"),
        ({"gamma": None}, "gamma is NULL"),
        ({"gamma": torch.ones(1, 8)}, r"weight has shape \[1, 8\]"),
        ({"beta": torch.ones(8).half()}, "bias has dtype float16"),
        ({"epsilon": -1.0}, "eps is -1"),
        ({"options": NormOptions(sm_margin=-2)}, "sm_margin is -2"),
        ({"options": NormOptions(zero_centered_gamma=7)}, "options.zero_centered_gamma is 7"),
        ({"y": None}, "y is NULL"),
        ({"mean": blank([4, 1])}, r"mean has shape \[4, 1\]"),
        ({"inverse_deviation": blank([4], layout="strided")}, "inverse_deviation .* Pass a contiguous"),
    ],
)
def test_bad_input(ng, changes, message):
    good = {"x": normal(4, 8), "gamma": normal(8), "beta": None, "epsilon": 1e-5, "options": None}
    good |= {"y": Output(plain=blank([4, 8])), "mean": None, "inverse_deviation": None}
    with pytest.raises(ApiError, match=f"^ng_layer_norm: .*{message}"):
        ng.layer_norm(*(good | changes).values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grad_y": torch.ones(8, 4)}, r"grad_y has shape \[8, 4\]"),
        ({"grad_residual": torch.ones(4, 8).half()}, "grad_residual has dtype float16"),
        ({"inverse_deviation": None}, "inverse_deviation is NULL"),
        ({"grad_x": blank([4, 8], BF16)}, "grad_x has dtype bfloat16"),
        ({"grad_gamma": blank([4])}, r"grad_gamma has shape \[4\]"),
    ],
)
def test_bad_gradient(ng, changes, message):
    good = {"grad_y": normal(4, 8), "grad_residual": None, "x": normal(4, 8), "gamma": normal(8)}
    good |= {"inverse_deviation": normal(4), "options": None, "grad_x": blank([4, 8]), "grad_gamma": None}
    with pytest.raises(ApiError, match=f"^ng_rms_norm_backward: .*{message}"):
        ng.rms_norm_backward(*(good | changes).values())
