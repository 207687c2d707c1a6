"""The ops that reduce a row or a head: softmax, cross entropy and the norms of heads."""

import ctypes

import torch

from support import c_api, cross_entropy, heads, softmax
from support.bounds import U, assert_within, rounded
from support.cases import for_all
from support.layouts import blank, normal
from support.references import leaf


@for_all
def test_softmax(case):
    shape = [case.size(3), case.size(3), case.size(9), case.size(300)]
    mask = case.maybe(torch.rand([case.pick([size, 1]) for size in shape]) < 0.3)
    x, causal = normal(*shape, dtype=case.dtype(), scale=4), case.pick(softmax.CAUSALITIES)
    softmax.check(case.api, x, mask=mask, causal=causal, offsets=case.maybe(normal(shape[1])))


@for_all
def test_cross_entropy(case):
    rows, classes, mean, smoothing = case.leading(20), case.size(1100, 1), case.flag(), case.pick([0.0, 0.1])
    logits = normal(*rows, classes, dtype=case.dtype(), scale=3)
    targets = torch.randint(-1, classes, rows, dtype=case.pick([torch.int64, torch.int32]))
    options, count = c_api.CrossEntropyOptions(reduction=mean, label_smoothing=smoothing), (ctypes.c_int64 * 1)()
    mirror = c_api.Mirror(case.device)
    c_api.invoke("cross_entropy_statistics_count", logits, targets, options, count, describe=mirror.describe)
    loss, kept, grad = blank([] if mean else rows), blank([count[0]]), blank(logits.shape, logits.dtype)
    grad_loss = normal(*loss.shape)

    case.api.cross_entropy(logits, targets, -1, options, loss, kept)
    case.api.cross_entropy_backward(grad_loss, logits, targets, kept.detach(), -1, options, grad)

    exact = cross_entropy.Reference(logits, targets, grad_loss, smoothing, mean, -1)
    assert_within(loss, exact.loss, exact.loss_bound, "the loss")
    assert_within(grad, exact.grad, exact.grad_bound, "the gradient")


@for_all
def test_qk_norm(case):
    length, size, kv_heads = case.size(9), case.size(130, 8), case.between(1, 2)
    x = normal(case.size(3), length, kv_heads * case.between(3, 4), size, dtype=case.dtype())
    angles = case.maybe(normal(length, 2 * case.size(size // 2, 1), scale=30))
    rope = {"kv_heads": kv_heads, "grouped": case.flag()} | ({} if angles is None else {"interleaved": case.flag()})
    before_rope = 0 if angles is None else case.flag()
    heads.QkNorm(case.pick(heads.NORMS), x, angles, before_rope, rope=rope).check(case.api)


@for_all
def test_l2_norm(case):
    x, grad_y = normal(2, *case.leading(20), case.size(300, 1), dtype=case.dtype())
    y, grad_x, wide = blank(x.shape, x.dtype), blank(x.shape, x.dtype), leaf(x)

    case.api.l2_norm(x, 0.25, y)
    case.api.l2_norm_backward(grad_y, x, 0.25, grad_x)

    scale = (wide.square().sum(-1, keepdim=True) + 0.25).rsqrt()
    (exact_grad,) = torch.autograd.grad(exact := wide * scale, wide, grad_y.double())
    assert_within(y, exact, rounded(exact, 64 * U * exact.abs(), x.dtype))
    size = grad_y.double().norm(dim=-1, keepdim=True) * scale
    assert_within(grad_x, exact_grad, rounded(exact_grad, 64 * U * size, x.dtype), "grad_x")
