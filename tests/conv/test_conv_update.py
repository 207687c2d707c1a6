"""causal_conv1d_update."""

import pytest
import torch

import narrowgauge.torch as ng
from support.bounds import U, assert_same_bits, assert_within, rounded
from support.direct_conv import exact_conv, in_order
from support.signals import REAL, normal

BF16, F16, F32, F64 = REAL
CHUNKS = [1, 1, 2, 9, 1, 30]


def assert_convolved(y, x, weight, bias, activation=None):
    x, weight, bias = (tensor.double() for tensor in (x, weight, bias))
    exact = exact_conv(x, weight, bias, activation=activation)
    error = 32 * (2.0**-53 if y.dtype == F64 else U) * exact_conv(x.abs(), weight.abs(), bias.abs())
    assert_within(y, exact, rounded(exact, error, y.dtype))


@pytest.mark.parametrize(
    ("dtype", "taps", "slots"), [(BF16, 4, 3), (BF16, 4, 4), (F16, 1, 0), (F32, 20, 25), (F64, 2, 7)]
)
@pytest.mark.parametrize("ring", [False, True])
def test_steps_give_the_convolution_and_leave_the_last_samples(device, dtype, taps, slots, ring):
    x, weight, bias = normal(dtype, 3, 130, sum(CHUNKS)), normal(dtype, 130, taps), normal(dtype, 130)
    state = in_order(torch.zeros(3, 130, slots, dtype=dtype, device=device), "last" if ring else "first")
    positions = torch.tensor([0, 1001, -2], dtype=torch.int32, device=device) if ring else None
    parameters, pieces = (weight.flip(-1).to(device), bias.to(device)), []
    for chunk in x.to(device).split(CHUNKS, -1):
        options = {"tap_order": "correlation", "activation": "silu", "positions": positions}
        y = ng.causal_conv1d_update(chunk.squeeze(-1), state, *parameters, **options)
        assert y.shape == chunk.squeeze(-1).shape
        pieces.append(y.reshape(chunk.shape))
        positions = positions + chunk.shape[-1] if ring else None
    assert_convolved(torch.cat(pieces, -1), x, weight, bias, "silu")
    for row in range(3):
        assert_same_bits(state[row], x[row, :, x.shape[-1] - slots :].roll(int(positions[row]) if ring else 0, -1))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_rows_of_a_pool(device, dtype):
    x, weight, bias, pool = normal(F32, 3, 6, 2), normal(F32, 2, 4), normal(F32, 6), normal(F32, 5, 6, 3)
    state, rows = pool.to(device, copy=True), torch.tensor([4, -1, 1], dtype=dtype, device=device)
    y = ng.causal_conv1d_update(
        x.to(device), state, weight.to(device), bias.to(device), tap_order="fir", state_indices=rows
    )
    both = torch.cat([pool[[4, 1]], x[[0, 2]]], -1)
    torch.testing.assert_close(
        y[[0, 2]].cpu(), exact_conv(both.double(), weight.double(), bias.double())[..., 3:].float()
    )
    assert not y[1].any()
    pool[[4, 1]] = both[..., 2:]
    assert_same_bits(state, pool)


def test_a_row_past_the_end_changes_nothing(device):
    x, state, weight = (torch.ones(shape, device=device) for shape in [(1, 4), (2, 4, 3), (4, 4)])
    options = {"tap_order": "fir", "state_indices": torch.tensor([2], device=device)}
    if device == "cpu":
        with pytest.raises(ValueError, match=r"state_indices\[0\] is 2, but state has 2 rows"):
            ng.causal_conv1d_update(2 * x, state, weight, **options)
    else:
        assert ng.causal_conv1d_update(2 * x, state, weight, **options).isnan().all()
    assert (state == 1).all()


def test_an_input_inside_the_state_is_refused():
    pool = torch.ones(2, 4, 3)
    with pytest.raises(ValueError, match="x and state share memory"):
        ng.causal_conv1d_update(pool[..., :1], pool, torch.ones(4, 4), tap_order="fir")
    assert (ng.causal_conv1d_update(pool[1:, :, 0], pool[:1], torch.ones(4, 4), tap_order="fir") == 4).all()


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_decoding_in_a_graph():
    x, weight, bias = normal(BF16, 3, 130, 9), normal(BF16, 130, 4), normal(BF16, 130)
    token, state = (torch.zeros(3, 130, slots, dtype=BF16, device="cuda") for slots in (1, 3))
    positions, parameters = torch.zeros(3, dtype=torch.int32, device="cuda"), (weight.cuda(), bias.cuda())
    graph, pieces = torch.cuda.CUDAGraph(), []
    ng.causal_conv1d_update(token, state, *parameters, tap_order="fir", positions=positions)
    with torch.cuda.graph(graph):
        y = ng.causal_conv1d_update(token, state, *parameters, tap_order="fir", positions=positions)
        positions += 1
    for sample in x.split(1, -1):
        token.copy_(sample)
        graph.replay()
        pieces.append(y.cpu())
    assert_convolved(torch.cat(pieces, -1), x, weight, bias)


def test_autograd_sees_that_the_state_changed():
    state, factor = torch.ones(1, 4, 3), torch.ones(1, requires_grad=True)
    loss = (state * factor).sum()
    assert not ng.causal_conv1d_update(factor.expand(1, 4), state, torch.ones(4, 4), tap_order="fir").requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": torch.ones(2, 4, 2)}, r"state has shape \[2, 4, 2\], but weight has 4 taps. .* 3 samples or more"),
        ({"state": torch.ones(3, 4, 3)}, r"state has shape \[3, 4, 3\]"),
        ({"state": torch.ones(1, 4, 3).expand(2, 4, 3)}, "state is written"),
        ({"state": torch.ones(2, 4, 3, requires_grad=True)}, "state .* requires a gradient"),
        ({"positions": torch.ones(2)}, "positions has dtype float32"),
        ({"state_indices": torch.tensor([0])}, r"state_indices has shape \[1\]"),
        ({"state_indices": torch.tensor([1, 1])}, r"state_indices\[1\] is 1, as an earlier one is"),
        ({"activation": "gelu"}, "activation is 'gelu'"),
    ],
)
def test_bad_input_is_named(changes, message):
    arguments = {"x": torch.ones(2, 4), "state": torch.ones(2, 4, 3), "weight": torch.ones(4, 4)} | changes
    with pytest.raises(ValueError, match=f"causal_conv1d_update: {message}"):
        ng.causal_conv1d_update(**arguments, tap_order="fir")
