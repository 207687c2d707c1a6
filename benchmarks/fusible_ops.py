"""Times fusible operations, forward and backward, on a GPU. It prints a table for docs/ops.md."""

import statistics

import torch

import narrowgauge.torch as ng
from narrowgauge.cli.bench.timing import seconds_per_call
from narrowgauge.torch import ops

GPU, BF16 = torch.device("cuda"), torch.bfloat16
RECIPE = ng.recipe.DelayedScaling()


def milliseconds(module: torch.nn.Module, width: int, tokens: int) -> float:
    x = torch.randn(tokens, width, dtype=BF16, device=GPU, requires_grad=True)
    gradient = torch.randn_like(module(x))
    leaves = [x, *module.parameters()]

    def step() -> None:
        with ng.autocast(recipe=RECIPE):
            y = module(x)
        torch.autograd.grad(y, leaves, gradient)

    seconds_per_call(step, 8, GPU)
    return 1e3 * statistics.median(seconds_per_call(step, 10, GPU) for _ in range(7))


def report(name: str, model: ops.Sequential, width: int, tokens: int, *layer: torch.nn.Module) -> None:
    """A module that PyTorch's Sequential calls runs as a pass of its own."""
    modules = model.to(GPU, BF16), torch.nn.Sequential(*model), *layer
    times = [f"{milliseconds(module, width, tokens):.2f} ms" for module in modules]
    print("|", " | ".join([name, f"{tokens:,}", *times, ""][:5]), "|", flush=True)


def time_mlp(hidden: int, ffn: int, tokens: int) -> None:
    first, second = ops.BasicLinear(hidden, 2 * ffn), ops.BasicLinear(ffn, hidden)
    layer = ng.LayerNormMLP(hidden, ffn, bias=False, normalization="RMSNorm", activation="swiglu", params_dtype=BF16)
    model = ops.Sequential(ops.RMSNorm(hidden), first, ops.SwiGLU(), second)
    report(f"SwiGLU MLP, {hidden} by {ffn}", model, hidden, tokens, layer)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    print("| Operations | Tokens | `ops.Sequential` | One by one | `LayerNormMLP` |\n|---|---|---|---|---|")
    time_mlp(4096, 14336, 8192)
    time_mlp(768, 2048, 1024)
    gate = ops.Sequential(ops.Bias(8192), ops.SwiGLU(), ops.Dropout(0.1), ops.BasicLinear(4096, 1024))
    report("`Bias(8192)`, `SwiGLU`, `Dropout`, `BasicLinear(4096, 1024)`", gate, 8192, 8192)
    curve = ops.Sequential(ops.Bias(8192), ops.GELU(), ops.ConstantScale(2))
    report("`Bias(8192)`, `GELU`, `ConstantScale`", curve, 8192, 8192)
