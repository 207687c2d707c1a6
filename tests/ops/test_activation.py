import math

import pytest
import torch

from support.blocks import FP4_GRADIENT, MX, RUNS
from support.bounds import WIDE, assert_same_bits
from support.c_api import ActivationOptions, ApiError, Output
from support.fp8 import E4M3, E5M2
from support.layouts import LAYOUTS, blank, laid_out, normal
from support.producers import check_blocks, check_fused, check_plain
from support.references import ACTIVATIONS, activation, is_gated

BF16, FP32 = torch.bfloat16, torch.float32
both_directions = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


def random_case(name, shape, dtype, backward, layout="dense", **options):
    """`shape` is that of y."""
    x = normal(*shape[:-1], shape[-1] * (1 + is_gated(name)), dtype=dtype, scale=4)
    grad_y = laid_out(normal(*shape, dtype=dtype), layout) if backward else None
    return activation(name, laid_out(x, layout), grad_y, **options)


@both_directions
@pytest.mark.parametrize(("dtype", "cols"), [*((dtype, 136) for dtype in WIDE), (FP32, 131)], ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_matches_float64(ng, name, dtype, cols, backward):
    check_plain(ng, random_case(name, (37, cols), dtype, backward))


@both_directions
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_zero_the_limits_and_the_tails(ng, name, backward):
    sizes = torch.tensor([0, 1e-15, 1e-3, 1, 6.999, 7, 7.001, 20, 87, 89, 200, 1e4])
    values = torch.cat([sizes, -sizes])
    a, b = torch.meshgrid(values, values, indexing="ij")
    x = torch.cat([a, b], dim=1) if is_gated(name) else a.contiguous()
    check_plain(ng, activation(name, x, normal(24, 24) if backward else None))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_nan_reaches_its_own_output_alone(ng, name):
    x = normal(2, 16)
    x[0, 3] = x[1, 13] = math.nan
    case = activation(name, x)
    assert case.exact.isnan().sum() == 2
    assert torch.equal(case.plain(ng).isnan(), case.exact.isnan())


@both_directions
@pytest.mark.parametrize("options", [{"limit": 1.5}, {"alpha": 0.75}, {"limit": math.inf, "alpha": 1.0}], ids=str)
def test_clamped_swiglu_options(ng, options, backward):
    check_plain(ng, random_case("clamped_swiglu", (9, 24), FP32, backward, **options))


@both_directions
@pytest.mark.parametrize("shape", [(0, 8), (4, 0), (1,), (3, 4), (129, 129), (260, 264), (2, 3, 5, 8)], ids=str)
@pytest.mark.parametrize("name", ["gelu", "swiglu"])
def test_shapes(ng, name, shape, backward):
    check_plain(ng, random_case(name, shape, BF16, backward))


@both_directions
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(ng, layout, backward):
    check_plain(ng, random_case("swiglu", (3, 7, 24), BF16, backward, layout))
    check_plain(ng, random_case("swiglu", (3, 7, 24), BF16, backward), layout)


def test_the_broadcast_gradient_of_a_sum(ng):
    check_plain(ng, activation("swiglu", normal(5, 32, dtype=BF16), torch.ones((), dtype=BF16).expand(5, 16)))


@both_directions
@pytest.mark.parametrize("shape", [(0, 8), (144, 136), (131, 133)], ids=str)
@pytest.mark.parametrize("name", ["gelu", "swiglu"])
def test_fused_fp8(ng, name, shape, backward):
    check_fused(ng, random_case(name, shape, BF16, backward), E5M2 if backward else E4M3)


@pytest.mark.parametrize("kind", [RUNS, MX, FP4_GRADIENT], ids=["runs", "mx", "fp4"])
@pytest.mark.parametrize(("cols", "backward"), [(136, False), (256, True), (136, True)])
def test_fused_blocks(ng, kind, cols, backward):
    """With 136 columns, a block straddles the halves of the gradient."""
    check_blocks(ng, random_case("swiglu", (140, cols), BF16, backward), kind)


def test_fused_fp8_of_zeros(ng):
    check_fused(ng, activation("swiglu", torch.zeros(4, 32, dtype=BF16)))


def test_the_bias_gradient_repeats(ng):
    case = random_case("swiglu", (700, 136), BF16, backward=True)
    sums = [blank([272]) for _ in range(2)]
    for result in sums:
        case.run(ng, Output(column_sums=result))
    assert sums[0].isfinite().all()
    assert_same_bits(*sums)


@pytest.mark.parametrize(
    ("x", "kind", "options", "message"),
    [
        (torch.ones(4, 8), 11, {}, r"activation is 11. Pass one of the NG_ACTIVATION_\* constants"),
        (torch.ones(4, 8), -1, {}, "activation is -1"),
        (torch.ones(4, 7), 9, {}, r"x has shape \[4, 7\]. A gated activation needs an even"),
        (torch.ones(4, 8), 9, {}, r"y.plain has shape \[4, 8\].*\[4, 4\]"),
        (torch.ones(4, 8).int(), 0, {}, "x has dtype int32"),
        (torch.ones(()), 0, {}, r"x has shape \[\]"),
        (torch.ones(4, 8), 0, {"limit": 3.0}, "options has limit 3 and alpha 0, but gelu uses neither"),
        (torch.ones(4, 16), 10, {"limit": -1.0}, "limit is -1"),
        (torch.ones(4, 16), 10, {"alpha": math.nan}, "alpha nan"),
    ],
)
def test_bad_input(ng, x, kind, options, message):
    with pytest.raises(ApiError, match=f"^ng_activate: .*{message}"):
        ng.activate(x, kind, ActivationOptions(**options), Output(plain=blank([4, 8])))


def test_bad_gradient(ng):
    x, output = normal(4, 8), Output(plain=blank([4, 8]))
    with pytest.raises(ApiError, match=r"grad_y has shape \[4, 8\].*\[4, 4\]"):
        ng.activate_backward(x, x, 9, None, output)
    with pytest.raises(ApiError, match="grad_y has dtype float16"):
        ng.activate_backward(x.half(), x, 0, None, output)
