"""The host's time for a call of a tiny layer, as narrowgauge's and under Transformer Engine's import path."""

import importlib
import time
import timeit

import torch

from narrowgauge import compat

LAYERS = {"Linear": (16, 16), "LayerNormMLP": (16, 16), "TransformerLayer": (16, 16, 1)}
FRONT_ENDS = "narrowgauge.torch", "transformer_engine.pytorch"


def microseconds(layers: list[torch.nn.Module], x: torch.Tensor, rounds: int = 100, calls: int = 50) -> list[float]:
    """The least for each, of rounds in which they take turns."""
    timers = [timeit.Timer("layer(x)", timer=time.thread_time, globals={"layer": each, "x": x}) for each in layers]
    times = [[timer.timeit(calls) / calls * 1e6 for timer in timers] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


@torch.no_grad()
def main() -> None:
    compat.enable()
    print(f"| Layer | `{FRONT_ENDS[0]}` | `{FRONT_ENDS[1]}` |\n|---|---|---|")
    for name, sizes in LAYERS.items():
        layers = [getattr(importlib.import_module(each), name)(*sizes, device="cpu").eval() for each in FRONT_ENDS]
        ours, theirs = microseconds(layers, torch.ones(1, 1, 16))
        print(f"| `{name}` | {ours:.1f} µs | {theirs:.1f} µs |")


if __name__ == "__main__":
    main()
