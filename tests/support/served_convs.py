"""Compares a function under a peer's import path with a float64 sum, in its results and all gradients."""

import torch
import torch.nn.functional as F

from support.direct_conv import differentiate, exact_b2b, exact_conv
from support.signals import BOUNDS


def correlate(x, weight, bias=None, **options):
    return exact_conv(x, weight.flip(-1), bias, **options)


def b2b(x, weight_proj, weight_mixer, skip_bias):
    return exact_b2b(x, weight_proj.flip(-1), weight_mixer.flip(-1), skip_bias)


def modal_filter(log_poles, residues, length):
    return (residues[..., None] * (log_poles[..., None] * torch.arange(length)).exp()).sum(1)


def conv2d(x, weight, centre):
    """y[m, n] is the sum of weight[i, j] * x[m + centre[0] - i, n + centre[1] - j]."""
    batch, channels, height, width = x.shape
    rows, columns = weight.shape[-2:]
    filters = weight.expand(batch, channels, rows, columns).flatten(0, 1)[:, None].flip(-1, -2)
    padded = F.pad(x.flatten(0, 1), (columns - 1, centre[1], rows - 1, centre[0]))
    return F.conv2d(padded, filters, groups=batch * channels)[:, -height:, -width:].reshape(x.shape)


def assert_near(actual, expected, bound, name="the result"):
    """In relative L2, over the whole tensor."""
    assert actual.shape == expected.shape, f"{name} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error, size = (actual - expected).norm(), expected.norm()
    assert error <= bound * size, f"{name} is off by {error / size:.3g} of its size, and the bound is {bound:.3g}"


def check(ours, exact, device, *tensors):
    """Both functions take the tensors by position, as the clients pass them."""

    def run(function, arguments, upstream=None):
        named = {f"argument_{index}": tensor for index, tensor in enumerate(arguments)}
        return differentiate(lambda **leaves: function(*leaves.values()), named, {}, upstream)

    actual, upstream = run(ours, [tensor.to(device) for tensor in tensors])
    expected, _ = run(exact, [tensor.double() for tensor in tensors], [g.cpu().double() for g in upstream])
    assert actual.keys() == expected.keys()
    assert actual["y"].dtype == tensors[0].dtype
    for name, value in actual.items():
        assert_near(value, expected[name], BOUNDS[tensors[0].dtype], name)
