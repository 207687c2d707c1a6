"""The rows of the direct convolutions and of the mixers that are made of them. Ours are timed by graph replay."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import narrowgauge.torch as ng
from narrowgauge.cli.bench.harness import BF16_DISTANCE, Workload, check_agreement, random_leaf, training_step
from narrowgauge.cli.bench.timing import replayed

Shape = tuple[int, int, int]
Op = Callable[..., torch.Tensor]


def _random_filter(device: torch.device, channels: int, taps: int) -> torch.Tensor:
    return random_leaf(device, channels, taps).detach().div(taps**0.5).requires_grad_()


def torch_direct(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    channels, taps = weight.shape
    return F.conv1d(x, weight[:, None], bias, padding=taps - 1, groups=channels)[..., : x.shape[-1]]


def torch_fft(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    length = x.shape[-1]
    spectrum = torch.fft.rfft(x.float(), 2 * length) * torch.fft.rfft(weight.flip(-1).float(), 2 * length)
    y: torch.Tensor = torch.fft.irfft(spectrum, 2 * length)[..., :length]
    return y.to(x.dtype)


def torch_mixer(
    mix: Op, x: torch.Tensor, projection: torch.Tensor, mixer: torch.Tensor, skip: torch.Tensor
) -> torch.Tensor:
    gate, key, value = torch_direct(x, projection).unflatten(1, (-1, 3)).unbind(2)
    u = key * value
    return torch.mul(gate, mix(u, mixer) + skip[:, None] * u)


def _compared(ours: Op, baseline: Op, leaves: dict[str, torch.Tensor], device: torch.device) -> Workload:
    inputs = list(leaves.values())
    step = partial(ours, *inputs, tap_order="correlation")
    gradient = torch.randn_like(step())
    steps = training_step(step, inputs, gradient), training_step(partial(baseline, *inputs), inputs, gradient)
    check_agreement(*steps, {name: (leaf, leaf) for name, leaf in leaves.items()}, BF16_DISTANCE)
    return Workload(replayed(steps[0], 1, device), steps[1])


def short(shape: Shape, channel_last: bool, device: torch.device) -> Workload:
    """Four taps, a bias and SiLU, against a copy of as many bytes: three reads of x's size, and two writes."""
    batch, channels, length = shape
    x = random_leaf(device, batch, length, channels).mT if channel_last else random_leaf(device, *shape)
    leaves = {
        "x": x.detach().requires_grad_(),
        "weight": _random_filter(device, channels, 4),
        "bias": random_leaf(device, channels),
    }
    ours = partial(ng.causal_conv1d, activation="silu")
    checked = _compared(ours, lambda *inputs: F.silu(torch_direct(*inputs)), leaves, device)
    source = random_leaf(device, x.numel() * 5 // 2).detach()
    destination = torch.empty_like(source)
    return Workload(checked.ours, lambda: destination.copy_(source))


def plain(shape: Shape, taps: int, device: torch.device) -> Workload:
    leaves = {"x": random_leaf(device, *shape), "weight": _random_filter(device, shape[1], taps)}
    return _compared(ng.causal_conv1d, torch_direct, leaves, device)


def mixer(shape: Shape, taps: int, by_fft: bool, device: torch.device) -> Workload:
    batch, channels, length = shape
    leaves = {
        "x": random_leaf(device, batch, 3 * channels, length),
        "the projection": _random_filter(device, 3 * channels, 3),
        "the mixer": _random_filter(device, channels, taps),
        "skip": random_leaf(device, channels),
    }
    baseline: Op = partial(torch_mixer, torch_fft if by_fft else torch_direct)
    baseline = torch.compile(baseline, fullgraph=True, dynamic=False, disable=by_fft or device.type != "cuda")
    return _compared(ng.b2b_causal_conv1d, baseline, leaves, device)


_SHAPE = 2, 4096, 8192

ROWS: dict[str, Callable[[torch.device], Workload]] = {
    "conv-k4-first": partial(short, (8, *_SHAPE[1:]), False),
    "conv-k4-last": partial(short, (8, *_SHAPE[1:]), True),
    **{f"conv-k{taps}": partial(plain, _SHAPE, taps) for taps in (7, 32, 128, 256)},
    "conv-b2b-k7": partial(mixer, _SHAPE, 7, False),
    "conv-b2b-k128": partial(mixer, _SHAPE, 128, True),
}
