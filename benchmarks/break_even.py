"""Finds the size from which a converted linear layer is faster than `nn.Linear` in BF16. It needs a GPU.

A product's time grows with in * out, and that of quantizing its input and gradient with in + out. So a layer's
size is taken as the harmonic mean of its widths, 2 * in * out / (in + out), which for a square one is its width.
Times are wall times of an eager forward and backward pass, over a stack of layers.
"""

import argparse
import copy
import statistics
from collections.abc import Callable

import torch

import narrowgauge.torch as ng
from narrowgauge.cli.bench.timing import time_in_turn
from narrowgauge.recipe import Recipe

WIDTHS = [(1024, 1024), (768, 3072), (1536, 1536), (1024, 4096), (2048, 2048), (1536, 6144), (3072, 3072), (4096, 4096)]
LAYERS = 8


def step_of(stack: torch.nn.Module, x: torch.Tensor, recipe: Recipe | None) -> Callable[[], None]:
    gradient = torch.randn_like(x)

    def step() -> None:
        stack.zero_grad()
        x.grad = None
        with ng.autocast(enabled=recipe is not None, recipe=recipe):
            y = stack(x)
        y.backward(gradient)

    return step


def speedup(widths: tuple[int, int], tokens: int, recipe: Recipe) -> float:
    """The layers go from the first width to the second and back, in turn."""
    device = torch.device("cuda")
    shapes = [widths, widths[::-1]] * (LAYERS // 2)
    plain = torch.nn.Sequential(*[torch.nn.Linear(*shape, False, device, torch.bfloat16) for shape in shapes])
    converted = copy.deepcopy(plain)
    ng.convert(converted, min_size=0)
    x = torch.randn(tokens, widths[0], device=device, dtype=torch.bfloat16, requires_grad=True)
    ours, baseline = time_in_turn(step_of(converted, x, recipe), step_of(plain, x, None), device)
    return baseline.ms / ours.ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192, help="rows of the input")
    parser.add_argument("--recipes", nargs="+", default=["DelayedScaling", "Float8CurrentScaling"], metavar="CLASS")
    options = parser.parse_args()
    recipes = {name: getattr(ng.recipe, name)() for name in options.recipes}

    print(f"{torch.cuda.get_device_name()}, {options.tokens} tokens: BF16's time over each recipe's")
    print(f"{'widths':>12} {'size':>5}", *recipes, sep="  ")
    break_even: dict[str, int] = {}
    for widths in sorted(WIDTHS, key=statistics.harmonic_mean):
        size = round(statistics.harmonic_mean(widths))
        ratios = {name: speedup(widths, options.tokens, recipes[name]) for name in recipes}
        print(f"{widths!s:>12} {size:5}", *(f"{ratio:{len(name)}.2f}" for name, ratio in ratios.items()), sep="  ")
        break_even = {name: break_even.get(name, size) for name, ratio in ratios.items() if ratio > 1}
    for name in recipes:
        print(f"{name} is faster", f"from size {break_even[name]}" if name in break_even else "at none of these sizes")


if __name__ == "__main__":
    main()
