"""Elementwise comparisons with float64 results."""

import torch

WIDE = [torch.float32, torch.float16, torch.bfloat16]
# The largest relative error of one FP32 operation.
U = 2.0**-24

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    return tensor.view(_INTEGERS[tensor.itemsize])


def rounded(exact, error, dtype):
    """The bound on a value that was within `error` of `exact`, and was then rounded to `dtype`."""
    info = torch.finfo(dtype)
    return error + info.eps / 2 * (exact.abs() + error + info.smallest_normal)


def _first(wrong):
    return tuple(wrong.nonzero()[0].tolist())


def assert_within(actual, exact, bound, name="the result"):
    """NaN is never within a bound."""
    assert actual.shape == exact.shape, f"{name} has shape {tuple(actual.shape)}, not {tuple(exact.shape)}"
    actual, exact = actual.cpu().double(), exact.cpu().double()
    error = (actual - exact).abs()
    used = torch.where(error == 0, 0.0, error / bound).nan_to_num(nan=torch.inf, posinf=torch.inf)
    if (used > 1).any():
        at = _first(used == used.max())
        raise AssertionError(
            f"{name} uses {used[at]:.3g} times its error bound at {at}: {actual[at].item()} for "
            f"{exact[at].item()}; {(used > 1).sum()} of {used.numel()} elements are outside"
        )


def assert_same_bits(actual, expected, name="the result"):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), f"{name} has another dtype or shape"
    actual, expected = actual.cpu(), expected.cpu()
    wrong = bits(actual) != bits(expected)
    if wrong.any():
        at = _first(wrong)
        raise AssertionError(
            f"{name} has {actual[at].item()} for {expected[at].item()} at {at}; "
            f"{wrong.sum()} of {wrong.numel()} elements differ"
        )
