"""The rows of the modal filters, with Evo 2's initial poles and residues, and that of `rearrange`."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

import narrowgauge.torch as ng
from narrowgauge.cli.bench.harness import (
    BF16_DISTANCE,
    FP32_DISTANCE,
    Workload,
    check_agreement,
    random_leaf,
    training_step,
)
from narrowgauge.cli.bench.timing import replayed
from narrowgauge.cli.errors import UserError

_MODES = 16
_TAPS = 3
_REPEATS = 10


def _random_modes(device: torch.device, channels: int) -> dict[str, torch.Tensor]:
    rates = torch.empty(channels, _MODES, device=device).uniform_(0.01, 0.1)
    residues = 0.1 * torch.randn(channels, _MODES, device=device) / _MODES**0.5
    return {"log_poles": (-rates / torch.e).requires_grad_(), "residues": residues.requires_grad_()}


def _torch_filter(log_poles: torch.Tensor, residues: torch.Tensor, length: int) -> torch.Tensor:
    time = torch.arange(length, dtype=torch.float32, device=log_poles.device)
    return (residues[..., None] * (log_poles[..., None] * time).exp()).sum(1)


def _compiled_filter(device: torch.device) -> Callable[..., torch.Tensor]:
    return torch.compile(_torch_filter, dynamic=False, disable=device.type != "cuda")


def mixer(batch: int, channels: int, length: int, device: torch.device) -> Workload:
    x, modes = random_leaf(device, batch, 3 * channels, length), _random_modes(device, channels)
    weight, skip = random_leaf(device, 3 * channels, _TAPS), random_leaf(device, channels)
    make_filter = _compiled_filter(device)

    def baseline() -> torch.Tensor:
        projected = functional.conv1d(x, weight[:, None], padding=_TAPS - 1, groups=3 * channels)[..., :length]
        post_gate, pre_gate, value = projected.unflatten(1, (channels, 3)).unbind(2)
        u = pre_gate * value
        h = make_filter(**modes, length=length)
        spectrum = torch.fft.rfft(u.float(), 2 * length) * torch.fft.rfft(h, 2 * length)
        z = torch.fft.irfft(spectrum, 2 * length)[..., :length]
        y: torch.Tensor = post_gate * (z.to(u.dtype) + skip[:, None] * u)
        return y

    def ours() -> torch.Tensor:
        return ng.modal_mixer(x, weight, modes["log_poles"], modes["residues"], skip, tap_order="correlation")

    leaves = {"x": x, "projection_weight": weight, "skip": skip, **modes}
    gradient = random_leaf(device, batch, channels, length).detach()
    steps = [training_step(forward, [*leaves.values()], gradient) for forward in (ours, baseline)]
    check_agreement(steps[0], steps[1], {name: (leaf, leaf) for name, leaf in leaves.items()}, BF16_DISTANCE)
    return Workload(steps[0], steps[1])


def implicit_filter(channels: int, length: int, device: torch.device) -> Workload:
    modes, gradient = _random_modes(device, channels), torch.randn(channels, length, device=device)
    ours, baseline = (
        training_step(partial(function, **modes, length=length), [*modes.values()], gradient)
        for function in (ng.implicit_filter, _compiled_filter(device))
    )
    check_agreement(ours, baseline, {name: (leaf, leaf) for name, leaf in modes.items()}, FP32_DISTANCE)
    return Workload(replayed(ours, _REPEATS, device), replayed(baseline, _REPEATS, device), _REPEATS)


def rearrange(batch: int, channels: int, length: int, device: torch.device) -> Workload:
    x = random_leaf(device, batch, channels, length).detach()
    if not torch.equal(ng.rearrange(x, bhl_to_lbh=True), x.permute(2, 0, 1)):
        raise UserError("the result differs from PyTorch's. This is a bug.")
    ours, copy = partial(ng.rearrange, x, bhl_to_lbh=True), partial(torch.empty_like(x).copy_, x)
    return Workload(replayed(ours, _REPEATS, device), replayed(copy, _REPEATS, device), _REPEATS)


ROWS: dict[str, Callable[[torch.device], Workload]] = {
    "conv-modal-mixer": partial(mixer, 2, 4096, 8192),
    "conv-modal-filter": partial(implicit_filter, 4096, 8192),
    "conv-rearrange": partial(rearrange, 2, 4096, 8192),
}
