"""How a Transformer layer fares away from its benchmark rows. Prints a Markdown table.

python benchmarks/layer_variants.py

Each case has a process. They all compile side by side, which can take 60 GB of the GPU, and are then timed in turn.
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import cycle, product
from typing import Any

import torch

import narrowgauge.torch as ng
from narrowgauge.cli.bench.baselines import LayerSize
from narrowgauge.cli.bench.harness import random_leaf, training_step
from narrowgauge.cli.bench.layer_rows import Stacks, our_layer
from narrowgauge.cli.bench.timing import Step, seconds_per_call, time_in_turn
from narrowgauge.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Recipe

RECIPES = {"delayed": DelayedScaling(), "current": Float8CurrentScaling(), "block": Float8BlockScaling()}
ROUNDS, ROUND_SECONDS = 3, 0.03
GROWTH, MOST_GROWTH = 10, 11
MOST_ELEMENTS = 8192 * 4096  # Of an input. Wider layers get fewer tokens, to bound the time and the memory.
FAILED = "failed"


def sizes(hidden_sizes: list[int], most_tokens: int) -> list[LayerSize]:
    found = []
    for hidden, gpt_style, odd in product(hidden_sizes, (False, True), (False, True)):
        heads, tokens = max(hidden // 128, 4), min(most_tokens, MOST_ELEMENTS // hidden)
        ffn, kv_heads = (4 * hidden, heads) if gpt_style else (7 * hidden // 2, heads // 4)
        batch, length = (3, tokens // 3 | 1) if odd else (4, tokens // 4)
        found.append(LayerSize(hidden, ffn, heads, kv_heads, batch, length, gpt_style))
    return found


def release_memory() -> None:
    """To the other processes."""
    gc.collect()
    torch.cuda.empty_cache()


def attempt(work: Callable[[], list[str]], cells: int = 0) -> list[str]:
    """The cells that `work` gives. A failure is reported, and stops nothing else."""
    try:
        return work()
    except Exception:
        traceback.print_exc(-4)
        return [FAILED] * cells


def without_attention(layer: Any, recipe: Recipe, hidden: int, tokens: int) -> Step:
    """A step in which the queries stand in for attention's result."""
    x = random_leaf(layer.layernorm_mlp.fc1_weight.device, tokens, hidden)

    def forward() -> torch.Tensor:
        with ng.autocast(recipe=recipe):
            queries = layer.self_attention.layernorm_qkv(x)[:, :hidden]
            projected, _ = layer.self_attention.proj(queries)
            out: torch.Tensor = layer.layernorm_mlp(projected)[0]
        return out

    return training_step(forward, [x, *layer.parameters()], torch.randn_like(x))


def peak_bytes(step: Step, layer: torch.nn.Module) -> int:
    """What a step adds at its peak, the weights' gradients included."""
    layer.zero_grad()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - before


def warm(size: LayerSize, growth_recipe: str, device: torch.device) -> None:
    """Compiles what `measure` will run."""
    without_attention(our_layer(size, device), RECIPES[growth_recipe], size.hidden, growth_tokens(size))()
    stacks = Stacks(size, 1, device)
    for recipe in RECIPES.values():
        with contextlib.suppress(Exception):  # `measure` will report it.
            stacks.our_step(recipe)()
    baseline = stacks.baseline
    del stacks  # Ours need not stay while the baseline compiles.
    release_memory()
    baseline()


def speeds(size: LayerSize, device: torch.device) -> list[str]:
    """The baseline's time, and that over ours under each recipe."""
    torch.manual_seed(0)
    stacks, baselines = Stacks(size, 1, device), []

    def ratio(recipe: Recipe) -> list[str]:
        workload = stacks.workload(recipe)
        ours, baseline = time_in_turn(workload.ours, workload.baseline, device, ROUND_SECONDS, ROUNDS)
        baselines.append(baseline.ms)
        return [marked(baseline.ms / ours.ms, baseline.ms >= ours.ms)]

    ratios = [cell for recipe in RECIPES.values() for cell in attempt(partial(ratio, recipe), 1)]
    return [f"{statistics.median(baselines):.2f}" if baselines else FAILED, *ratios]


def growth_tokens(size: LayerSize) -> int:
    tokens = size.batch * size.length
    return min(tokens, 4096 - tokens % 2)


def growth(size: LayerSize, recipe: str, device: torch.device) -> list[str]:
    """Of the time and of the peak memory. Rounds are equally long for both counts, because a GPU slows as it warms."""
    layer, tokens = our_layer(size, device), growth_tokens(size)
    few, many = (without_attention(layer, RECIPES[recipe], size.hidden, count) for count in (tokens, GROWTH * tokens))
    few()
    many()
    rounds = [(seconds_per_call(many, 1, device), seconds_per_call(few, GROWTH, device)) for _ in range(ROUNDS)]
    slower = statistics.median(long / short for long, short in rounds)
    if device.type != "cuda":
        return [marked(slower, slower <= MOST_GROWTH), "not measured"]
    larger = peak_bytes(many, layer) / peak_bytes(few, layer)
    return [marked(figure, figure <= MOST_GROWTH) for figure in (slower, larger)]


def measure(size: LayerSize, growth_recipe: str, device: torch.device) -> list[str]:
    ratios = attempt(partial(speeds, size, device), 1 + len(RECIPES))
    release_memory()
    growths = attempt(partial(growth, size, growth_recipe, device), 2)
    return [*ratios, f"{growth_tokens(size):,}, {growth_recipe}", *growths]


def run_in(process: ProcessPoolExecutor, work: Callable[..., Any], *arguments: object) -> Any:
    try:
        return process.submit(work, *arguments).result()
    finally:
        process.submit(release_memory).result()


def marked(figure: float, within_limit: bool) -> str:
    return f"{figure:.2f}" if within_limit else f"**{figure:.2f}**"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hidden", type=int, nargs="+", default=[1024, 2048, 4096, 8192], help="(1024 to 8192)")
    parser.add_argument("--tokens", type=int, default=8192, help="the most in a case (8192)")
    parser.add_argument("--device", type=torch.device, default="cuda", help="(cuda)")
    parser.add_argument("--warm", action="store_true", help="only fill the disk caches")
    parser.add_argument("--pause", action="store_true", help="wait for a line of input before timing")
    args = parser.parse_args()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

    # A case's growth is measured under one recipe, and each hidden size meets them all.
    cases = list(zip(sizes(args.hidden, args.tokens), cycle(RECIPES)))
    processes = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in cases]
    start = time.perf_counter()
    with ThreadPoolExecutor(len(cases)) as threads:
        for process, case in zip(processes, cases, strict=True):
            threads.submit(attempt, partial(run_in, process, warm, *case, args.device))
    print(f"Compiled in {time.perf_counter() - start:.0f} s", flush=True)
    if args.warm:
        return
    if args.pause:
        sys.stdin.readline()

    start = time.perf_counter()
    print(f"\nCompiled BF16 PyTorch's time over ours, and the growth at {GROWTH} times the tokens without attention.")
    print("Bold figures miss their limits.\n")
    titles = "Hidden", "Style", "Tokens", "PyTorch, ms", *RECIPES, "Growth from", "Time", "Memory"
    print_row(*titles)
    print("|---" * len(titles) + "|")
    for process, (size, recipe) in zip(processes, cases, strict=True):
        cells = attempt(partial(run_in, process, measure, size, recipe, args.device), len(titles) - 3)
        print_row(size.hidden, "GELU" if size.gpt_style else "SwiGLU", f"{size.batch}×{size.length}", *cells)
    print(f"\nTimed in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
