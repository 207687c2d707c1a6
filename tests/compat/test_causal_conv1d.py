"""`causal_conv1d` against float64."""

import importlib.metadata
import inspect
import itertools

import causal_conv1d
import pytest
import torch
import torch.nn.functional as F
from causal_conv1d import causal_conv1d_fn, causal_conv1d_update, cpp_functions
from causal_conv1d.causal_conv1d_interface import causal_conv1d_ref, causal_conv1d_update_ref
from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states

from support.served_convs import assert_near, check, correlate

randn = torch.randn


def problem(length=21):
    """A channel-last slice of a wider projection, a weight, a bias and a state."""
    return randn(2, length, 24)[..., 8:16].mT, randn(8, 4), randn(8), randn(2, 3, 8).mT


def with_states(x, weight, bias, state):
    return correlate(x, weight, bias, initial_state=state, activation="silu", return_state=True)


def test_version_and_the_signatures_that_transformers_filters_by():
    assert importlib.metadata.version("causal-conv1d") == causal_conv1d.__version__ == "1.6.1"
    assert " ".join(inspect.signature(causal_conv1d_fn).parameters) == (
        "x weight bias seq_idx initial_states return_final_states final_states_out activation"
    )
    assert " ".join(inspect.signature(causal_conv1d_update).parameters) == (
        "x conv_state weight bias activation cache_seqlens conv_state_indices"
    )


@pytest.mark.parametrize("activation", [None, "silu", "swish"])
def test_sequences_keep_their_layout(device, activation):
    x, weight, bias, _ = problem()
    for signal in x, x.contiguous().bfloat16():
        check(
            lambda *t: causal_conv1d_fn(*t, activation=activation),
            lambda *t: correlate(*t, activation=activation),
            *(device, signal, weight, bias),
        )
        y = causal_conv1d_fn(signal.to(device), weight.to(device))
        assert (y if signal.is_contiguous() else y.mT).is_contiguous()


def test_packed_sequences(device):
    ids = torch.tensor([[0] * 2 + [1] * 19, [0] * 15 + [-1] * 6], dtype=torch.int32)
    check(
        lambda *t: causal_conv1d_fn(*t, ids.to(device)), lambda *t: correlate(*t, seq_idx=ids), device, *problem()[:3]
    )


@pytest.mark.parametrize("length", [2, 21])
def test_states(device, length):
    x, _, _, state = tensors = problem(length)
    check(lambda *t: causal_conv1d_fn(*t[:3], None, t[3], True, None, "silu"), with_states, device, *tensors)
    check(lambda *t: causal_conv1d_ref(*t, True, None, "silu"), with_states, device, *tensors)

    buffer = torch.empty_like(state, device=device)
    check(lambda *t: causal_conv1d_fn(*t[:3], None, t[3], True, buffer, "silu"), with_states, device, *tensors)
    assert torch.equal(buffer.cpu(), torch.cat([state, x], -1)[..., -3:])
    assert not buffer.requires_grad


@pytest.mark.parametrize("update", [causal_conv1d_update, causal_conv1d_update_ref])
def test_decoding_as_transformers_does(device, update):
    """Its state has a slot for each tap, and wants a gradient if it was filled outside `no_grad`."""
    x, weight, bias, _ = problem(9)
    state = x[..., 1:5].to(device, copy=True).requires_grad_()
    steps = [update(t, state, weight.to(device), bias.to(device), "silu") for t in x[..., 5:].to(device).split(1, -1)]
    exact = correlate(x.double(), weight.double(), bias.double(), activation="silu")
    assert_near(torch.cat(steps, -1), exact[..., 5:], 1e-5)
    assert torch.equal(state.cpu(), x[..., 5:])


@pytest.mark.parametrize("update", [causal_conv1d_update, cpp_functions.causal_conv1d_update_function])
def test_decoding_in_a_pool_of_rings(device, update):
    x, weight, pool = randn(2, 8, 1), randn(8, 4), randn(3, 8, 5)
    positions, rows = torch.tensor([[6, 0], [2, -1]], dtype=torch.int32, device=device)
    state = pool.to(device, copy=True)
    y = update(x.to(device), state, weight.to(device), None, None, positions, rows)

    assert_near(y[:1], correlate(x[:1].double(), weight.double(), initial_state=pool[2:, :, [3, 4, 0]].double()), 1e-5)
    assert not y[1].any()
    pool[2, :, 1] = x[0, :, 0]
    assert torch.equal(state.cpu(), pool)


class Fused(torch.autograd.Function):
    """Calls each direction itself, and has the input's gradient written into a wider one, as mamba-ssm does."""

    @staticmethod
    def forward(ctx, x, weight, bias, state):
        ctx.save_for_backward(x, weight, bias, state)
        final = torch.empty_like(state)
        return cpp_functions.causal_conv1d_fwd_function(x, weight, bias, None, state, final, True), final

    @staticmethod
    def backward(ctx, dout, dfinal):
        x, weight, bias, state = ctx.saved_tensors
        dx = x.new_empty(2, x.shape[2], 16)[..., 8:].mT
        _, *others = cpp_functions.causal_conv1d_bwd_function(
            x, weight, bias, dout, None, state, dfinal, dx, True, True
        )
        return dx, *others


def test_each_direction_by_itself(device):
    check(Fused.apply, with_states, device, *problem())


@pytest.mark.parametrize("wants_state", [False, True])
def test_backward_without_the_optional_tensors(device, wants_state):
    x, weight, _, state = problem()
    dout = randn(x.shape)
    leaves = [tensor.double().requires_grad_() for tensor in (x, weight, 0 * state)]
    exact = torch.autograd.grad(correlate(*leaves[:2], initial_state=leaves[2]), leaves, dout.double())

    dx, dweight, dbias, dstate = cpp_functions.causal_conv1d_bwd_function(
        x.to(device), weight.to(device), None, dout.to(device), None, None, None, None, wants_state, False
    )
    assert dbias is None
    assert (dstate is not None) == wants_state
    for actual, expected in zip([dx, dweight, dstate][: 2 + wants_state], exact, strict=False):
        assert_near(actual, expected, 1e-5)


@pytest.mark.parametrize(("offsets", "slots"), [([0, 2, 2, 9, 13], 4), ([0, 13], 20), ([0], 3), ([0, 13], 0)])
def test_states_of_packed_sequences(device, offsets, slots):
    x = randn(13, 16).bfloat16()
    states = causal_conv1d_varlen_states(x.to(device)[:, 4:12], torch.tensor(offsets, device=device), slots)
    assert states.shape == (len(offsets) - 1, 8, slots)
    assert states.mT.is_contiguous()
    for state, (begin, end) in zip(states, itertools.pairwise(offsets), strict=True):
        assert torch.equal(state.cpu(), F.pad(x[begin:end, 4:12].T, (slots, 0))[:, end - begin :])


def test_bad_input():
    x, weight, _, state = problem()
    with pytest.raises(NotImplementedError, match="causal_conv1d_fn: activation is 'relu'"):
        causal_conv1d_fn(x, weight, activation="relu")
    with pytest.raises(NotImplementedError, match="causal_conv1d_update: activation is 'identity'"):
        causal_conv1d_update(x, state, weight, activation="identity")
    with pytest.raises(ValueError, match=r"final_states_out is torch.float32 \[2, 8, 4\].* Pass .*\[2, 8, 3\]"):
        causal_conv1d_fn(x, weight, return_final_states=True, final_states_out=randn(2, 8, 4))
    with pytest.raises(ValueError, match=r"varlen_states: x has shape \[2, 8, 21\]"):
        causal_conv1d_varlen_states(x, torch.tensor([0, 2]), 3)
    with pytest.raises(ValueError, match=r"varlen_states: cu_seqlens is torch.float32"):
        causal_conv1d_varlen_states(x[0], torch.tensor([0.0, 2.0]), 3)
