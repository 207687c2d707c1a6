"""The ops that choose experts and move rows. Small integers make every sum exact."""

import torch

from support import routing
from support.bounds import U, assert_same_bits, assert_within, rounded
from support.c_api import RouterOptions
from support.cases import for_all
from support.grouped import Split
from support.layouts import blank, normal
from support.products import integers
from support.references import leaf

INT32 = torch.int32


def routes_of(case):
    experts = case.size(40, 1)
    ids = routing.random_ids(case.size(140), experts, case.size(min(experts, 6), 1))
    map_type, rows = case.pick(["mask", "index"]), case.pick([ids.numel(), case.size(ids.numel() + 5)])
    routing_map = routing.mask_of(ids, experts) if map_type == "mask" else ids
    return routing_map, experts, routing.Routes.of(routing_map, map_type, rows)


def like(*tensors):
    return [blank(tensor.shape, tensor.dtype) for tensor in tensors]


@for_all
def test_maps(case):
    routing_map, experts, routes = routes_of(case)
    (row_id_map,) = like(expected := routes.row_id_map())
    if routes.map_type == "mask":
        given, counts = routing_map.to(case.pick([torch.bool, torch.uint8, INT32])), blank([experts], INT32)
        case.api.route_map_from_mask(given, routes.rows, row_id_map, counts)
        assert_same_bits(counts, routing_map.sum(0).int())
    else:
        case.api.route_map_from_ids(routing_map.to(case.pick([torch.int64, INT32])), experts, routes.rows, row_id_map)
    assert_same_bits(row_id_map, expected)


@for_all
def test_the_map_of_chunks(case):
    sizes = [case.size(70) for _ in range(case.size(9, 1))]
    order, row_id_map = torch.randperm(len(sizes)), blank([sum(sizes)], INT32)
    case.api.route_map_from_chunks(torch.tensor(sizes), order, row_id_map)
    chunks = torch.arange(sum(sizes)).split(sizes)
    assert_same_bits(row_id_map, torch.cat([chunks[index] for index in order]).argsort().int())


@for_all
def test_permutation(case):
    (_, _, routes), width, dtype, api = routes_of(case), case.size(140), case.dtype(), case.api
    x, rows = (integers(count, width, dtype=dtype) for count in (routes.shape[0], routes.rows))
    probs, of_rows = integers(*routes.shape, dtype=torch.float32), integers(routes.rows, dtype=torch.float32)
    row_id_map = routes.row_id_map()

    def by_token(values):
        return torch.zeros(routes.shape).index_put((routes.tokens, routes.columns), values[: len(routes.tokens)])

    api.permute(x, probs, row_id_map, *(permuted := like(rows, of_rows)))
    api.permute_backward(rows, of_rows, row_id_map, *(gradients := like(x, probs)))
    api.unpermute(rows, probs, row_id_map, *(merged := like(x)))
    api.unpermute_backward(x, rows, probs, row_id_map, *(merge_gradients := like(rows, probs)))

    x, rows = routes.permute(x.float()), rows.float()
    expected = [x, routes.permute_probs(probs), routes.unpermute(rows), by_token(of_rows)]
    expected += [routes.unpermute(rows, probs), x * routes.permute_probs(probs)[:, None], by_token((x * rows).sum(1))]
    for index, pair in enumerate(zip(permuted + gradients + merged + merge_gradients, expected, strict=True)):
        assert_within(*pair, 0, f"result {index}")


@for_all
def test_router(case):
    """Logits lie on a grid, so that no rounding decides a choice."""
    rows, experts, sigmoid = case.leading(20), case.size(140, 1), case.flag()
    logits = (torch.randint(-24, 25, [*rows, experts]) / 8).to(case.dtype())
    topk, grad, options = (
        case.size(experts, 1),
        normal(*logits.shape, dtype=logits.dtype),
        RouterOptions(score_function=sigmoid),
    )
    (probs, grad_logits), mask = like(logits, logits), blank([logits.shape[:-1].numel(), experts], torch.uint8)

    case.api.route(logits, topk, 1.5, options, probs, mask)
    case.api.route_backward(grad, logits, mask.detach(), topk, 1.5, options, grad_logits)

    exact, chosen = routing.route(wide := leaf(logits), topk, scale=1.5, function=["softmax", "sigmoid"][sigmoid])
    (exact_grad,) = torch.autograd.grad(exact, wide, grad.double())
    assert_same_bits(mask, chosen.byte().view(mask.shape))
    assert_within(probs, exact, rounded(exact, 64 * U * exact, logits.dtype))
    size = (exact * grad.abs()).sum(-1, keepdim=True)
    assert_within(grad_logits, exact_grad, rounded(exact_grad, 128 * U * size, logits.dtype), "grad_logits")


@for_all
def test_balance_loss(case):
    probs = integers(*case.leading(), experts := case.size(140, 1), dtype=case.dtype())
    counts, loss = torch.randint(9, [experts]).to(case.pick([torch.int64, INT32, torch.float32])), blank([1])
    problem = counts, 4, 256, 2, 0.0625  # A factor of one half.
    case.api.balance_loss(probs, *problem, loss)
    case.api.balance_loss_backward(torch.tensor([6.0]), *problem, *(gradients := like(probs)))
    assert loss.item() == (probs.double() * counts).sum().item() / 2
    assert_within(gradients[0], 3.0 * counts.expand(probs.shape), 0)


@for_all
def test_regrouping(case):
    count, cols = case.size(4, 1), case.size(140)
    before, after = (Split([case.size(130) for _ in range(count)]) for _ in "ab")
    x = normal(before.rows, cols, dtype=case.dtype())
    case.api.regroup(x, before.struct(), out := blank([after.rows, cols], x.dtype), after.struct())
    for given, moved in zip(before.parts(x), after.parts(out), strict=True):
        assert_same_bits(moved, torch.cat([given, torch.zeros_like(moved)])[: len(moved)])


@for_all
def test_rearranging(case):
    x, to_time_first = normal(case.size(70), case.size(9), case.size(140), dtype=case.dtype()), case.flag()
    expected = x.permute(2, 0, 1) if to_time_first else x.permute(1, 2, 0)
    case.api.rearrange(x, to_time_first, *(results := like(expected)))
    assert_same_bits(results[0], expected)
