"""The time of a training step of small TransformerLayers, which the host bounds, eager and under torch.compile."""

import argparse
import statistics
import time
from typing import Any

import torch

import narrowgauge.torch as ng
from narrowgauge.recipe import DelayedScaling, Float8CurrentScaling, Recipe

RECIPES = {"Current scaling": Float8CurrentScaling(), "Delayed scaling": DelayedScaling()}
MODES = {"Eager": None, "Compiled": "default", "`reduce-overhead`": "reduce-overhead"}


def milliseconds(model: torch.nn.Module, x: torch.Tensor, recipe: Recipe, mode: str | None, steps: int = 20) -> float:
    """The median of five runs of steps that follow each other without a wait, after one that warms up."""
    forward = model if mode is None else torch.compile(model, mode=mode, fullgraph=True)
    gradient, leaves, times = torch.randn_like(x), [x, *model.parameters()], []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(steps):
            for leaf in leaves:
                leaf.grad = None
            with ng.autocast(recipe=recipe):
                y = forward(x)
            y.backward(gradient)
        if x.is_cuda:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / steps * 1e3)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=768)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    options = parser.parse_args()
    hidden = options.hidden
    settings: dict[str, Any] = {"hidden_dropout": 0, "attention_dropout": 0, "params_dtype": torch.bfloat16}
    layers = (ng.TransformerLayer(hidden, 4 * hidden, hidden // 64, **settings) for _ in range(options.layers))
    model = torch.nn.Sequential(*layers)
    x = next(model.parameters()).new_empty(options.tokens, 1, hidden).normal_().requires_grad_()
    print(f"| Recipe | {' | '.join(MODES)} |\n|---|{'---|' * len(MODES)}")
    for name, recipe in RECIPES.items():
        times = (f"{milliseconds(model, x, recipe, mode):.2f} ms" for mode in MODES.values())
        print(f"| {name} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
