import pytest
import torch

from support.bounds import WIDE, U, assert_same_bits, assert_within, rounded
from support.c_api import ApiError, QkNormOptions, QkNormTensors, RopeOptions
from support.heads import NORMS, QkNorm
from support.layouts import LAYOUTS, blank, laid_out, normal
from support.references import leaf

BF16, FP32 = torch.bfloat16, torch.float32


def angles(positions, channels):
    """The two angles of a pair differ, which shows a gradient that takes the sine of the wrong one."""
    return normal(positions, channels, scale=30)


@pytest.mark.parametrize("order", ["alone", "before_rope", "after_rope"])
@pytest.mark.parametrize("norm", NORMS)
def test_norms_and_orders(ng, norm, order):
    x = normal(2, 9, 10, 64, dtype=BF16) + 0.5
    table = None if order == "alone" else angles(9, 64)
    QkNorm(norm, x, table, before_rope=int(order == "before_rope"), rope={"kv_heads": 2, "grouped": 1}).check(ng)


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_dtypes_and_zero_centered_gamma(ng, dtype):
    x = normal(3, 2, 3, 128, dtype=dtype)
    rope = {"kv_heads": 1, "sequence_first": 1, "interleaved": 1}
    QkNorm("layer", x, angles(3, 128), zero_centered=1, parameter_dtype=FP32, rope=rope).check(ng)


@pytest.mark.parametrize(
    ("head_size", "channels", "interleaved", "before_rope"),
    [
        (1, 0, 0, 0),
        (7, 4, 1, 0),
        (8, 8, 0, 1),
        (80, 20, 0, 1),
        (96, 32, 0, 0),
        (43, 42, 0, 0),
        (256, 256, 0, 0),
        (576, 544, 0, 1),
        (1024, 64, 1, 0),
    ],
)
def test_head_sizes_and_partial_rotation(ng, head_size, channels, interleaved, before_rope):
    x = normal(1, 5, 7, head_size, dtype=BF16)
    rope = {"kv_heads": 1, "interleaved": interleaved}
    QkNorm("layer", x, angles(5, channels), before_rope, rope=rope).check(ng)


@pytest.mark.parametrize("grouped", [0, 1])
@pytest.mark.parametrize(("query_heads", "kv_heads"), [(0, 3), (1, 1), (15, 5), (32, 8)])
def test_packings(ng, query_heads, kv_heads, grouped):
    x = normal(2, 3, query_heads + 2 * kv_heads, 64, dtype=BF16)
    QkNorm("rms", x, angles(3, 64), rope={"kv_heads": kv_heads, "grouped": grouped, "key_angles": angles(4, 64)}).check(
        ng
    )


@pytest.mark.parametrize("shape", [(0, 4, 2), (4, 0, 2), (1, 1, 1), (3, 43, 5), (40, 260, 1)], ids=str)
def test_separate_tensors_of_any_shape(ng, shape):
    """The last has more tasks than a GPU's backward pass has blocks."""
    QkNorm("rms", normal(*shape, 64, dtype=BF16), angles(260, 64)).check(ng)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(ng, layout):
    x, rope = normal(2, 3, 4, 64, dtype=BF16), {"kv_heads": 1}
    QkNorm("rms", laid_out(x, layout), angles(3, 64), rope=rope).check(ng)
    QkNorm("rms", x, laid_out(angles(3, 64), layout), rope=rope).check(ng, layout)


def test_a_slice_of_packed_heads(ng):
    QkNorm("rms", normal(2, 3, 8, 64, dtype=BF16)[:, :, 4:6], angles(3, 64)).check(ng)


def test_gradients_repeat_bit_for_bit(ng):
    case = QkNorm("layer", normal(4, 70, 10, 64, dtype=BF16), rope={"kv_heads": 2})
    grad_y = normal(4, 70, 10, 64, dtype=BF16)
    (first, first_sums), (second, second_sums) = case.backward(ng, grad_y), case.backward(ng, grad_y)
    assert_same_bits(first, second)
    for name, sums in first_sums.items():
        assert_same_bits(sums, second_sums[name], name)


def test_without_epsilon_the_lanes_past_the_last_token_add_nothing(ng):
    QkNorm("rms", normal(1, 3, 1, 64, dtype=BF16), angles(3, 64), epsilon=1e-300).check(ng)


@pytest.mark.parametrize("shape", [(64,), (6, 64), (0, 64), (3, 0, 64), (3, 0), (2, 3, 5, 64), (3, 1025)], ids=str)
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_l2_norm(ng, shape, layout):
    x, grad_y = normal(*shape, dtype=BF16), normal(*shape, dtype=BF16)
    wide = leaf(x)
    scale = (wide.square().sum(-1, keepdim=True) + 0.25).rsqrt()
    exact = wide * scale
    (exact_grad,) = torch.autograd.grad(exact, wide, grad_y.double())
    y, grad_x = blank(shape, BF16, layout), blank(shape, BF16, layout)

    ng.l2_norm(laid_out(x, layout), 0.25, y)
    ng.l2_norm_backward(grad_y, laid_out(x, layout), 0.25, grad_x)

    exact, size = exact.detach(), grad_y.double().norm(dim=-1, keepdim=True) * scale.detach()
    assert_within(y, exact, rounded(exact, 64 * U * exact.abs(), BF16))
    assert_within(grad_x, exact_grad, rounded(exact_grad, 64 * U * size, BF16), "grad_x")


GAMMA = torch.ones(8)


@pytest.mark.parametrize(
    ("options", "parameters", "message"),
    [
        ({"norm": 3}, {}, "options.norm is 3"),
        ({"norm": 1}, {}, "the query norm's weight is missing"),
        ({"norm": 1, "rope": RopeOptions(kv_heads=1)}, {"query_gamma": GAMMA}, "the key norm's weight is missing"),
        ({"norm": 1}, {"query_gamma": torch.ones(4)}, r"weight has shape \[4\]. Pass a tensor of shape \[8\]"),
        ({"norm": 1}, {"query_gamma": GAMMA, "query_beta": GAMMA}, "only LayerNorm has one"),
        ({"norm": 1}, {"query_gamma": GAMMA, "key_gamma": GAMMA}, "kv_heads is 0, so x holds none"),
        ({"norm": 2}, {"query_gamma": GAMMA, "query_beta": GAMMA.half()}, "bias has dtype float16"),
        ({}, {"query_gamma": GAMMA}, "only RMSNorm and LayerNorm have one"),
        ({"zero_centered_gamma": 1}, {}, "zero-centered"),
        ({"rope": RopeOptions(kv_heads=3)}, {}, "kv_heads is 3, and the input has 4 heads"),
    ],
)
def test_bad_options(ng, options, parameters, message):
    x, options = normal(1, 2, 4, 8), QkNormOptions(parameters=QkNormTensors(**parameters), **options)
    with pytest.raises(ApiError, match=f"^ng_qk_norm: .*{message}"):
        ng.qk_norm(x, None, 1e-6, options, blank(x.shape))


def test_bad_input(ng):
    x = normal(1, 2, 4, 8)
    with pytest.raises(ApiError, match="eps is -1"):
        ng.qk_norm(x, None, -1.0, None, blank(x.shape))
    with pytest.raises(ApiError, match=r"the head size is 1025\. Pass heads of at most 1024"):
        ng.qk_norm(normal(1, 1, 1, 1025), None, 0.0, None, blank([1, 1, 1, 1025]))
    with pytest.raises(ApiError, match="query norm's weight is asked for, but this norm has no such parameter"):
        ng.qk_norm_backward(x, x, None, 0.0, None, blank(x.shape), QkNormTensors(query_gamma=blank([8])))
