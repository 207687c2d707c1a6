"""Float64 references for the FFT convolutions."""

import itertools

import numpy as np
import scipy.signal
import torch

from support import signals


def direct_sum(a, b):
    """The full convolution, term by term."""
    if a.ndim == 1:
        return np.convolve(a, b)
    full = np.zeros(np.add(a.shape, b.shape) - 1)
    for i, j in itertools.product(range(len(a)), range(len(b))):
        full[i + j] += np.convolve(a[i], b[j])
    return full


def _window(full, starts, sizes):
    padded = np.pad(full, [(size, size) for size in sizes])
    return padded[tuple(slice(start + size, start + 2 * size) for start, size in zip(starts, sizes, strict=True))]


def reference(x, weight, grad_y, *, centred=False, convolve=direct_sum):
    """y, grad_x and grad_weight, for taps in FIR order."""
    x, w, dy = (tensor.detach().cpu().double().numpy() for tensor in (x, weight, grad_y))
    w = w if w.ndim == x.ndim else w[None]
    lengths, taps = np.array(x.shape[2:]), np.array(w.shape[2:])
    shift = taps // 2 * centred
    y, dx, dw = np.zeros_like(x), np.zeros_like(x), np.zeros_like(w)
    for b, d in np.ndindex(x.shape[:2]) if x.size else ():
        row = b % len(w), d // (x.shape[1] // w.shape[1])
        y[b, d] = _window(convolve(x[b, d], w[row]), shift, lengths)
        dx[b, d] = _window(convolve(dy[b, d], np.flip(w[row])), taps - 1 - shift, lengths)
        dw[row] += _window(convolve(dy[b, d], np.flip(x[b, d])), lengths - 1 - shift, taps)
    return torch.from_numpy(y), torch.from_numpy(dx), torch.from_numpy(dw).view(weight.shape)


def scipy_reference(*tensors, centred=False):
    return reference(*tensors, centred=centred, convolve=scipy.signal.fftconvolve)


def packed_reference(x, weight, grad_y, offsets, of_sequence=reference):
    """For x of shape [channels, tokens]."""
    y, dx, dw = (torch.zeros(tensor.shape, dtype=torch.float64) for tensor in (x, x, weight))
    for begin, end in itertools.pairwise(offsets):
        if end > begin:
            taps = min(end - begin, weight.shape[1])
            parts = of_sequence(x[None, :, begin:end], weight[:, :taps], grad_y[None, :, begin:end])
            y[:, begin:end], dx[:, begin:end] = parts[0][0], parts[1][0]
            dw[:, :taps] += parts[2]
    return y, dx, dw


def random_problem(x_shape, weight_shape, dtype=torch.float32, weight_dtype=None):
    """x, weight and grad_y, on the CPU."""
    x, weight, grad_y = (torch.randn(shape, dtype=torch.float64) for shape in (x_shape, weight_shape, x_shape))
    return x.to(dtype), weight.to(weight_dtype or dtype), grad_y.to(dtype)


def differentiate(op, device, x, weight, grad_y):
    """y, grad_x and grad_weight."""
    x, weight = (tensor.detach().to(device).requires_grad_() for tensor in (x, weight))
    y = op(x, weight)
    return y.detach(), *torch.autograd.grad(y, (x, weight), grad_y.to(device))


def assert_rows_close(actual, exact, name="the result", axes=1):
    signals.assert_rows_close(actual.flatten(-axes), exact.flatten(-axes), signals.BOUNDS[actual.dtype], name, few=0)


def assert_all_close(actual, exact, axes=1):
    for name, ours, theirs in zip(("y", "grad_x", "grad_weight"), actual, exact, strict=True):
        assert_rows_close(ours, theirs, name, axes)
