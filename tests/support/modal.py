"""Inputs for the ops on modal filters, their float64 direct sums, and the bounds between the two."""

import numpy as np
import scipy.signal
import torch

from support import signals
from support.signals import assert_rows_close, normal

BOUNDS = signals.BOUNDS | {torch.float64: 1e-12}  # A power of a pole is less exact than a tap.
NAMES = ["x", "projection_weight", "log_poles", "residues", "skip", "history", "modes"]
_LONGEST_DIRECT_SUM = 10_000


def accumulator(dtype):
    return torch.promote_types(dtype, torch.float32)


def make_modes(rows, modes, dtype=torch.float32, rates=(0.0037, 0.037)):
    """Decay rates are log-uniform. Evo 2 starts from this range, where modes are so alike that they cancel."""
    log_poles = -torch.empty(rows, modes, dtype=torch.float64).uniform_(*np.log(rates)).exp()
    return log_poles.to(dtype), (0.1 * torch.randn(rows, modes, dtype=torch.float64) / modes**0.5).to(dtype)


def make_inputs(dtype, length, batch=2, channels=2, modes=16, taps=3, **rates):
    """All seven, by name."""
    real = accumulator(dtype)

    tensors = (
        normal(dtype, batch, 3 * channels, length),
        normal(real, 3 * channels, taps, scale=taps**-0.5),
        *make_modes(channels, modes, real, **rates),
        normal(real, channels, scale=0.2),
        normal(dtype, batch, 3 * channels, taps - 1),
        normal(real, batch, channels, modes, scale=3.0),
    )
    return dict(zip(NAMES, tensors, strict=True))


def upstream_for(inputs):
    """Gradients for y and the final state."""
    x = inputs["x"]
    batch, triples, length = x.shape
    return (
        torch.randn(batch, triples // 3, length).to(x.dtype),
        torch.randn(batch, triples, inputs["projection_weight"].shape[1] - 1).to(x.dtype),
        0.1 * torch.randn(batch, triples // 3, inputs["log_poles"].shape[1]).to(accumulator(x.dtype)),
    )


def _convolve(a, b):
    if not a.numel():
        return torch.zeros_like(a)
    convolve = np.convolve if a.shape[-1] <= _LONGEST_DIRECT_SUM else scipy.signal.fftconvolve
    rows = zip(a.flatten(0, -2).numpy(), b.flatten(0, -2).numpy(), strict=True)
    return torch.from_numpy(np.stack([convolve(p, q)[: len(p)] for p, q in rows])).view(a.shape)


class _CausalSum(torch.autograd.Function):
    """y[t] = sum of a[j] * b[t - j], for tensors of one shape, in memory that is linear in their length."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return _convolve(a.detach(), b.detach())

    @staticmethod
    def backward(ctx, grad):
        return tuple(_convolve(grad.flip(-1), other.detach()).flip(-1) for other in reversed(ctx.saved_tensors))


def powers(log_poles, length):
    return (log_poles[..., None] * torch.arange(length, dtype=torch.float64)).exp()


def exact_mixer(x, projection_weight, log_poles, residues, skip=None, history=None, modes=None):
    """y and the final state, from the filter written out. The projection is in FIR order."""
    batch, triples, length = x.shape
    channels, taps = triples // 3, projection_weight.shape[1]
    weight = projection_weight.repeat_interleave(triples // len(projection_weight), 0)
    log_poles, residues = (t.repeat_interleave(channels // len(t), 0) for t in (log_poles, residues))
    history = x.new_zeros(batch, triples, taps - 1) if history is None else history
    modes = x.new_zeros(batch, channels, log_poles.shape[1]) if modes is None else modes

    extended = torch.cat([history, x], -1)
    p = sum(weight[:, j, None] * extended[..., taps - 1 - j :][..., :length] for j in range(taps))
    u = p[:, 1::3] * p[:, 2::3]
    decay = powers(log_poles, length + 1)
    h = torch.einsum("ds,dst->dt", residues, decay[..., :-1])
    z = _CausalSum.apply(u, h.expand_as(u)) + torch.einsum("bds,dst->bdt", residues * modes, decay[..., 1:])
    if skip is not None:
        z = z + skip[:, None] * u
    final = torch.einsum("bdt,dst->bds", u.flip(-1), decay[..., :-1]) + decay[..., -1] * modes
    return p[:, 0::3] * z, extended[..., length:], final


def differentiate(function, inputs, upstream):
    """The results of function(**inputs), and the gradients of its inputs for those of its first results."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    results = function(**leaves)
    grads = [grad.to(result.device, result.dtype) for grad, result in zip(upstream, results, strict=False)]
    gradients = torch.autograd.grad(results[: len(grads)], list(leaves.values()), grads, materialize_grads=True)
    return [result.detach() for result in results], dict(zip(leaves, gradients, strict=True))


def in_float64(inputs):
    return {name: tensor.cpu().double() for name, tensor in inputs.items()}


def exact_filter(log_poles, residues, grad):
    """What `differentiate` gives for a filter as long as `grad`."""
    return differentiate(
        lambda log_poles, residues: [torch.einsum("ds,dst->dt", residues, powers(log_poles, grad.shape[1]))],
        in_float64({"log_poles": log_poles, "residues": residues}),
        [grad],
    )


def assert_near(actual, exact, bound, name, by_row=True):
    assert actual.shape == exact.shape, f"{name} has shape {tuple(actual.shape)}, not {tuple(exact.shape)}"
    assert_rows_close(*((actual, exact) if by_row else (actual.flatten(), exact.flatten())), bound, name)


def assert_mixer_near(actual, exact, dtype):
    """Takes two results of `differentiate`."""
    for name, ours, theirs in zip(["y", "the final history", "the final modes"], actual[0], exact[0], strict=False):
        assert_near(ours, theirs, BOUNDS[dtype], name, by_row=name == "y")
    for name, ours in actual[1].items():
        bound = max(BOUNDS[dtype], BOUNDS[ours.dtype])
        assert_near(ours, exact[1][name], bound, f"the gradient of {name}", by_row=name == "x")
