"""The direct convolutions as float64 sums, and comparisons of results and all gradients with them."""

import torch
import torch.nn.functional as F

from support.bounds import U, assert_within, rounded
from support.signals import BOUNDS, assert_rows_close

# Memory orders, as the axes of [batch, channels, length] from the outermost.
ORDERS = {"first": (0, 1, 2), "last": (0, 2, 1), "channel_major": (1, 0, 2), "time_major": (2, 0, 1)}


def in_order(signal, order):
    axes = ORDERS[order]
    return signal.permute(axes).contiguous().permute([axes.index(axis) for axis in range(3)])


def _fir(x, weight, ids=None):
    length, taps = x.shape[-1], weight.shape[-1]
    weight = weight.repeat_interleave(x.shape[1] // len(weight), 0)
    windows = F.pad(x, (taps, 0)).unfold(-1, taps, 1)[:, :, 1:]
    if ids is not None:
        others = F.pad(ids, (taps, 0), value=-1).unfold(-1, taps, 1)[:, 1:]
        windows = torch.where((others == ids[..., None])[:, None], windows, 0)
    return (windows @ weight.flip(-1)[..., None]).view(*x.shape[:2], length)


def _with_history(x, state, samples):
    both = torch.cat([x.new_zeros(*x.shape[:2], samples) if state is None else state, x], -1)
    return both, both[..., both.shape[-1] - samples :]


def exact_conv(x, weight, bias=None, initial_state=None, activation=None, seq_idx=None, return_state=False):
    """The weight is in FIR order."""
    history = weight.shape[-1] - 1
    both, state = _with_history(x, initial_state, history)
    y = _fir(x, weight, seq_idx) if initial_state is None else _fir(both, weight)[..., history:]
    y = y if bias is None else y + bias[:, None]
    y = F.silu(y) if activation else y
    y = y if seq_idx is None else torch.where(seq_idx[:, None] < 0, 0, y)
    return (y, state) if return_state else y


def exact_b2b(x, projection_weight, mixer_weight, skip=None, initial_state=None, return_state=False):
    history = projection_weight.shape[-1] + mixer_weight.shape[-1] - 2
    both, state = _with_history(x, initial_state, history)
    gate, key, value = _fir(both, projection_weight).unflatten(1, (-1, 3)).unbind(2)
    u = key * value
    mixed = _fir(u, mixer_weight) if skip is None else _fir(u, mixer_weight) + skip[:, None] * u
    y = (gate * mixed)[..., history:]
    return (y, state) if return_state else y


def differentiate(function, inputs, options, upstream=None):
    """The results and the gradients of `inputs` by name, and the upstream gradients, which are drawn if not given."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    results = function(**leaves, **options)
    results = results if isinstance(results, tuple) else (results,)
    upstream = upstream or [torch.empty_like(result).copy_(torch.randn(result.shape)) for result in results]
    gradients = torch.autograd.grad(results, list(leaves.values()), upstream, materialize_grads=True)
    named = dict(zip(["y", "the final state"], results, strict=False))
    return named | {f"grad_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}, upstream


def _moved(values, device, convert=lambda tensor: tensor):
    return {k: convert(v.to(device)) if isinstance(v, torch.Tensor) else v for k, v in values.items()}


def run_both(ours, exact, device, inputs, options, upstream=()):
    ours_options = _moved(options, device) | {"tap_order": "fir"}
    actual, upstream = differentiate(ours, _moved(inputs, device), ours_options, [g.to(device) for g in upstream])
    upstream = [gradient.cpu().double() for gradient in upstream]
    expected, _ = differentiate(exact, _moved(inputs, "cpu", torch.Tensor.double), options, upstream)
    for name, value in actual.items():
        assert value.dtype == inputs.get(name.removeprefix("grad_"), inputs["x"]).dtype, name
    return actual, expected, upstream


def check_rows(ours, exact, device, inputs, upstream=(), **options):
    actual, expected, _ = run_both(ours, exact, device, inputs, options, upstream)
    for side in (actual, expected) if "skip" in inputs else ():
        # The skip is one more tap of the mixer, and its gradient one more sum of that size.
        side["grad_skip"] = torch.cat([side["grad_skip"], side["grad_mixer_weight"][:, :8].flatten()])
    for name, value in actual.items():
        assert_rows_close(value, expected[name], max(BOUNDS[inputs["x"].dtype], BOUNDS[value.dtype]), name)


def check_elements(ours, device, inputs, **options):
    """Each element is one rounding from a sum in FP32, or in FP64, that is within 32 roundings of its terms' sizes."""
    actual, expected, upstream = run_both(ours, exact_conv, device, inputs, options)
    sizes = _moved(inputs, "cpu", lambda tensor: tensor.double().abs())
    sizes, _ = differentiate(exact_conv, sizes, options | {"activation": None}, [g.abs() for g in upstream])
    unit = 2.0**-53 if inputs["x"].dtype == torch.float64 else U
    for name, value in actual.items():
        assert_within(value, expected[name], rounded(expected[name], 32 * unit * sizes[name], value.dtype), name)
