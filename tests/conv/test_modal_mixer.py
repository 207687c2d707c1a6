"""modal_mixer against float64 direct sums and SciPy."""

import itertools

import pytest
import scipy.signal
import torch

from narrowgauge.torch import modal_mixer
from support.bounds import assert_same_bits
from support.modal import (
    BOUNDS,
    NAMES,
    accumulator,
    assert_mixer_near,
    assert_near,
    differentiate,
    exact_mixer,
    in_float64,
    make_inputs,
    upstream_for,
)
from support.signals import REAL

# One for each way to scan: on tensor cores, and lane by lane.
SCANS = [torch.bfloat16, torch.float32]


def mixer(history=None, modes=None, tap_order="fir", **arguments):
    state = None if history is None else (history, modes)
    y, final = modal_mixer(**arguments, tap_order=tap_order, initial_state=state, return_state=True)
    return y, *final


def stateless(**arguments):
    return (modal_mixer(**arguments, tap_order="fir"),)


def on(device, inputs):
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def without(inputs, *names):
    return {name: tensor for name, tensor in inputs.items() if name not in names}


def check(device, inputs, function=mixer):
    dtype = inputs["x"].dtype
    upstream = upstream_for(inputs)[: 1 if function is stateless else 3]
    results, gradients = differentiate(function, on(device, inputs), upstream)
    assert [result.dtype for result in results] == [dtype, dtype, accumulator(dtype)][: len(results)]
    assert all(gradients[name].dtype == tensor.dtype for name, tensor in inputs.items())
    assert_mixer_near((results, gradients), differentiate(exact_mixer, in_float64(inputs), upstream), dtype)


# A GPU steps through 8 samples or fewer, and otherwise has chunks of 32, tiles of 512 and, for so few rows, spans
# of 2,048.
@pytest.mark.parametrize("length", [1, 2, 8, 9, 32, 33, 511, 512, 513, 1000, 2048, 2049, 2568, 8194])
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_matches_float64(device, dtype, length):
    check(device, make_inputs(dtype, length, batch=1 if length > 4096 else 2))


@pytest.mark.parametrize("absent", [("history", "modes"), ("skip", "history", "modes")], ids=["state", "skip"])
@pytest.mark.parametrize("length", [3, 2600, 2602])
@pytest.mark.parametrize("dtype", SCANS, ids=str)
def test_optional_inputs_are_zero(device, dtype, length, absent):
    check(device, without(make_inputs(dtype, length), *absent), stateless)


@pytest.mark.parametrize(
    ("dtype", "channels", "length", "modes", "function"),
    [
        (torch.bfloat16, 24, 600, 16, stateless),
        (torch.bfloat16, 17, 9, 16, mixer),
        (torch.bfloat16, 17, 2570, 16, mixer),
        (torch.float16, 10, 1024, 20, mixer),
    ],
)
def test_teams_of_channels_last(device, dtype, channels, length, modes, function):
    inputs = make_inputs(dtype, length, batch=1 if length > 1000 else 2, channels=channels, modes=modes)
    inputs["x"] = inputs["x"].mT.contiguous().mT
    check(device, inputs if function is mixer else without(inputs, "history", "modes"), function)


@pytest.mark.parametrize("modes", [1, 15, 17, 33, 64, 65, 200])
@pytest.mark.parametrize("dtype", SCANS, ids=str)
def test_any_number_of_modes(device, dtype, modes):
    check(device, make_inputs(dtype, 2100, batch=1, modes=modes))
    check(device, make_inputs(dtype, 2, modes=modes))


@pytest.mark.parametrize("taps", [1, 2, 4, 8, 9, 32, 45])
@pytest.mark.parametrize("dtype", SCANS, ids=str)
def test_any_projection_width(device, dtype, taps):
    for length in (3, 2051):
        check(device, make_inputs(dtype, length, taps=taps))


@pytest.mark.parametrize("rates", [(1e-9, 1e-6), (1e-5, 1e-3), (0.3, 4), (1e-7, 1e4)], ids=str)
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_slow_and_fast_poles(device, dtype, rates):
    check(device, make_inputs(dtype, 4200, batch=1, rates=rates))


@pytest.mark.parametrize("dtype", SCANS, ids=str)
def test_poles_of_zero_one_and_more(device, dtype):
    inputs = make_inputs(dtype, 600)
    inputs["log_poles"][:, :4] = torch.tensor([0, -3e38, -200, 0.002])
    check(device, inputs)
    infinite = inputs | {"log_poles": torch.where(inputs["log_poles"] < -100, -torch.inf, inputs["log_poles"])}
    assert_same_bits(mixer(**on(device, infinite))[0], mixer(**on(device, inputs))[0])


@pytest.mark.parametrize("dtype", REAL[:2], ids=str)
def test_modes_that_cancel_keep_the_bound(device, dtype):
    """Rounding each mode's state to 16 bits would miss it many times over."""
    inputs = without(make_inputs(dtype, 1100, modes=2), "skip", "history", "modes")
    inputs["log_poles"][:] = torch.tensor([-0.01, -0.0103])
    inputs["residues"][:] = torch.tensor([1.0, -1.0])
    check(device, inputs, stateless)


def test_float16_products_and_states_may_pass_its_range(device):
    inputs = make_inputs(torch.float16, 600)
    inputs["projection_weight"] *= torch.tensor([1e-6, 500, 500] * 2)[:, None]
    y = mixer(**on(device, inputs))[0]
    assert_near(y, exact_mixer(**in_float64(inputs))[0], BOUNDS[torch.float16], "y")


@pytest.mark.parametrize("dtype", SCANS, ids=str)
def test_grouped_parameters_of_other_types(device, dtype):
    inputs = make_inputs(dtype, 40, batch=9, channels=4)
    inputs["projection_weight"] = inputs["projection_weight"][:3].half()
    inputs["log_poles"] = inputs["log_poles"][:2].bfloat16()
    inputs["residues"] = inputs["residues"][:2]
    inputs["skip"] = inputs["skip"].bfloat16()
    check(device, inputs)


def test_correlation_order_reverses_the_projection(device):
    def reversed_taps(projection_weight, **rest):
        return mixer(projection_weight=projection_weight.flip(-1), tap_order="correlation", **rest)

    check(device, make_inputs(torch.float32, 70), reversed_taps)


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1), (2, 0, 1)], ids=["channel-major", "last", "time-major"])
@pytest.mark.parametrize(("dtype", "taps"), [(torch.bfloat16, 3), (torch.bfloat16, 9), (torch.float32, 3)], ids=str)
def test_layouts_give_the_same_bits(device, dtype, taps, order):
    def stored_in_order(tensor):
        if tensor.dim() < 3:
            return tensor.repeat_interleave(2, -1)[..., ::2]
        return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=device).copy_(tensor)

    inputs = on(device, make_inputs(dtype, 520, channels=8, taps=taps))
    upstream = [grad.to(device) for grad in upstream_for(inputs)]
    results, gradients = differentiate(mixer, inputs, upstream)
    moved = differentiate(mixer, {k: stored_in_order(v) for k, v in inputs.items()}, map(stored_in_order, upstream))
    assert moved[0][0].permute(order).is_contiguous()
    assert moved[1]["x"].permute(order).is_contiguous()
    for ours, expected in zip([*moved[0], *moved[1].values()], [*results, *gradients.values()], strict=True):
        assert_same_bits(ours, expected)


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_matches_scipy(device, dtype):
    inputs = without(make_inputs(dtype, 3000, batch=1), "history", "modes")
    x, weight, log_poles, residues, skip = (tensor.numpy() for tensor in in_float64(inputs).values())
    (y,) = stateless(**on(device, inputs))
    for d in range(2):
        p = [scipy.signal.lfilter(weight[3 * d + i], 1, x[0, 3 * d + i]) for i in range(3)]
        u = p[1] * p[2]
        poles = torch.from_numpy(log_poles[d]).exp().numpy()
        z = sum(scipy.signal.lfilter([r], [1, -pole], u) for r, pole in zip(residues[d], poles, strict=True))
        assert_near(y[0, d], torch.from_numpy(p[0] * (z + skip[d] * u)), BOUNDS[dtype], "y")


@pytest.mark.parametrize("sizes", [[1] * 40, [0, 1, 5, 600, 0, 2, 33, 2100, 1]], ids=["ones", "mixed"])
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_chunks_give_the_result_of_one_pass(device, dtype, sizes):
    def streamed(x, history, modes, **parameters):
        pieces = []
        for chunk in x.split(sizes, -1):
            y, history, modes = mixer(x=chunk, history=history, modes=modes, **parameters)
            pieces.append(y)
        return torch.cat(pieces, -1), history, modes

    check(device, make_inputs(dtype, sum(sizes)), streamed)


def test_a_pole_near_one_does_not_drift_from_step_to_step(device):
    """In FP32 it would be 3e-8 off, and a plain recurrence would multiply that by the number of steps."""
    inputs = make_inputs(torch.float32, 1500, batch=1, channels=1, modes=4)
    inputs["log_poles"].fill_(-100.5 * 2**-24)
    inputs["modes"] *= 100
    arguments = on(device, inputs)
    for sample in arguments.pop("x").split(1, -1):
        _, arguments["history"], arguments["modes"] = mixer(x=sample, **arguments)
    assert_near(arguments["modes"], exact_mixer(**in_float64(inputs))[2], BOUNDS[torch.float32], "the final modes")


@pytest.mark.parametrize("dtype", SCANS, ids=str)
def test_one_long_row_of_more_than_32_spans(device, dtype):
    check(device, make_inputs(dtype, 70_001, batch=1, channels=1, modes=5, rates=(1e-6, 1e-3)))


@pytest.mark.parametrize("dtype", SCANS, ids=str)
def test_a_nan_stays_in_its_row(device, dtype):
    inputs = on(device, make_inputs(dtype, 2100, channels=3))
    upstream = upstream_for(inputs)
    clean, clean_gradients = differentiate(mixer, inputs, upstream)
    inputs["x"][1, 3:6, [0, 1000, -1]] = torch.nan
    results, gradients = differentiate(mixer, inputs, upstream)
    assert results[0][1, 1].isnan().all()
    for b, d in set(itertools.product(range(2), range(3))) - {(1, 1)}:
        assert_same_bits(results[0][b, d], clean[0][b, d])
        assert_same_bits(results[2][b, d], clean[2][b, d])
        assert_same_bits(gradients["x"][b, 3 * d : 3 * d + 3], clean_gradients["x"][b, 3 * d : 3 * d + 3])
    for name in ("log_poles", "residues", "skip"):
        assert_same_bits(gradients[name][::2], clean_gradients[name][::2], name)


@pytest.mark.parametrize("name", NAMES)
def test_one_gradient_alone_has_the_same_bits(device, name):
    inputs = on(device, make_inputs(torch.bfloat16, 2100, batch=1))
    upstream = [grad.to(device) for grad in upstream_for(inputs)]
    _, gradients = differentiate(mixer, inputs, upstream)
    leaf = inputs[name].requires_grad_()
    assert_same_bits(torch.autograd.grad(mixer(**inputs), leaf, upstream)[0], gradients[name])


@pytest.mark.parametrize(("batch", "channels", "length"), [(0, 2, 5), (2, 0, 5), (2, 2, 0)])
def test_empty(device, batch, channels, length):
    inputs = on(device, make_inputs(torch.float32, length, batch, channels))
    upstream = upstream_for(inputs)
    (y, history, modes), gradients = differentiate(mixer, inputs, upstream)
    assert y.shape == (batch, channels, length)
    assert torch.equal(history, inputs["history"])
    assert torch.equal(modes, inputs["modes"])
    assert torch.equal(gradients["history"].cpu(), upstream[1])
    assert torch.equal(gradients["modes"].cpu(), upstream[2])
    assert not any(gradients[name].any() for name in NAMES[:5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 7, 5)}, r"x has shape \[2, 7, 5\]. Pass three channels"),
        ({"x": torch.zeros(6, 5)}, r"x has shape .* \[batch, channels, length\]"),
        ({"x": torch.zeros(2, 6, 5, dtype=torch.int32)}, "x has dtype int32"),
        ({"x": torch.zeros(2, 6, 5).double()}, "projection_weight has dtype float32. Convert it to float64"),
        ({"projection_weight": torch.zeros(4, 3)}, "projection_weight has shape .* 6 channels"),
        ({"projection_weight": torch.zeros(6, 0)}, "projection_weight has shape .* one tap or more"),
        ({"log_poles": torch.zeros(3, 4), "residues": torch.zeros(3, 4)}, "log_poles has shape .* 2 channels"),
        ({"log_poles": torch.zeros(2, 0), "residues": torch.zeros(2, 0)}, "log_poles has shape .* one mode or more"),
        ({"residues": torch.zeros(2, 4)}, r"residues has shape \[2, 4\]. Pass a tensor of shape \[2, 16\]"),
        ({"residues": torch.zeros(2, 16).double()}, "residues has dtype float64"),
        ({"skip": torch.zeros(6)}, r"skip has shape \[6\]"),
        ({"history": torch.zeros(2, 6, 3)}, r"the initial state's history has shape .* \[2, 6, 2\]"),
        ({"modes": torch.zeros(2, 2, 16).half()}, "the initial state's modes has dtype float16. Convert it to float32"),
        ({"tap_order": "causal"}, "tap_order is 'causal'"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=f"modal_mixer: {message}"):
        mixer(**make_inputs(torch.float32, 5) | change)


@pytest.mark.parametrize("state", [torch.zeros(2, 2, 16), (torch.zeros(2, 6, 2),), (torch.zeros(2, 6, 2), None)])
def test_a_state_is_a_pair_of_tensors(state):
    inputs = without(make_inputs(torch.float32, 5), "history", "modes")
    with pytest.raises(TypeError, match=r"modal_mixer: .*initial.state"):
        modal_mixer(**inputs, tap_order="fir", initial_state=state)


def check_rows(inputs, upstream, b, d, ours):
    """Compares one channel of one batch row, but for the gradients that sum over the batch."""

    def row(name, tensor):
        rows = slice(3 * d, 3 * d + 3) if name in ("x", "projection_weight", "history") else slice(d, d + 1)
        return tensor[b : b + 1, rows] if tensor.dim() == 3 else tensor[rows]

    names = ["y", "history", "modes"]
    exact = differentiate(
        exact_mixer,
        in_float64({name: row(name, tensor) for name, tensor in inputs.items()}),
        [*map(row, names, upstream)],
    )
    gradients = {name: row(name, tensor) for name, tensor in ours[1].items() if tensor.dim() == 3}
    assert_mixer_near(([*map(row, names, ours[0])], gradients), exact, inputs["x"].dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_rows_that_fill_the_gpu_stay_whole_and_repeat(dtype):
    inputs = on("cuda", make_inputs(dtype, 4104, channels=512))
    upstream = upstream_for(inputs)
    first, second = (differentiate(mixer, inputs, upstream) for _ in range(2))
    for ours, again in zip([*first[0], *first[1].values()], [*second[0], *second[1].values()], strict=True):
        assert_same_bits(ours, again)
    for b, d in ((0, 0), (1, 511)):
        check_rows(inputs, upstream, b, d, first)


@pytest.mark.gpu
@pytest.mark.huge
def test_the_far_end_of_a_tensor_past_2_to_the_32():
    batch, channels, length = 2, 88_000, 8192
    inputs = on("cuda", make_inputs(torch.bfloat16, 0, batch, channels))
    upstream = list(upstream_for(inputs))
    inputs["x"] = torch.randn(batch, 3 * channels, length, dtype=torch.bfloat16, device="cuda")
    upstream[0] = torch.randn(batch, channels, length, dtype=torch.bfloat16, device="cuda")
    assert inputs["x"].numel() > 2**32
    check_rows(inputs, upstream, batch - 1, channels - 1, differentiate(mixer, inputs, upstream))
