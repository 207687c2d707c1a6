"""A stack of layers called eagerly, and under each way of graphing it. Needs a GPU, and prints a Markdown table.

python benchmarks/cuda_graphs.py
"""

import statistics

import torch

import narrowgauge.torch as ng
from narrowgauge.cli.bench import timing
from narrowgauge.cli.bench.baselines import LayerSize
from narrowgauge.cli.bench.harness import random_leaf, training_step
from narrowgauge.cli.bench.layer_rows import our_layer

SIZES = {
    "Hidden 768, 8×1024 tokens": LayerSize(hidden=768, ffn=2048, heads=12, kv_heads=12, batch=8, length=1024),
    "Hidden 256, 128 tokens": LayerSize(hidden=256, ffn=512, heads=4, kv_heads=4, batch=1, length=128),
}
WAYS = "Eager", "A callable for each layer", "One callable, results copied", "One callable", "The whole step"
LAYERS, ROUNDS, CALLS = 4, 5, 20
RECIPE = ng.recipe.DelayedScaling()


def step_of(size: LayerSize, way: str, device: torch.device) -> timing.Step:
    layers = torch.nn.ModuleList(our_layer(size, device) for _ in range(LAYERS))
    x = random_leaf(device, size.batch, size.length, size.hidden)
    keywords = {"rotary_pos_emb": ng.RotaryPositionEmbedding(size.head_size).to(device)(size.length)}

    def stack(out: torch.Tensor) -> torch.Tensor:
        for each in layers:
            out = each(out, **keywords)
        return out

    run = stack
    if way == "A callable for each layer":
        samples, sample_kwargs = [(x,)] * LAYERS, [keywords] * LAYERS
        ng.make_graphed_callables(tuple(layers), samples, sample_kwargs=sample_kwargs, enabled=True, recipe=RECIPE)
    elif way.startswith("One callable"):
        copies = way.endswith("copied")
        run = ng.make_graphed_callables(
            stack, (x,), enabled=True, recipe=RECIPE, _reuse_graph_input_output_buffers=copies
        )

    def forward() -> torch.Tensor:
        with ng.autocast(recipe=RECIPE):
            return run(x)

    step = training_step(forward, [x, *layers.parameters()], torch.randn_like(x))
    step()
    return timing.replayed(step, 1, device) if way == "The whole step" else step


def milliseconds(size: LayerSize, device: torch.device) -> list[float]:
    """For a layer, in each way. The ways take turns, and the first round is a warm-up."""
    steps = [step_of(size, way, device) for way in WAYS]
    rounds = [[timing.seconds_per_call(step, CALLS, device) for step in steps] for _ in range(1 + ROUNDS)]
    return [1e3 * statistics.median(seconds) / LAYERS for seconds in zip(*rounds[1:], strict=True)]


def main() -> None:
    columns = [milliseconds(size, torch.device("cuda")) for size in SIZES.values()]
    print(f"{torch.cuda.get_device_name()}\n\n| Way | {' | '.join(SIZES)} |\n|{'---|' * (1 + len(SIZES))}")
    for way, *times in zip(WAYS, *columns, strict=True):
        print(f"| {way} | {' | '.join(f'{time:.3f}' for time in times)} |")


if __name__ == "__main__":
    main()
