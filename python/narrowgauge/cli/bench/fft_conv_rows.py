"""The rows of the FFT convolutions. Their baseline is `torch.fft` in FP32, and their filters are FP32."""

import itertools
import math
import random
from collections.abc import Callable
from functools import partial

import torch

import narrowgauge.torch as ng
from narrowgauge.cli.bench.harness import (
    BF16_DISTANCE,
    FP32_DISTANCE,
    Forward,
    Workload,
    check_agreement,
    random_leaf,
    training_step,
)


def _random_filter(device: torch.device, channels: int, *taps: int) -> torch.Tensor:
    return (torch.randn(channels, *taps, device=device) / math.sqrt(math.prod(taps))).requires_grad_()


def _torch_causal(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    length = x.shape[-1]
    spectrum = torch.fft.rfft(x.float(), 2 * length) * torch.fft.rfft(weight[:, :length], 2 * length)
    y: torch.Tensor = torch.fft.irfft(spectrum, 2 * length)[..., :length]
    return y.to(x.dtype)


def _compared(ours: Forward, baseline: Forward, x: torch.Tensor, weight: torch.Tensor, limit: float) -> Workload:
    gradient = torch.randn_like(x)
    steps = training_step(ours, (x, weight), gradient), training_step(baseline, (x, weight), gradient)
    check_agreement(*steps, {"x": (x, x), "weight": (weight, weight)}, limit)
    return Workload(*steps)


def causal(batch: int, channels: int, length: int, device: torch.device) -> Workload:
    x, weight = random_leaf(device, batch, channels, length), _random_filter(device, channels, length)
    ours = partial(ng.fft_causal_conv1d, x, weight, tap_order="fir")
    return _compared(ours, partial(_torch_causal, x, weight), x, weight, BF16_DISTANCE)


def packed(channels: int, tokens: int, shortest: int, longest: int, device: torch.device) -> Workload:
    """Lengths are log-uniform. The baseline is our dense op, on as many tokens at half the longest length."""
    generator, offsets = random.Random(0), [0]
    while offsets[-1] < tokens:
        offsets.append(min(offsets[-1] + round(shortest * (longest / shortest) ** generator.random()), tokens))
    lengths = [end - begin for begin, end in itertools.pairwise(offsets)]
    x, weight = random_leaf(device, channels, tokens), _random_filter(device, channels, longest)
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=device)
    checked = _compared(
        partial(ng.packed_fft_causal_conv1d, x, weight, cu_seqlens, longest, tap_order="fir"),
        lambda: torch.cat([_torch_causal(sequence, weight) for sequence in x.split(lengths, 1)], 1),
        x,
        weight,
        BF16_DISTANCE,
    )
    return Workload(checked.ours, causal(2 * tokens // longest, channels, longest // 2, device).ours)


def images(batch: int, channels: int, side: int, device: torch.device) -> Workload:
    x = torch.randn(batch, channels, side, side, device=device, requires_grad=True)
    weight = _random_filter(device, channels, side, side)

    def baseline() -> torch.Tensor:
        size, kept = (2 * side, 2 * side), slice(side // 2, side // 2 + side)
        y: torch.Tensor = torch.fft.irfft2(torch.fft.rfft2(x, size) * torch.fft.rfft2(weight, size), size)
        return y[..., kept, kept]

    return _compared(partial(ng.fft_conv2d, x, weight), baseline, x, weight, FP32_DISTANCE)


ROWS: dict[str, Callable[[torch.device], Workload]] = {
    "conv-fft-1k": partial(causal, 16, 4096, 1024),
    "conv-fft-8k": partial(causal, 2, 4096, 8192),
    "conv-fft-128k": partial(causal, 1, 512, 131072),
    "conv-fft-1m": partial(causal, 1, 64, 1048576),
    "conv-fft-packed": partial(packed, 1024, 262144, 64, 16384),
    "conv-fft-2d": partial(images, 8, 768, 64),
}
