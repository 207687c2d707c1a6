"""What a new process's first step of an FP8 layer costs beyond a later one, with cold and with warm disk caches.

python benchmarks/first_step.py

The caches are ours and the CUDA driver's, both in a temporary folder. Prints Markdown tables.
"""

import argparse
import builtins
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch

import narrowgauge.torch as ng
from narrowgauge import _native, _plans
from narrowgauge.cli.bench.baselines import LayerSize
from narrowgauge.cli.bench.harness import random_leaf, training_step
from narrowgauge.cli.bench.layer_rows import LARGE, our_layer
from narrowgauge.cli.bench.timing import Step, seconds_per_call
from narrowgauge.recipe import DelayedScaling, Recipe

Seconds = dict[str, float]

# The functions whose time in the first step is shown apart from the rest.
PARTS: list[tuple[str, object, str]] = [
    ("Python's imports", builtins, "__import__"),
    ("Planning forward: our kernels, and any graph of cuDNN's", _plans.Description, "run"),
    ("Planning backward: the same", _plans.Description, "run_after"),
    ("First runs: allocation, and cuBLASLt's choices", _plans.Plan, "try_run"),
]


class Clock(threading.local):
    """Gives each moment of a thread to the innermost of the parts that it is in."""

    def __init__(self, seconds: Counter[str]) -> None:
        self._seconds: Any = seconds
        self._inner = 0.0

    def timing(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start, earlier, self._inner = time.perf_counter(), self._inner, 0.0
            try:
                return function(*args, **kwargs)
            finally:
                elapsed = time.perf_counter() - start
                self._seconds[part] += elapsed - self._inner
                self._inner = earlier + elapsed

        return timed


@contextlib.contextmanager
def timing_parts() -> Iterator[Counter[str]]:
    seconds = Counter(dict.fromkeys((part for part, _, _ in PARTS), 0))
    clock = Clock(seconds)
    with contextlib.ExitStack() as patches:
        for part, owner, name in PARTS:
            patches.enter_context(mock.patch.object(owner, name, clock.timing(part, getattr(owner, name))))
        yield seconds


def step_of(module: torch.nn.Module, recipe: Recipe | None, *inputs: torch.Tensor, **options: torch.Tensor) -> Step:
    """For a module whose result has as many elements as its first input."""

    def forward() -> torch.Tensor:
        with ng.autocast(recipe is not None, recipe=recipe):
            out: torch.Tensor = module(*inputs, **options)
        return out.view_as(inputs[0])

    return training_step(forward, [*inputs, *module.parameters()], torch.randn_like(inputs[0]))


def start_libraries(device: torch.device) -> Seconds:
    """Starts them one by one, with the least work that does so."""
    libraries = ("NVRTC", "cuBLASLt") if device.type == "cuda" else ("OpenBLAS",)
    steps: dict[str, Step] = {f"Opening {name}": partial(_native.library.library_info, name) for name in libraries}
    linear = ng.Linear(64, 64, bias=False, params_dtype=torch.bfloat16, device=device)
    steps["A tiny Linear, which starts cuBLASLt"] = step_of(linear, None, random_leaf(device, 64, 64))
    return {name: seconds_per_call(step, 1, device) for name, step in steps.items()}


def first_step(size: LayerSize, device: torch.device, one_by_one: bool) -> Seconds:
    layer, x = our_layer(size, device), random_leaf(device, size.batch, size.length, size.hidden)
    angles = ng.RotaryPositionEmbedding(size.head_size).to(device)(size.length)
    step = step_of(layer, DelayedScaling(), x, rotary_pos_emb=angles)
    # Any model pays this: autograd starts its threads, and a backward() with a gradient imports SymPy.
    plain = training_step(lambda: 2 * x, [x], torch.ones_like(x))
    seconds = {"Beforehand: PyTorch's first backward, of 2 * x": seconds_per_call(plain, 1, device)}
    if one_by_one:
        seconds |= {f"Beforehand: {name}": value for name, value in start_libraries(device).items()}
    with timing_parts() as parts:
        first = seconds_per_call(step, 1, device)
    later = statistics.median(seconds_per_call(step, 1, device) for _ in range(5))
    totals = {"The first step": first, "A later step": later, "**The difference**": first - later}
    return {**seconds, **parts, "The rest": first - sum(parts.values()), **totals}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda", help="(cuda; the CPU gets a tiny layer)")
    parser.add_argument("--pause", action="store_true", help="wait for a line of input before timing")
    args = parser.parse_args()
    size = LARGE if args.device.type == "cuda" else replace(LARGE, hidden=256, ffn=256, length=16)

    runs = {"Cold (limit 15 s)": False, "Warm (limit 1 s)": False, "Warm, libraries started first": True}
    columns: dict[str, Seconds] = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(NARROWGAUGE_CACHE_DIR=f"{folder}/narrowgauge", CUDA_CACHE_PATH=f"{folder}/cuda")
        processes = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in runs]
        for importing in [process.submit(os.getpid) for process in processes]:
            importing.exception()
        if args.pause:
            sys.stdin.readline()
        for process, (title, one_by_one) in zip(processes, runs.items(), strict=True):
            try:
                columns[title] = process.submit(first_step, size, args.device, one_by_one).result()
            except Exception:
                traceback.print_exc()
            process.shutdown()

    print("| Seconds |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for part in max(columns.values(), key=len, default={}):
        cells = (f"{column[part]:.3f}" if part in column else "" for column in columns.values())
        print(f"| {part} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
