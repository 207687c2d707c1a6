"""Times fusible operations, forward and backward, on a GPU. docs/ops.md has the results."""

import statistics

import torch

import narrowgauge.torch as ng
from narrowgauge.cli.bench.timing import seconds_per_call
from narrowgauge.torch import ops

TOKENS = 8192
GPU, BF16 = torch.device("cuda"), torch.bfloat16
RECIPE = ng.recipe.DelayedScaling()


def milliseconds(module: torch.nn.Module, width: int, tokens: int = TOKENS) -> float:
    x = torch.randn(tokens, width, dtype=BF16, device=GPU, requires_grad=True)
    gradient = torch.randn_like(module(x))
    leaves = [x, *module.parameters()]

    def step() -> None:
        with ng.autocast(recipe=RECIPE):
            y = module(x)
        torch.autograd.grad(y, leaves, gradient)

    seconds_per_call(step, 8, GPU)
    return 1e3 * statistics.median(seconds_per_call(step, 10, GPU) for _ in range(7))


def report(name: str, model: ops.Sequential, width: int, tokens: int = TOKENS) -> None:
    """A module that PyTorch's Sequential calls runs as a pass of its own."""
    model.to(GPU, BF16)
    fused, apart = (milliseconds(module, width, tokens) for module in (model, torch.nn.Sequential(*model)))
    print(f"{name:44} fused {fused:6.3f} ms, one by one {apart:6.3f} ms", flush=True)


def time_mlp(hidden: int, ffn: int, tokens: int) -> None:
    first, second = ops.BasicLinear(hidden, 2 * ffn), ops.BasicLinear(ffn, hidden)
    name = f"MLP {hidden} x {ffn}, {tokens} tokens"
    report(name, ops.Sequential(ops.RMSNorm(hidden), first, ops.SwiGLU(), second), hidden, tokens)
    module = ng.LayerNormMLP(hidden, ffn, bias=False, normalization="RMSNorm", activation="swiglu", params_dtype=BF16)
    print(f"{'  as LayerNormMLP':44} {milliseconds(module, hidden, tokens):12.3f} ms", flush=True)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    time_mlp(4096, 14336, TOKENS)
    time_mlp(768, 2048, 1024)
    gate = ops.Bias(8192), ops.SwiGLU(), ops.Dropout(0.1), ops.BasicLinear(4096, 1024)
    report("Bias, SwiGLU, Dropout, BasicLinear", ops.Sequential(*gate), 8192)
    report("Bias, GELU, ConstantScale", ops.Sequential(ops.Bias(8192), ops.GELU(), ops.ConstantScale(2)), 8192)
