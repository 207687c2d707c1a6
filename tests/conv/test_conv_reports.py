"""Inputs on which other libraries' direct convolutions have been reported to fail."""

import pytest
import torch
import torch.nn.functional as F

import narrowgauge.torch as ng
from support.bounds import assert_same_bits
from support.direct_conv import check_elements, exact_conv, in_order
from support.signals import BOUNDS, REAL, assert_rows_close, normal

BF16, F16, F32, F64 = REAL


def make(dtype, batch, channels, length, order="first"):
    return {"x": in_order(normal(dtype, batch, channels, length), order), "weight": normal(dtype, channels, 4)}


def three_sequences(length):
    return (torch.arange(length, dtype=torch.int32) * 3 // length)[None]


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("length", [63, 64, 65, 127, 128, 129, 256, 257])
def test_seq_idx_around_the_end_of_a_span(device, dtype, length):
    check_elements(ng.causal_conv1d, device, make(dtype, 1, 16, length, "last"), seq_idx=three_sequences(length))


@pytest.mark.gpu
def test_seq_idx_on_many_channels_of_an_odd_length():
    x, weight = torch.randn(1, 4099, 10240, dtype=BF16, device="cuda").mT, normal(BF16, 10240, 4).cuda()
    ids = three_sequences(4099).cuda()
    parts = x.double().split(ids[0].bincount().tolist(), -1)
    expected = torch.cat([F.conv1d(F.pad(part, (3, 0)), weight.double()[:, None], groups=10240) for part in parts], -1)
    y = ng.causal_conv1d(x, weight, tap_order="correlation", seq_idx=ids)
    torch.testing.assert_close(y.double(), expected, rtol=2**-8, atol=1e-5)


def test_backward_without_a_bias(device):
    check_elements(ng.causal_conv1d, device, make(F16, 4, 128, 500), activation="swish")


def test_forward_without_a_state(device):
    check_elements(ng.causal_conv1d, device, make(BF16, 1, 64, 1026))


def test_a_gradient_that_is_a_slice_of_a_wider_one(device):
    x, weight = (tensor.to(device).requires_grad_() for tensor in make(F32, 2, 96, 64, "last").values())
    y = torch.cat([ng.causal_conv1d(part, weight[:32], tap_order="fir").mT for part in x.chunk(3, 1)], -1)
    gradient = torch.randn_like(y)
    whole = ng.causal_conv1d(x, weight[:32].repeat(3, 1), tap_order="fir").mT
    expected = exact_conv(x.double(), weight[:32].repeat(3, 1).double()).mT
    grad_x, grad_weight = torch.autograd.grad(y, [x, weight], gradient)
    assert_same_bits(grad_x, torch.autograd.grad(whole, x, gradient)[0])
    for actual, exact in zip((grad_x, grad_weight), torch.autograd.grad(expected, [x, weight], gradient), strict=True):
        assert_rows_close(actual, exact.cpu().double(), BOUNDS[F32])


def test_offsets_over_a_batch_are_refused(device):
    x, weight = torch.ones(2, 1024, 768, dtype=BF16, device=device).mT, torch.ones(768, 4, dtype=BF16, device=device)
    offsets = torch.tensor([0, 1024, 2048], dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=r"x has shape \[2, 768, 1024\]. Put all the tokens in a batch of 1"):
        ng.causal_conv1d(x, weight, tap_order="fir", cu_seqlens=offsets)


@pytest.mark.parametrize("taps", [3, 5])
def test_a_sum_loss_over_long_rows_matches_conv1d(device, taps):
    channels = 512 if device == "cuda" else 4
    theirs = torch.nn.Conv1d(channels, channels, taps, padding=taps - 1, groups=channels).to(device, BF16).double()
    x = torch.randn(4, channels, 26000, dtype=BF16, device=device).double().requires_grad_()
    wide = [x, theirs.weight, theirs.bias]
    leaves = [tensor.detach().squeeze().to(BF16).requires_grad_() for tensor in wide]
    actual = torch.autograd.grad(ng.causal_conv1d(*leaves, tap_order="correlation").sum(), leaves)
    for ours, expected in zip(actual, torch.autograd.grad(theirs(x)[..., :26000].sum(), wide), strict=True):
        assert_rows_close(ours, expected.squeeze().cpu(), BOUNDS[BF16])
