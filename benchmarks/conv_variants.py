"""How the convolutions fare away from their benchmark rows. Needs a GPU with 40 GB, and prints Markdown tables.

python benchmarks/conv_variants.py
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F

import narrowgauge.torch as ng
from narrowgauge.cli.bench.conv_rows import torch_direct, torch_fft, torch_mixer
from narrowgauge.cli.bench.harness import training_step
from narrowgauge.cli.bench.timing import Step, replayed

DEVICE = torch.device("cuda")
Function = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class Signal:
    batch: int = 2
    channels: int = 4096
    length: int = 8192
    dtype: torch.dtype = torch.bfloat16
    channel_last: bool = False


@dataclass(frozen=True)
class Op:
    ours: Function
    theirs: Function
    parameters: Callable[[int], list[torch.Tensor]]  # For that many channels.
    rows_in: int = 1  # Of x, for each row of the result.
    row: Signal = Signal()


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE).div(shape[-1] ** 0.5)


def plain(taps: int) -> Op:
    return Op(ng.causal_conv1d, torch_direct, lambda channels: [normal(channels, taps)])


def mixer(taps: int, mix: Function) -> Op:
    def parameters(channels: int) -> list[torch.Tensor]:
        return [normal(3 * channels, 3), normal(channels, taps), normal(channels)]

    return Op(ng.b2b_causal_conv1d, partial(torch_mixer, mix), parameters, 3)


def modal_parameters(channels: int) -> list[torch.Tensor]:
    log_poles = torch.empty(channels, 16, device=DEVICE).uniform_(-0.037, -0.0037)
    return [normal(3 * channels, 3), log_poles, 0.1 * normal(channels, 16), normal(channels)]


def torch_modal(x: torch.Tensor, weight: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    """The filter is ours, which spares PyTorch its slowest part."""
    log_poles, residues, skip = others
    return torch_mixer(torch_fft, x, weight, ng.implicit_filter(log_poles, residues, x.shape[-1]).flip(-1), skip)


OPS = {
    "conv-k4-first": Op(
        partial(ng.causal_conv1d, activation="silu"),
        lambda *inputs: F.silu(torch_direct(*inputs)),
        lambda channels: [normal(channels, 4), normal(channels)],
        row=Signal(batch=8),
    ),
    **{f"conv-k{taps}": plain(taps) for taps in (7, 32, 128, 256)},
    "conv-b2b-k7": mixer(7, torch_direct),
    "conv-b2b-k128": mixer(128, torch_fft),
    "conv-modal-mixer": Op(ng.modal_mixer, torch_modal, modal_parameters, 3),
}
VARIANTS: dict[str, Callable[[Signal], Signal]] = {
    "Length 8,194": partial(replace, length=8194),
    "1,920 channels": partial(replace, channels=1920),
    "Batch 1": partial(replace, batch=1),
    "FP16": partial(replace, dtype=torch.float16),
    "Channel-last": partial(replace, channel_last=True),
    "The same, 4,099 channels": partial(replace, channel_last=True, channels=4099),
}


def median_ms(step: Step, calls: int) -> float:
    rounds: list[float] = []
    for _ in range(3):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        step()
        start.record()
        for _ in range(calls):
            step()
        end.record()
        end.synchronize()
        rounds.append(start.elapsed_time(end) / calls)
    return statistics.median(rounds)


def measure(op: Op, signal: Signal, theirs: bool = False) -> float:
    """Nanoseconds for each element of the result, forward and backward."""

    def random(channels: int) -> torch.Tensor:
        sizes = (signal.length, channels) if signal.channel_last else (channels, signal.length)
        values = torch.randn(signal.batch, *sizes, dtype=signal.dtype, device=DEVICE)
        return values.mT if signal.channel_last else values

    inputs = [t.requires_grad_() for t in (random(op.rows_in * signal.channels), *op.parameters(signal.channels))]
    gradient = random(signal.channels)
    forward = partial(op.theirs, *inputs) if theirs else partial(op.ours, *inputs, tap_order="correlation")
    step = training_step(forward, inputs, gradient)
    step()
    ms = median_ms(step, 1) if theirs else median_ms(replayed(step, 1, DEVICE), 5)
    return 1e6 * ms / gradient.numel()


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    print(f"Time for each byte, over that of the row, on {torch.cuda.get_device_name()}\n")
    print_row("Row", *VARIANTS, "FP32: PyTorch's time over ours")
    print("|---" * (len(VARIANTS) + 2) + "|")
    for name, op in OPS.items():
        base, wide = measure(op, op.row), replace(op.row, dtype=torch.float32)
        ratios = [f"{measure(op, vary(op.row)) / base:.2f}" for vary in VARIANTS.values()]
        print_row(f"`{name}`", *ratios, f"{measure(op, wide, theirs=True) / measure(op, wide):.1f}")

    lengths = [2**13, 2**15, 2**17, 2**20]
    print("\nThe modal mixer at batch 1 and 1,920 channels\n")
    print_row("Length", *(f"{length:,}" for length in lengths))
    print("|---" * (len(lengths) + 1) + "|")
    times = (1920 * measure(OPS["conv-modal-mixer"], Signal(1, 1920, length)) for length in lengths)
    print_row("Nanoseconds a token", *(f"{time:.1f}" for time in times))


if __name__ == "__main__":
    main()
