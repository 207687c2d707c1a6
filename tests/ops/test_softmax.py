import pytest
import torch

from support.bounds import WIDE, U, assert_within
from support.c_api import ApiError, SoftmaxOptions
from support.layouts import LAYOUTS, blank, laid_out, normal
from support.softmax import CAUSALITIES, check

BF16 = torch.bfloat16


def some(*shape):
    return torch.rand(shape) < 0.3


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("keys", [64, 77])
def test_dtypes(ng, dtype, keys):
    check(ng, normal(2, 3, 5, keys, dtype=dtype, scale=4), mask=some(2, 1, 5, keys))


@pytest.mark.parametrize("keys", [1, 7, 9, 128, 263, 1024, 2055, 32768, 32776, 70001])
def test_lengths(ng, keys):
    """The last two do not fit in registers. The scores rise along a row, so its maximum keeps changing."""
    x = (normal(1, 1, 3, keys) + torch.linspace(0, 20, keys)).to(BF16)
    check(ng, x, causal="bottom_right", offsets=normal(1) + 15)


@pytest.mark.parametrize("causal", CAUSALITIES[1:])
@pytest.mark.parametrize(("queries", "keys"), [(64, 64), (1, 64), (5, 77), (90, 77), (70, 64), (3, 70001)])
def test_causal_rectangles(ng, queries, keys, causal):
    """With more queries than keys, the bottom right leaves the first rows empty."""
    check(ng, normal(1, 2, queries, keys, dtype=BF16), causal=causal)


@pytest.mark.parametrize("keys", [64, 77])
@pytest.mark.parametrize("shape", [(2, 3, 5, -1), (2, 1, 1, -1), (1, 3, 5, -1), (5, -1), (2, 1, 5, 1), ()], ids=str)
def test_masks_broadcast(ng, shape, keys):
    mask = some(*[keys if size < 0 else size for size in shape])
    check(ng, normal(2, 3, 5, keys, dtype=BF16), mask=mask, causal="bottom_right")


def test_masks_of_any_layout_and_any_true_byte(ng):
    x = normal(2, 3, 5, 64, dtype=BF16)
    for layout in LAYOUTS:
        check(ng, x, mask=laid_out(some(2, 1, 5, 64) * torch.tensor(128, dtype=torch.uint8), layout))


def test_a_mask_on_rows_too_long_for_registers(ng):
    mask = some(2, 32776)
    mask[1, :32768] = True
    check(ng, normal(2, 32776, dtype=BF16), mask=mask)


@pytest.mark.parametrize("keys", [64, 77, 70001])
def test_rows_with_nothing_left_give_zeros_and_zero_gradients(ng, keys):
    """Masked scores and their gradients may be anything, as they are in padding."""
    x, grad_y, mask = normal(3, keys, dtype=BF16), normal(3, keys, dtype=BF16), some(3, keys)
    mask[0] = True
    x[1] = -torch.inf
    x[mask], grad_y[mask] = torch.nan, torch.inf
    y, grad_x = check(ng, x, mask=mask, grad_y=grad_y)
    assert not y[:2].any()
    assert not grad_x[:2].any()


@pytest.mark.parametrize("scale", [-3.0, 0.0, 1e4])
def test_scales(ng, scale):
    check(ng, normal(4, 64, dtype=BF16), scale, mask=some(4, 64))


def test_the_largest_and_smallest_scores(ng):
    x, y = torch.zeros(2, 64), blank([2, 64])
    x[0, 3:5], x[1] = 3e38, torch.finfo(torch.float32).min
    ng.softmax(x, 1.0, None, y, None)
    assert torch.equal(y[0].nonzero().flatten(), torch.tensor([3, 4]))
    assert_within(torch.cat([y[0, 3:5] * 2, y[1] * 64]), torch.ones(66), 4 * U)


def test_not_a_number_spreads_over_its_row_alone(ng):
    x, y = normal(3, 64), blank([3, 64])
    x[1, 9] = torch.nan
    ng.softmax(x, 1.0, None, y, None)
    assert y.isnan().sum(1).tolist() == [0, 64, 0]


@pytest.mark.parametrize("shape", [(3,), (1, 3, 1, 1)], ids=str)
def test_offsets(ng, shape):
    mask = some(2, 1, 40, 64)
    mask[0, 0, 0] = True
    check(ng, normal(2, 3, 40, 64, dtype=BF16), mask=mask, offsets=normal(*shape, dtype=BF16) + 3)


@pytest.mark.parametrize("shape", [(0, 2, 3, 64), (2, 0, 3, 64), (2, 2, 0, 64), (2, 2, 3, 0)], ids=str)
def test_empty_tensors(ng, shape):
    check(ng, normal(*shape, dtype=BF16), mask=some(*shape), causal="top_left", offsets=normal(shape[1]))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(ng, layout):
    x = normal(2, 3, 5, 77, dtype=BF16)
    check(ng, laid_out(x, layout), mask=some(5, 77))
    check(ng, laid_out(x, layout), mask=some(5, 77), layout=layout, grad_y=laid_out(x, layout))


@pytest.mark.parametrize(
    ("shape", "scale", "options", "message"),
    [
        ((1, 1, 2, 3, 4), 1.0, {}, "Pass at most four dimensions"),
        ((), 1.0, {}, "1 or more dimensions"),
        ((3, 4), float("inf"), {}, "scale is inf"),
        ((3, 4), 1.0, {"causality": 3}, "options.causality is 3"),
        ((3, 4), 1.0, {"mask": torch.zeros(3, 4)}, "the mask has dtype float32"),
        ((3, 4), 1.0, {"mask": torch.zeros(4, 3).byte()}, r"shape \[4, 3\]. Pass one that broadcasts to .*\[3, 4\]"),
        ((3, 4), 1.0, {"mask": torch.zeros(2, 3, 4).byte()}, r"the mask has shape \[2, 3, 4\]"),
        ((1, 2, 3, 4), 1.0, {"offsets": torch.zeros(3)}, r"softmax_offset has shape \[3\]"),
    ],
)
def test_bad_input(ng, shape, scale, options, message):
    with pytest.raises(ApiError, match=f"^ng_softmax: .*{message}"):
        ng.softmax(normal(*shape), scale, SoftmaxOptions(**options), blank(shape), None)


def test_the_gradient_of_the_offsets_needs_their_shares(ng):
    y = normal(1, 2, 3, 4)
    with pytest.raises(ApiError, match=r"^ng_softmax_backward: offset_shares is missing"):
        ng.softmax_backward(y, y, None, 1.0, None, blank(y.shape), blank([2]))
