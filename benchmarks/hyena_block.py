"""Times one StripedHyena 2 block of each kind, forward and backward, beside the same in compiled PyTorch.

Weights and activations are BF16, and the FP8 column uses delayed scaling. The baseline writes its short filters as
shifted sums, which the compiler fuses, and applies the longer ones by FP32 FFT, as Evo 2 does. Each case has a
process of its own: they compile side by side, and then take the device in turn.
"""

import argparse
import gc
import itertools
import multiprocessing
import statistics
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch.nn import functional

import narrowgauge.torch as ng
from narrowgauge.cli.bench.timing import seconds_per_call

KINDS = "short", "medium", "long"
ROUNDS = 3
ROUND_SECONDS = 0.1
# The relative L2 distance allowed between our BF16 gradients and the baseline's.
DISTANCE = 3e-2

Step = Callable[[], tuple[Tensor, ...]]


def shifted_sum(x: Tensor, taps: Tensor) -> Tensor:
    """A causal convolution of [batch, length, channels] with [groups, taps]."""
    taps = taps.repeat_interleave(x.shape[-1] // len(taps), 0)
    return sum((functional.pad(x, (0, 0, lag, -lag)) * taps[:, lag] for lag in range(1, taps.shape[1])), x * taps[:, 0])


def by_fft(x: Tensor, taps: Tensor) -> Tensor:
    length = x.shape[1]
    grouped = x.mT.unflatten(1, (len(taps), -1)).float()
    spectrum = torch.fft.rfft(grouped, 2 * length) * torch.fft.rfft(taps[:, None].float(), 2 * length)
    y: Tensor = torch.fft.irfft(spectrum, 2 * length)[..., :length]
    return y.flatten(1, 2).mT.to(x.dtype)


def torch_block(x: Tensor, tensors: dict[str, Tensor]) -> Tensor:
    def norm_and_linear(x: Tensor, child: str, weight: str) -> Tensor:
        normalized = functional.rms_norm(x, x.shape[-1:], tensors[f"{child}.layer_norm_weight"], 1e-5)
        return functional.linear(normalized, tensors[f"{child}.{weight}"])

    projected = shifted_sum(norm_and_linear(x, "layernorm_qkv", "weight"), tensors["mixer.projection_weight"])
    query, key, value = projected.unflatten(-1, (-1, 3)).unbind(-1)
    u = key * value
    if "mixer.log_rates" in tensors:
        exponents = -tensors["mixer.log_rates"].float().exp()[..., None] * torch.arange(x.shape[1], device=x.device)
        mixed = by_fft(u, (tensors["mixer.residues"][..., None] * exponents.exp()).sum(1)) + tensors["mixer.skip"] * u
    elif "mixer.decay" in tensors:
        mixed = by_fft(u, tensors["mixer.weight"] * tensors["mixer.decay"]) + tensors["mixer.skip"] * u
    else:
        mixed = shifted_sum(u, tensors["mixer.weight"])
    x = x + functional.linear(query * mixed, tensors["proj.weight"], tensors["proj.bias"])
    gate, hidden = norm_and_linear(x, "layernorm_mlp", "fc1_weight").chunk(2, -1)
    return x + functional.linear(
        functional.gelu(gate, approximate="tanh") * hidden, tensors["layernorm_mlp.fc2_weight"]
    )


def check(ours: Step, baseline: Step) -> None:
    for theirs, own in zip(baseline(), ours(), strict=True):
        distance = ((own - theirs).norm(dtype=torch.float32) / theirs.norm(dtype=torch.float32)).item()
        if not distance < DISTANCE:
            raise RuntimeError(f"A gradient of shape {list(own.shape)} is {distance:.2g} from the baseline's.")


def measure(options: argparse.Namespace, kind: Any, length: int, take_device: Callable[[], object]) -> list[float]:
    """The milliseconds of BF16, of FP8, and of the baseline if it fits in memory."""
    device = options.device
    layer = ng.HyenaLayer(options.hidden, options.ffn, kind, params_dtype=torch.bfloat16, device=device)
    x = torch.randn(1, length, options.hidden, dtype=torch.bfloat16, device=device, requires_grad=True)
    gradient, leaves = torch.randn_like(x), [x, *layer.parameters()]

    def ours(recipe: ng.recipe.Recipe | None, tokens: int = length) -> tuple[Tensor, ...]:
        with ng.autocast(enabled=recipe is not None, recipe=recipe):
            y = layer(x if tokens >= length else x[:, :tokens])
        return torch.autograd.grad(y, leaves, gradient[:, :tokens])

    def compile_then_wait(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            compiled = torch._dynamo.lookup_backend("inductor")(graph, inputs)
        take_device()
        return compiled

    block = torch.compile(torch_block, backend=compile_then_wait, fullgraph=True, dynamic=False)
    tensors = layer.state_dict(keep_vars=True)

    def baseline() -> tuple[Tensor, ...]:
        return torch.autograd.grad(block(x, tensors), leaves, gradient)

    recipes = None, ng.recipe.DelayedScaling()
    for recipe in recipes:
        ours(recipe, 1024)  # Compiles our kernels.
    steps: list[Step] = [partial(ours, recipe) for recipe in recipes]
    with suppress(torch.OutOfMemoryError):
        check(steps[0], baseline)
        steps.append(baseline)
    for step in steps[:2]:
        step()  # Plans at this length.
    calls = [max(1, round(ROUND_SECONDS / seconds_per_call(step, 1, device))) for step in steps]
    # Rounds alternate, because a GPU slows as it warms.
    rounds = [[seconds_per_call(*pair, device) for pair in zip(steps, calls, strict=True)] for _ in range(ROUNDS)]
    return [1e3 * statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def run_case(options: argparse.Namespace, turn: AbstractContextManager[Any], kind: str, length: int) -> str:
    warnings.filterwarnings("ignore", "Torchinductor does not support code generation for complex")
    with ExitStack() as held:
        bf16, fp8, *baseline = measure(options, kind, length, partial(held.enter_context, turn))
        gc.collect()
        torch.cuda.empty_cache()
    if not baseline:
        return f"| {kind} | {length:,} | Out of memory | {bf16:.1f} | {fp8:.1f} |"
    ours = " | ".join(f"{ms:.1f} ({baseline[0] / ms:.2f}×)" for ms in (bf16, fp8))
    return f"| {kind} | {length:,} | {baseline[0]:.1f} | {ours} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=4096, help="the default is Evo 2 7B's, as is that of --ffn")
    parser.add_argument("--ffn", type=int, default=11264)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--lengths", nargs="+", type=int, default=[8192, 131072], help="tokens in the one sequence")
    parser.add_argument("--device", type=torch.device, default="cuda")
    options = parser.parse_args()

    cases = list(itertools.product(options.kinds, options.lengths))
    context = multiprocessing.get_context("spawn")
    print("| Mixer | Tokens | Compiled PyTorch, ms | BF16, ms | FP8, ms |\n|---|---|---|---|---|", flush=True)
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        turn = manager.Lock()
        for row in [pool.submit(run_case, options, turn, *case) for case in cases]:
            print(row.result(), flush=True)


if __name__ == "__main__":
    main()
