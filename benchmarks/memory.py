"""What each way to save memory holds and costs, on four large layers. Needs a GPU, and prints a Markdown table.

python benchmarks/memory.py
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

import narrowgauge.torch as ng
from narrowgauge.cli.bench.timing import seconds_per_call
from narrowgauge.recipe import DelayedScaling

LAYERS, HIDDEN, FFN, HEADS, KV_HEADS, BATCH, LENGTH = 4, 4096, 14336, 32, 8, 2, 4096
MIB = 1 << 20
ROUNDS = 7
RECIPE = DelayedScaling()


@dataclass(frozen=True)
class Option:
    name: str
    attention: bool = False
    mlp: bool = False
    whole: bool = False
    offloaded: int = 0


OPTIONS = (
    Option("None"),
    Option("`checkpoint_core_attention`", attention=True),
    Option("`checkpoint_mlp`", mlp=True),
    Option("Both", attention=True, mlp=True),
    Option("`checkpoint` around each layer", whole=True),
    Option("Offload of one layer", offloaded=1),
    Option("Offload of one layer, and both options", attention=True, mlp=True, offloaded=1),
    Option("Offload of two layers, and `checkpoint`", whole=True, offloaded=2),
)


def large_layer() -> ng.TransformerLayer:
    return ng.TransformerLayer(
        HIDDEN,
        FFN,
        HEADS,
        KV_HEADS,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=torch.bfloat16,
        fuse_qkv_params=True,
        bias=False,
        activation="swiglu",
        normalization="RMSNorm",
        attn_input_format="bshd",
    )


def forward_of(layers: list[ng.TransformerLayer], option: Option) -> Callable[[torch.Tensor], torch.Tensor]:
    angles = ng.RotaryPositionEmbedding(HIDDEN // HEADS).cuda()(LENGTH)
    context, synchronize = ng.get_cpu_offload_context(option.offloaded > 0, option.offloaded, LAYERS)
    for layer in layers:
        layer.layernorm_mlp.checkpoint = option.mlp
    calls = [partial(layer, rotary_pos_emb=angles, checkpoint_core_attention=option.attention) for layer in layers]

    def forward(x: torch.Tensor) -> torch.Tensor:
        x = x.clone()  # As an embedding's output would be. Nothing can free a leaf.
        with ng.autocast(recipe=RECIPE):
            for call in calls:
                with context:
                    x = ng.checkpoint(call, x) if option.whole else call(x)
                x = synchronize(x)
        return x

    return forward


def measure(layers: list[ng.TransformerLayer], option: Option) -> tuple[float, float, float]:
    """For one layer, the MiB held between forward and backward, and a step's milliseconds; and the stack's peak."""
    forward = forward_of(layers, option)
    x = torch.randn(BATCH, LENGTH, HIDDEN, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    gradient = torch.randn_like(x)

    def step() -> int:
        """Gradients accumulate, so that they are no part of the peak."""
        y = forward(x)
        allocated = torch.cuda.memory_allocated() - y.nbytes
        y.backward(gradient)
        return allocated

    step()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    held, peak = step() - before, torch.cuda.max_memory_allocated() - before

    def timed() -> None:
        for leaf in (x, *[parameter for layer in layers for parameter in layer.parameters()]):
            leaf.grad = None
        step()

    seconds = statistics.median(seconds_per_call(timed, 1, x.device) for _ in range(ROUNDS))
    return held / MIB / LAYERS, 1e3 * seconds / LAYERS, peak / MIB


def main() -> None:
    layers = [large_layer() for _ in range(LAYERS)]
    print(f"Delayed scaling on {torch.cuda.get_device_name()}\n")
    print("| Option | Held, MiB a layer | Peak of the stack, MiB | Time, ms a layer |\n|---|--:|--:|--:|")
    for option in OPTIONS:
        held, ms, peak = measure(layers, option)
        print(f"| {option.name} | {held:,.0f} | {peak:,.0f} | {ms:.1f} |", flush=True)


if __name__ == "__main__":
    main()
