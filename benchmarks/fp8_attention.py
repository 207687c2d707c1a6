"""Times attention with and without `fp8_dpa`, and a whole layer with `fp8_dpa` and `fp8_mha`. It needs a GPU.

python benchmarks/fp8_attention.py
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

import narrowgauge.torch as ng
from narrowgauge.cli.bench.timing import Step, time_in_turn
from narrowgauge.recipe import DelayedScaling, Float8CurrentScaling

DEVICE = torch.device("cuda")
ROUND_SECONDS = 0.02
DELAYED = DelayedScaling()


class Case(NamedTuple):
    batch: int
    length: int
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    causal: bool = True
    window: int | None = None
    trains: bool = True
    recipe: DelayedScaling | Float8CurrentScaling = DELAYED


CASES = {
    "8x4096": Case(8, 4096),
    "8x4096, forward": Case(8, 4096, trains=False),
    "8x4096, current scaling": Case(8, 4096, recipe=Float8CurrentScaling()),
    "2x16384": Case(2, 16384),
    "2x16384, window 1024": Case(2, 16384, window=1024),
    "4x4096, no mask, 32 KV heads": Case(4, 4096, kv_heads=32, causal=False),
    "4x4096, head size 64": Case(4, 4096, head_size=64),
    "16x1024": Case(16, 1024),
}


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)


def step_of(
    module: torch.nn.Module, recipe: Any, inputs: list[torch.Tensor], gradient: torch.Tensor | None, **keywords: Any
) -> Step:
    leaves = [*inputs, *module.parameters()]

    def step() -> None:
        with torch.set_grad_enabled(gradient is not None), ng.autocast(recipe=recipe):
            out = module(*inputs, **keywords)
        if gradient is not None:
            torch.autograd.grad(out, leaves, gradient)

    return step


def compare(name: str, ours: Step, baseline: Step) -> None:
    fp8, bf16 = time_in_turn(ours, baseline, DEVICE, ROUND_SECONDS)
    print(f"| {name} | {bf16.ms:.2f} | {fp8.ms:.2f} | {bf16.ms / fp8.ms:.2f} |", flush=True)


def time_attention(name: str, case: Case) -> None:
    tokens = case.batch, case.length
    inputs = [random(*tokens, heads, case.head_size) for heads in (case.heads, case.kv_heads, case.kv_heads)]
    gradient = random(*tokens, case.heads * case.head_size).detach() if case.trains else None

    def step(fp8_dpa: bool) -> Step:
        module = ng.DotProductAttention(
            case.heads,
            case.head_size,
            case.kv_heads,
            qkv_format="bshd",
            attn_mask_type="causal" if case.causal else "no_mask",
            window_size=None if case.window is None else (case.window, 0),
        )
        return step_of(module, replace(case.recipe, fp8_dpa=fp8_dpa), inputs, gradient)

    compare(name, step(True), step(False))


def time_layer(batch: int, length: int, recipes: dict[str, DelayedScaling]) -> None:
    x, gradient = random(batch, length, 4096), random(batch, length, 4096).detach()
    angles = ng.RotaryPositionEmbedding(128)(length).to(DEVICE)

    def step(recipe: DelayedScaling) -> Step:
        layer = ng.TransformerLayer(
            4096,
            14336,
            32,
            8,
            hidden_dropout=0,
            attention_dropout=0,
            params_dtype=torch.bfloat16,
            fuse_qkv_params=True,
            bias=False,
            activation="swiglu",
            normalization="RMSNorm",
            attn_input_format="bshd",
        )
        return step_of(layer, recipe, [x], gradient, rotary_pos_emb=angles)

    baseline = step(DELAYED)
    for name, recipe in recipes.items():
        compare(f"Layer, {batch}x{length}, {name}", step(recipe), baseline)


def main() -> None:
    print(f"{torch.cuda.get_device_name()}\n\n| Case | BF16 attention, ms | FP8, ms | Speed-up |\n|---|---|---|---|")
    for name, case in CASES.items():
        time_attention(name, case)
    fused = {"fp8_mha": DelayedScaling(fp8_mha=True)}
    time_layer(2, 4096, {"fp8_dpa": DelayedScaling(fp8_dpa=True)} | fused)
    time_layer(1, 16384, fused)


if __name__ == "__main__":
    main()
