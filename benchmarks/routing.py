"""Token movement and the router against a copy of as many bytes. Needs a GPU, and prints Markdown tables.

python benchmarks/routing.py
"""

from collections.abc import Callable
from functools import partial

import torch

import narrowgauge.torch as ng
from narrowgauge.torch import router

# Tokens, hidden size, experts and topk.
SHAPES = {"Mixtral": (8192, 4096, 8, 2), "DeepSeek-V3": (8192, 7168, 256, 8)}
CALLS = 10


def microseconds(step: Callable[[], object]) -> float:
    """The median time on the device, from a CUDA graph."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(CALLS):
            step()
    times: list[float] = []
    for _ in range(7):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / CALLS)
    return sorted(times)[len(times) // 2]


def report(name: str, step: Callable[[], object], moved: int) -> None:
    source = torch.zeros(moved // 2, dtype=torch.uint8, device="cuda")
    destination = torch.empty_like(source)
    ours, copy = microseconds(step), microseconds(lambda: destination.copy_(source))
    print(f"| {name} | {ours:.1f} | {copy:.1f} |", flush=True)


def both_ways(
    name: str, forward: Callable[[], torch.Tensor], leaves: list[torch.Tensor], moved: int, moved_back: int
) -> None:
    report(name, forward, moved)
    y = forward()
    grad = torch.randn_like(y)
    report(f"{name}, backward", lambda: torch.autograd.grad(y, leaves, grad, retain_graph=True), moved_back)


def time_movement(x: torch.Tensor, routing_map: torch.Tensor, topk: int, map_type: str) -> None:
    count = len(x) * topk
    rows, row_id_map = ng.moe_permute(x, routing_map, count, map_type=map_type)
    weights = torch.rand(routing_map.shape, device="cuda", requires_grad=True)
    moved = x.nbytes + rows.nbytes
    both_ways(f"permute, {map_type}", lambda: ng.moe_permute(x, routing_map, count, -1, map_type)[0], [x], moved, moved)
    both_ways(
        f"weighted unpermute, {map_type}",
        lambda: ng.moe_unpermute(rows, row_id_map, weights, map_type=map_type),
        [rows, weights],
        moved,
        moved + rows.nbytes,
    )


def time_shape(tokens: int, hidden: int, experts: int, topk: int) -> None:
    x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    logits = torch.randn(tokens, experts, device="cuda", requires_grad=True)
    _, mask = router.fused_topk_with_score_function(logits, topk, False, None, None, None, "softmax", None)
    time_movement(x, mask, topk, "mask")
    time_movement(x, logits.topk(topk).indices.int(), topk, "index")
    counts, order = torch.full([experts], tokens // experts, device="cuda"), torch.randperm(experts, device="cuda")
    report("chunk sort", lambda: ng.moe_sort_chunks_by_index(x, counts, order), 2 * x.nbytes)

    bias, size = torch.randn(experts, device="cuda"), logits.nbytes
    options = {
        "softmax": (None, None, None, "softmax", None),
        "grouped sigmoid": (min(8, experts // 2), topk // 2, 2.5, "sigmoid", bias),
    }

    def route(function: str) -> torch.Tensor:
        return router.fused_topk_with_score_function(logits, topk, False, *options[function])[0]

    for name in options:
        both_ways(f"top-k, {name}", partial(route, name), [logits], 2 * size + mask.nbytes, 3 * size + mask.nbytes)
    both_ways("loss", lambda: router.fused_moe_aux_loss(logits, counts, tokens, experts, topk, 1), [logits], size, size)


def main() -> None:
    print(torch.cuda.get_device_name())
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, shape in SHAPES.items():
            print(f"\n| {name} | µs | A copy, µs |\n|---|--:|--:|")
            time_shape(*shape)


if __name__ == "__main__":
    main()
