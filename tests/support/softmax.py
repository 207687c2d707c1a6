"""The scaled, masked softmax in float64, with bounds on what computing it in FP32 may lose."""

import torch

from support.bounds import U, assert_within, rounded
from support.c_api import SoftmaxOptions
from support.layouts import blank, normal

# Relative: the sum of a row, whose chains of additions are short, the reciprocal and the products.
ROW_SUM = 128 * U


def hidden_by(shape, mask=None, causal=None):
    hidden = torch.zeros(shape, dtype=torch.bool)
    if causal is not None:
        queries, keys = (1, *shape)[-2:]
        above = torch.ones(queries, keys, dtype=torch.bool).triu(1 if causal == "top_left" else 1 + keys - queries)
        hidden |= above.reshape(shape[-2:])
    return hidden if mask is None else hidden | mask.bool()


def probabilities(x, scale=1.0, mask=None, causal=None, offsets=None):
    """y, and the offset's share of each row. Gradients flow through them."""
    scores = (x.double() * torch.tensor(scale).item()).masked_fill(hidden_by(x.shape, mask, causal), -torch.inf)
    last = torch.tensor(-torch.inf) if offsets is None else offsets.double().reshape(-1, 1, 1)
    scores = torch.cat([scores, last.expand(*x.shape[:-1], 1)], dim=-1)
    empty = scores.isneginf().all(-1, keepdim=True)
    whole = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    return whole[..., :-1], whole[..., -1]


def relative_error(x, scale):
    """Of a probability: an exponent is rounded three times, and so are those in the sum."""
    sizes = (x.double() * scale).abs().nan_to_num(0, 0, 0)
    return ROW_SUM + 12 * U * (sizes.max() if x.numel() else 0)


def assert_is_softmax(y, x, scale=1.0, **options):
    exact, _ = probabilities(x, scale, **options)
    # Exponentials below 2^-125 may be flushed to zero.
    error = exact * relative_error(x, scale) + 2.0**-125 * (exact > 0)
    assert_within(y, exact, rounded(exact, error, y.dtype) * (exact > 0), "y")


def assert_is_gradient(grad_x, y, grad_y, scale=1.0):
    """Given the rounded y that backward reads. Returns each row's sum of y * grad_y, and its error."""
    y, grad_y = y.cpu().double(), grad_y.cpu().double()
    terms = torch.where(y == 0, 0, y * grad_y)
    along_y, error = terms.sum(-1, keepdim=True), ROW_SUM * terms.abs().sum(-1, keepdim=True)
    exact = scale * (terms - y * along_y)
    bound = rounded(exact, abs(scale) * y * error + 5 * U * exact.abs(), grad_x.dtype)
    assert_within(grad_x, exact, bound * (y > 0), "grad_x")
    return along_y.squeeze(-1), error.squeeze(-1)


CAUSALITIES = [None, "top_left", "bottom_right"]  # In the order of NG_CAUSALITY_*.


def check(ng, x, scale=0.75, mask=None, causal=None, offsets=None, layout="dense", grad_y=None):
    """Forward and backward."""
    as_bytes = None if mask is None else mask.view(torch.uint8)
    options = SoftmaxOptions(causality=CAUSALITIES.index(causal), mask=as_bytes, offsets=offsets)
    grad_y = normal(*x.shape, dtype=x.dtype) if grad_y is None else grad_y
    y, grad_x = blank(x.shape, x.dtype, layout), blank(x.shape, x.dtype, layout)
    shares, grad_offsets = (None, None) if offsets is None else (blank([x.shape[:-1].numel()]), blank(offsets.shape))

    ng.softmax(x, scale, options, y, shares)
    ng.softmax_backward(grad_y, y, shares, scale, options, grad_x, grad_offsets)

    assert_is_softmax(y, x, scale, mask=mask, causal=causal, offsets=offsets)
    along_y, error = assert_is_gradient(grad_x, y, grad_y, scale)
    if offsets is not None:
        _, exact = probabilities(x, scale, mask, causal, offsets)
        share_error = exact * relative_error(x, scale)
        assert_within(shares, exact.flatten(), share_error.flatten(), "the offsets' shares")
        bound = exact * error + (share_error + shares.numel() * U * exact) * along_y.abs()
        assert_within(grad_offsets.flatten(), -(exact * along_y).sum((0, 2)), bound.sum((0, 2)), "grad_offsets")
    return y, grad_x
