import pytest
import torch

import narrowgauge.torch as ng
from support.bounds import U, assert_same_bits, assert_within, rounded
from support.routing import Routes, mask_of, random_ids

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3 = torch.float8_e4m3fn
MAP_TYPES = ["mask", "index"]


def routing(tokens, experts, topk, map_type):
    ids = random_ids(tokens, experts, topk)
    return mask_of(ids, experts) if map_type == "mask" else ids.int()


def leaf(values, device):
    return values.to(device, copy=True).requires_grad_()


def assert_sums(actual, routes, rows, weights=None):
    """`actual` is the weighted sum of each token's rows."""
    rows, weights = rows.double(), None if weights is None else weights.double()
    exact = routes.unpermute(rows, weights)
    size = routes.unpermute(rows.abs(), None if weights is None else weights.abs())
    assert_within(actual, exact, rounded(exact, (routes.shape[1] + 1) * U * size, actual.dtype))


# Tokens, experts, topk, width, dtype and num_out_tokens.
CASES = {
    "plain": (70, 8, 2, 64, BF16, -1),
    "several pieces": (9, 5, 3, 2056, BF16, -1),
    "odd width": (33, 6, 3, 131, FP16, -1),
    "more choices than lanes": (5, 70, 37, 12, FP32, -1),
    "dropped": (8, 4, 2, 16, BF16, 10),
    "all dropped": (8, 4, 2, 16, BF16, 0),
    "rows to spare": (8, 4, 2, 272, BF16, 60),
    "one expert": (3, 1, 1, 8, BF16, -1),
    "no tokens": (0, 4, 2, 16, BF16, -1),
    "no tokens but rows": (0, 4, 2, 16, BF16, 3),
    "no width": (8, 4, 2, 0, BF16, -1),
}


@pytest.mark.parametrize("map_type", MAP_TYPES)
@pytest.mark.parametrize("case", CASES)
def test_permute(case, map_type, device):
    tokens, experts, topk, width, dtype, rows = CASES[case]
    routing_map = routing(tokens, experts, topk, map_type)
    routes = Routes.of(routing_map, map_type, rows)
    x, grad = torch.randn(tokens, width).to(dtype), torch.randn(routes.rows, width).to(dtype)
    inp = leaf(x, device)

    y, row_id_map = ng.moe_permute(inp, routing_map.to(device), rows, map_type=map_type)
    y.backward(grad.to(device))

    assert_same_bits(y, routes.permute(x))
    assert_same_bits(row_id_map, routes.row_id_map())
    assert_sums(inp.grad, routes, grad)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("map_type", MAP_TYPES)
@pytest.mark.parametrize("case", CASES)
def test_unpermute(case, map_type, weighted, device):
    tokens, experts, topk, width, dtype, rows = CASES[case]
    routes = Routes.of(routing(tokens, experts, topk, map_type), map_type, rows)
    x, grad = torch.randn(routes.rows, width).to(dtype), torch.randn(tokens, width).to(dtype)
    weights = torch.rand(routes.shape) if weighted else torch.ones(routes.shape)
    inp, merging = leaf(x, device), leaf(weights, device) if weighted else None

    y = ng.moe_unpermute(inp, routes.row_id_map().to(device), merging, torch.Size([tokens, width]), map_type)
    y.backward(grad.to(device))

    assert_sums(y, routes, x, weights)
    exact = leaf(x.double(), "cpu"), leaf(weights.double(), "cpu")
    grad_x, grad_weights = torch.autograd.grad(routes.unpermute(*exact), exact, grad.double())
    assert_within(inp.grad, grad_x, rounded(grad_x, U * grad_x.abs(), dtype))
    if weighted:
        (size,) = torch.autograd.grad(routes.unpermute(x.double().abs(), exact[1]), exact[1], grad.double().abs())
        assert_within(merging.grad, grad_weights, 80 * U * size)


@pytest.mark.parametrize("map_type", MAP_TYPES)
def test_rows_past_the_capacity_are_dropped_both_ways(map_type, device):
    """NVIDIA/TransformerEngine#3346: with a mask, they were written past the end."""
    ids = torch.tensor([[0, 1], [2, 3]] * 4)
    x = torch.arange(1.0, 9, device=device)[:, None].expand(8, 4)
    routing_map = mask_of(ids, 4) if map_type == "mask" else ids
    y, row_id_map = ng.moe_permute(x, routing_map.to(device), 10, map_type=map_type)
    back = ng.moe_unpermute(y, row_id_map, restore_shape=x.shape, map_type=map_type)
    assert y[:, 0].tolist() == [1, 3, 5, 7, 1, 3, 5, 7, 2, 4]
    assert back[:, 0].tolist() == [2, 2, 6, 4, 10, 0, 14, 0]


@pytest.mark.parametrize(("dtype", "rows"), [(FP32, -1), (BF16, 50), (torch.float64, 400)])
def test_probabilities_go_with_their_tokens(dtype, rows, device):
    mask = torch.rand(40, 35) < 0.1
    routes = Routes.of(mask, "mask", rows)
    x, probs, grad = torch.randn(40, 8), torch.rand(40, 35, dtype=dtype), torch.randn(routes.rows, dtype=dtype)
    given = leaf(probs, device)

    y, permuted, _ = ng.moe_permute_with_probs(x.to(device), given, mask.int().to(device), rows)
    permuted.backward(grad.to(device))

    assert_same_bits(y, routes.permute(x))
    assert_same_bits(permuted, routes.permute_probs(probs))
    expected = torch.zeros_like(probs).index_put((routes.tokens, routes.columns), grad[: len(routes.tokens)])
    assert_same_bits(given.grad, expected)


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.uint8, width) for width in (3, 6, 12, 24)] + [(FP16, 6), (torch.int64, 3)]
)
def test_any_bits_move_at_any_alignment(dtype, width, device):
    mask, x = routing(9, 4, 2, "mask"), torch.randint(1, 200, (9, width)).to(dtype)
    y, _ = ng.moe_permute(x.to(device), mask.to(device), 20)
    assert_same_bits(y, Routes.of(mask, "mask", 20).permute(x))


@pytest.mark.parametrize(("tokens", "experts"), [(4200, 9), (70, 300)])
def test_maps_of_large_transposed_masks(tokens, experts, device):
    mask = (torch.rand(experts, tokens) < 0.3).T
    _, row_id_map = ng.moe_permute(torch.zeros(tokens, 0, device=device), mask.to(device))
    assert_same_bits(row_id_map, Routes.of(mask, "mask").row_id_map())


@pytest.mark.parametrize("experts", [3, 1024, 1025, 2**20])
def test_ids_are_sorted_stably_whatever_their_range(experts, device):
    ids = torch.randint(experts, (40,))[torch.randint(40, (700, 3))]
    ids[5, 1] = experts - 1
    _, row_id_map = ng.moe_permute(torch.zeros(700, 0, device=device), ids.to(device), map_type="index")
    assert_same_bits(row_id_map, Routes.of(ids, "index").row_id_map())


def test_the_number_of_tokens_needs_no_restore_shape(device):
    ids, x, weights = random_ids(6, 4, 2), torch.randn(12, 8), torch.rand(6, 2)
    by_ids, by_mask = Routes.of(ids, "index"), Routes.of(mask_of(ids, 4), "mask")
    rows, row_id_map = x.to(device), by_ids.row_id_map().to(device)
    assert_sums(ng.moe_unpermute(rows, by_mask.row_id_map().to(device)), by_mask, x)
    assert_sums(ng.moe_unpermute(rows, row_id_map, probs=weights.to(device), map_type="index"), by_ids, x, weights)
    assert_same_bits(ng.moe_unpermute(rows, row_id_map, map_type="index"), x[by_ids.row_id_map()])


def test_tokens_and_probabilities_may_have_several_axes(device):
    mask, x = routing(6, 4, 2, "mask"), torch.randint(9, (2, 3, 8)).float()
    inp, probs = leaf(x, device), leaf(torch.full((2, 3, 4), 0.5), device)
    rows, permuted, row_id_map = ng.moe_permute_with_probs(inp, probs, mask.to(device))
    y = ng.moe_unpermute(rows, row_id_map, probs, x.shape)
    (y.sum() + permuted.sum()).backward()
    assert_same_bits(y, x)
    assert_same_bits(inp.grad, torch.ones_like(x))
    assert_same_bits(probs.grad, mask.view(2, 3, 4) * (1 + x.sum(2, keepdim=True)))


def test_only_the_weights_need_a_gradient(device):
    routes = Routes.of(random_ids(6, 4, 2), "index")
    x, weights = torch.randint(9, (12, 8)).float(), leaf(torch.rand(6, 2), device)
    ng.moe_unpermute(x.to(device), routes.row_id_map().to(device), weights, (2, 3, 8), "index").sum().backward()
    assert_same_bits(routes.permute_probs(weights.grad.cpu()), x.sum(1))


@pytest.mark.parametrize("form", ["list", "host", "device"])
@pytest.mark.parametrize("chunks", [1, 7, 1100])
def test_sort_chunks(chunks, form, device):
    sizes, order = torch.randint(4 if chunks < 100 else 2, (chunks,)), torch.randperm(chunks).int()
    pieces = torch.arange(sizes.sum()).split(sizes.tolist())
    source = torch.cat([pieces[i] for i in order])
    x, probs = torch.randn(len(source), 8).to(BF16), torch.rand(len(source))
    inp, given = leaf(x, device), leaf(probs, device)
    arguments = [t.tolist() if form == "list" else t if form == "host" else t.to(device) for t in (sizes, order)]

    y, permuted = ng.moe_sort_chunks_by_index_with_probs(inp, given, *arguments)
    torch.autograd.backward((y, permuted), (y.detach(), permuted.detach()))

    assert_same_bits(y, x[source])
    assert_same_bits(permuted, probs[source])
    assert_same_bits(inp.grad, x)
    assert_same_bits(given.grad, probs)
    assert_same_bits(ng.moe_sort_chunks_by_index(inp, *arguments), x[source])


QUANTIZERS = {
    "per tensor": lambda device: ng.Float8CurrentScalingQuantizer(E4M3, device),
    "runs": lambda _: ng.Float8BlockQuantizer(E4M3, block_scaling_dim=1),
    "mxfp8": lambda _: ng.MXFP8Quantizer(E4M3),
    "nvfp4": lambda _: ng.NVFP4Quantizer(),
    "squares": lambda _: ng.Float8BlockQuantizer(E4M3, block_scaling_dim=2),
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_quantized_tokens_keep_their_values(name, device):
    mask = routing(21, 4, 2, "mask")
    routes = Routes.of(mask, "mask", 45)
    x = leaf((torch.randn(21, 288) * torch.logspace(-1, 1, 21)[:, None]).to(BF16), device)
    probs, grad = leaf(torch.rand(21, 4), device), torch.randn(45, 288).to(BF16)
    quantized = QUANTIZERS[name](device)(x)

    y, permuted, row_id_map = ng.moe_permute_with_probs(quantized, probs, mask.to(device), 45)
    torch.autograd.backward((y, permuted), (grad.to(device), torch.ones_like(permuted)))

    assert type(y) is (torch.Tensor if name == "squares" else type(quantized))
    values = routes.permute(quantized.dequantize().detach().cpu())
    assert_same_bits(y.detach() * 1, values)
    assert_sums(x.grad, routes, grad)
    assert_same_bits(probs.grad, mask.float())
    assert_sums(ng.moe_unpermute(y, row_id_map), routes, values)


def test_a_write_to_permuted_codes_leaves_their_source_alone(device):
    quantized = QUANTIZERS["per tensor"](device)(torch.randn(4, 16, device=device))
    before = quantized.dequantize()
    moved = ng.moe_sort_chunks_by_index(quantized, [1, 3], [1, 0])
    assert_same_bits(moved.dequantize(), before.roll(-1, 0))
    moved.quantize_(100 * before)
    assert_same_bits(quantized.dequantize(), before)


X, MASK = torch.ones(4, 8), torch.ones(4, 2, dtype=torch.bool)
MAP = Routes.of(MASK, "mask").row_id_map()
BAD_CALLS = {
    "map_type is 'list'": lambda on: ng.moe_permute(on(X), on(MASK), map_type="list"),
    r"routing_map has shape \[3, 2\], but inp has 4": lambda on: ng.moe_permute(on(X), on(MASK[:3])),
    "routing_map has dtype float32": lambda on: ng.moe_permute(on(X), on(MASK.float())),
    "routing_map has dtype uint8 or bool": lambda on: ng.moe_permute(on(X), on(MASK), map_type="index"),
    "num_out_tokens is -2": lambda on: ng.moe_permute(on(X), on(MASK), -2),
    "max_token_num is 3": lambda on: ng.moe_permute(on(X), on(MASK), 8, 3),
    r"probs has shape \[4, 8\]": lambda on: ng.moe_permute_with_probs(on(X), on(X), on(MASK)),
    "and map_type 'index'": lambda on: ng.moe_unpermute(on(X), on(MAP), map_type="index"),
    r"restore_shape is \[4, 9\]": lambda on: ng.moe_unpermute(on(X), on(MAP), None, (4, 9)),
    "but there are 5 tokens": lambda on: ng.moe_unpermute(on(X), on(MAP), None, (5, 8)),
    "merging_probs is given too": lambda on: ng.moe_unpermute(on(X), on(MAP), on(X), probs=on(X)),
    "split_sizes adds up to 5": lambda on: ng.moe_sort_chunks_by_index(on(X), [2, 3], [1, 0]),
    r"split_sizes\[0\] is -1": lambda on: ng.moe_sort_chunks_by_index(on(X), [-1, 5], on(torch.arange(2))),
    "split_sizes is empty": lambda on: ng.moe_sort_chunks_by_index(on(X), [], []),
    r"sorted_index\[1\] is 2\.": lambda on: ng.moe_sort_chunks_by_index(on(X), [2, 2], [1, 2]),
    r"sorted_index\[1\] is 1 again": lambda on: ng.moe_sort_chunks_by_index(on(X), [2, 2], [1, 1]),
    r"sorted_index has shape \[1\]": lambda on: ng.moe_sort_chunks_by_index(on(X), [2, 2], [0]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_named(message, device):
    with pytest.raises(ValueError, match=f"^moe_.*{message}"):
        BAD_CALLS[message](lambda tensor: tensor.to(device))


@pytest.mark.parametrize("bad", [-1, 2**20, 2**32])
def test_the_cpu_names_an_id_out_of_range(bad):
    with pytest.raises(ValueError, match=rf"moe_permute: routing_map\[2, 0\] is {bad}\."):
        ng.moe_permute(X, torch.tensor([[0], [1], [bad], [0]]), map_type="index")


@pytest.mark.parametrize(("column", "message"), [(0, "to row 99"), (2, "to expert 99"), (4, "a count of 99")])
def test_the_cpu_names_a_bad_entry_of_a_map(column, message):
    with pytest.raises(ValueError, match=f"moe_unpermute: row_id_map .* token 0 {message}"):
        ng.moe_unpermute(torch.ones(8, 8), MAP.index_fill(1, torch.tensor(column), 99))


@pytest.mark.gpu
@pytest.mark.parametrize("largest", [1, 5000])
def test_a_gpu_drops_ids_out_of_range(largest):
    x = torch.arange(1.0, 6, device="cuda")[:, None]
    ids = torch.tensor([[largest], [-1], [2**32], [0], [2**20]], device="cuda")
    y, row_id_map = ng.moe_permute(x, ids, map_type="index")
    assert y.flatten().tolist() == [4, 1, 0, 0, 0]
    assert row_id_map.tolist() == [1, -1, -1, 0, -1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "order", "expected"),
    [
        ([1, 2], [1, 0], [2, 3, 1, 0]),
        ([-5, 2**40], [1, 0], [1, 2, 3, 4]),
        ([3, 3], [1, 0], [4, 0, 0, 1]),
        ([2, 2], [9, 1], [3, 4, 0, 0]),
        ([1, 3], [0, 0], [1, 0, 0, 0]),
    ],
)
def test_a_gpu_keeps_bad_chunks_in_bounds(sizes, order, expected):
    x, sizes, order = (torch.tensor(values, device="cuda") for values in ([[1.0], [2], [3], [4]], sizes, order))
    assert ng.moe_sort_chunks_by_index(x, sizes, order).flatten().tolist() == expected


@pytest.mark.gpu
def test_a_gpu_drops_bad_entries_of_a_map():
    row_id_map = torch.tensor([[0, 99, 0, 1, 2], [1, 2, -7, 1, 99], [3, 3, 0, 1, -4]], dtype=torch.int32)
    x, weights = leaf(torch.arange(1.0, 5)[:, None], "cuda"), leaf(torch.ones(3, 2), "cuda")
    y = ng.moe_unpermute(x, row_id_map.cuda(), weights)
    y.sum().backward()
    assert y.flatten().tolist() == [1, 3, 0]
    assert x.grad.flatten().tolist() == [1, 0, 1, 0]
    assert weights.grad.tolist() == [[1, 0], [0, 3], [0, 0]]


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("map_type", MAP_TYPES)
def test_a_graph_follows_new_routes(map_type):
    x, routing_map = torch.randn(50, 64).to(BF16), routing(50, 8, 2, map_type).cuda()
    inp, graph = x.cuda(), torch.cuda.CUDAGraph()
    ng.moe_permute(inp, routing_map, 100, map_type=map_type)
    with torch.cuda.graph(graph):
        y, _ = ng.moe_permute(inp, routing_map, 100, map_type=map_type)
    routing_map.copy_(routing(50, 8, 2, map_type))
    graph.replay()
    assert_same_bits(y, Routes.of(routing_map.cpu(), map_type).permute(x))


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("map_type", MAP_TYPES)
def test_more_than_four_billion_permuted_elements(map_type):
    tokens, topk, width = 2**16 + 64, 8, 8192
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 25 << 30:
        pytest.skip("needs 25 GiB of free GPU memory")
    routing_map = routing(tokens, 16, topk, map_type)
    routes = Routes.of(routing_map, map_type)
    x = torch.randint(-3, 4, (tokens, width), dtype=BF16, device="cuda").requires_grad_()
    weights = torch.full(routes.shape, 1 / topk, device="cuda", requires_grad=True)

    y, row_id_map = ng.moe_permute(x, routing_map.cuda(), tokens * topk, map_type=map_type)
    back = ng.moe_unpermute(y, row_id_map, weights, map_type=map_type)
    back.backward(x.detach())

    assert torch.equal(y[-2000:], x[routes.tokens[-2000:]])
    assert torch.equal(back, x)
    assert torch.equal(x.grad, x)
    squares = x.detach().square().sum(1, dtype=FP32).cpu()
    assert torch.equal(routes.permute_probs(weights.grad.cpu()), squares[routes.tokens])
