"""The C entries for routing, in awkward layouts. tests/torch has the arithmetic at more shapes."""

import pytest
import torch

from support import routing
from support.bounds import U, assert_same_bits, assert_within
from support.c_api import Api, ApiError, RouterOptions
from support.layouts import LAYOUTS, blank, laid_out

BF16, INT32 = torch.bfloat16, torch.int32
SIGMOID, ALL_AMONG_ALL = 1, 2


def small_integers(*shape, dtype=BF16):
    """Their sums of products are exact."""
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_maps(layout, device):
    api, ids = Api(device).bitwise, routing.random_ids(45, 6, 3)
    mask = routing.mask_of(ids, 6)
    listed, counts, slotted, chunked = (blank(shape, INT32) for shape in ([45, 13], [6], [135], [5]))

    api.route_map_from_mask(laid_out(5 * mask.long(), layout), 100, listed, counts)
    api.route_map_from_ids(laid_out(ids, layout), 6, 100, slotted)
    api.route_map_from_chunks(*(laid_out(torch.tensor(values), layout) for values in ([2, 0, 3], [2, 0, 1])), chunked)

    assert_same_bits(listed, routing.Routes.of(mask, "mask", 100).row_id_map())
    assert_same_bits(counts, mask.sum(0).int())
    assert_same_bits(slotted, routing.Routes.of(ids, "index", 100).row_id_map())
    assert chunked.tolist() == [3, 4, 0, 1, 2]


def test_ids_are_held_to_the_number_of_experts():
    with pytest.raises(ApiError, match=r"ng_route_map_from_ids: routing_map\[1, 0\] is 4. .* from 0 to 3"):
        Api("cpu").route_map_from_ids(torch.tensor([[3], [4]]), 4, 2, blank([2], INT32))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_movement_and_its_gradients(layout, device):
    api, routes = Api(device), routing.Routes.of(routing.random_ids(11, 5, 2), "index", 25)
    row_id_map = laid_out(routes.row_id_map(), layout)
    x, rows, probs, of_rows = (
        laid_out(small_integers(*shape), layout) for shape in ([11, 24], [25, 24], [11, 2], [25])
    )

    def outputs(*likes):
        return [blank(like.shape, like.dtype, layout) for like in likes]

    def by_token(values):
        return torch.zeros(11, 2, dtype=BF16).index_put((routes.tokens, routes.columns), values[:22].to(BF16))

    api.permute(x, probs, row_id_map, *(results := outputs(rows, of_rows)))
    assert torch.equal(results[0], routes.permute(x))
    assert torch.equal(results[1], routes.permute_probs(probs))

    api.permute_backward(rows, of_rows, row_id_map, *(results := outputs(x, probs)))
    assert torch.equal(results[0], routes.unpermute(rows))
    assert torch.equal(results[1], by_token(of_rows))

    api.unpermute(rows, probs, row_id_map, *(results := outputs(x)))
    assert torch.equal(results[0], routes.unpermute(rows, probs))

    api.unpermute_backward(x, rows, probs, row_id_map, *(results := outputs(rows, probs)))
    assert torch.equal(results[0], routes.permute(x) * routes.permute_probs(probs)[:, None])
    assert torch.equal(results[1], by_token((routes.permute(x).double() * rows).sum(1)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_router(layout, device):
    api, logits, grad, bias = Api(device), torch.randn(7, 12), torch.randn(7, 12), 0.1 * torch.randn(12)
    exact = logits.double().requires_grad_()
    exact_probs, exact_mask = routing.route(exact, 4, False, 3, 2, 1.5, "sigmoid", bias)
    exact_probs.backward(grad.double())
    options = RouterOptions(score_function=SIGMOID, num_groups=3, group_topk=2, expert_bias=laid_out(bias, layout))
    probs, mask, grad_logits = (blank([7, 12], dtype, layout) for dtype in (torch.float32, torch.uint8, torch.float32))

    api.route(laid_out(logits, layout), 4, 1.5, options, probs, mask)
    api.route_backward(laid_out(grad, layout), laid_out(logits, layout), mask.clone(), 4, 1.5, options, grad_logits)

    assert torch.equal(mask, exact_mask.byte())
    assert_within(probs, exact_probs, 32 * U * exact_probs)
    assert_within(grad_logits, exact.grad, 64 * U * (exact_probs * grad.abs()).sum(1, keepdim=True))


def test_weights_for_all_need_no_mask_in_backward(device):
    logits, grad, result = torch.zeros(1, 2), torch.tensor([[4.0, 0.0]]), blank([1, 2])
    Api(device).route_backward(grad, logits, None, 1, 1.0, RouterOptions(weighting=ALL_AMONG_ALL), result)
    assert_within(result, torch.tensor([[1.0, -1.0]]), 8 * U)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_balance_loss(layout, device):
    api, probs, counts = Api(device), small_integers(9, 6, dtype=torch.float32), torch.randint(9, (6,))
    loss, grad_probs = blank([1]), blank([9, 6], layout=layout)
    problem = laid_out(counts, layout), 4, 8, 2, 2.0  # A factor of one half.

    api.balance_loss(laid_out(probs, layout), *problem, loss)
    api.balance_loss_backward(torch.tensor([6.0]), *problem, grad_probs)

    assert loss.item() == (probs * counts).sum().item() / 2
    assert torch.equal(grad_probs, 3.0 * counts.expand(9, 6))
