"""causal_conv1d and causal_conv."""

import numpy as np
import pytest
import scipy.signal
import torch
import torch.nn.functional as F

import narrowgauge.torch as ng
from support.bounds import assert_same_bits
from support.direct_conv import ORDERS, check_elements, check_rows, differentiate, exact_conv, in_order
from support.layouts import LAYOUTS, laid_out
from support.signals import BOUNDS, REAL, assert_rows_close, normal

BF16, F16, F32, F64 = REAL
# A step of runs, a tile of each type, and a span.
LENGTHS = [1, 2, 7, 8, 9, 255, 256, 257, 511, 513, 1023, 1024, 1025, 2049, 4096, 4097, 8194]


def make(dtype, taps, length, order="first", batch=2, channels=4, groups=None, state=False, bias=True, weights=None):
    inputs = {
        "x": in_order(normal(dtype, batch, channels, length), order),
        "weight": normal(weights or dtype, groups or channels, taps, scale=taps**-0.5),
    }
    if bias:
        inputs["bias"] = normal(weights or dtype, channels, scale=0.5)
    if state:
        inputs["initial_state"] = normal(dtype, batch, channels, taps - 1)
    return inputs


def packing(*lengths):
    return torch.repeat_interleave(torch.arange(len(lengths), dtype=torch.int32), torch.tensor(lengths))[None]


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("length", LENGTHS)
def test_short_filters_at_every_length(device, length, order):
    check_elements(ng.causal_conv1d, device, make(BF16, 4, length, order, channels=8), activation="silu")


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize(("dtype", "taps"), [(F16, 1), (F32, 2), (F64, 3), (BF16, 7), (F32, 9), (F16, 12)])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_short_filters_of_every_type_with_a_state(device, dtype, taps, activation, order):
    check_elements(ng.causal_conv1d, device, make(dtype, taps, 1100, order, state=True), activation=activation)


@pytest.mark.parametrize("channels", [1, 3, 6, 12, 1032])
def test_any_number_of_channels_last(device, channels):
    check_elements(ng.causal_conv1d, device, make(BF16, 4, 70, "last", channels=channels))


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_long_filters_at_every_length(device, dtype, length):
    check_rows(ng.causal_conv1d, exact_conv, device, make(dtype, 128, length))


@pytest.mark.parametrize("taps", [13, 32, 33, 64, 65, 255, 256, 257, 513, 1300])
@pytest.mark.parametrize("dtype", [F16, F32])
def test_long_filters_of_every_width(device, dtype, taps):
    check_rows(ng.causal_conv1d, exact_conv, device, make(dtype, taps, 1100, channels=2, state=True), return_state=True)


@pytest.mark.parametrize(
    ("taps", "length", "channels", "activation"),
    [
        (13, 2, 32, None),
        (32, 1024, 24, "silu"),
        (32, 1100, 35, None),
        (32, 1100, 9, None),
        (128, 4099, 16, None),
        (256, 1025, 16, None),
        (300, 1300, 16, None),
    ],
)
def test_long_filters_on_teams_of_channels_last(device, taps, length, channels, activation):
    inputs = make(BF16, taps, length, "last", channels=channels, state=True)
    check_rows(ng.causal_conv1d, exact_conv, device, inputs, activation=activation, return_state=True)


@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize(("taps", "order"), [(20, "last"), (300, "first")])
def test_long_filters_with_silu(device, dtype, taps, order):
    check_rows(ng.causal_conv1d, exact_conv, device, make(dtype, taps, 600, order, state=True), activation="silu")


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("taps", [1, 4, 32])
@pytest.mark.parametrize("length", [0, 1, 2, 40])
def test_gradients_flow_through_both_states(device, length, taps, order):
    check_rows(ng.causal_conv1d, exact_conv, device, make(F32, taps, length, order, state=True), return_state=True)
    check_rows(ng.causal_conv1d, exact_conv, device, make(F32, taps, length, order), return_state=True)


@pytest.mark.parametrize(("taps", "order"), [(4, "first"), (4, "last"), (32, "first")])
@pytest.mark.parametrize(("groups", "weights"), [(1, F32), (3, F16), (12, F32)])
def test_grouped_filters_of_another_type(device, groups, weights, taps, order):
    inputs = make(BF16, taps, 300, order, channels=12, groups=groups, weights=weights)
    check_rows(ng.causal_conv1d, exact_conv, device, inputs)


@pytest.mark.parametrize("function", [ng.causal_conv1d, ng.causal_conv])
@pytest.mark.parametrize("taps", [4, 32, 300])
def test_tap_orders_are_those_of_scipy_and_of_conv1d(device, function, taps):
    x, weight = (tensor.requires_grad_() for tensor in make(F64, taps, 400, bias=False).values())
    filtered = [[scipy.signal.lfilter(w, 1, row) for row, w in zip(rows, weight.data, strict=True)] for rows in x.data]
    assert_rows_close(
        function(x.to(device), weight.to(device), tap_order="fir"), torch.tensor(np.array(filtered)), 1e-13
    )

    expected = F.conv1d(F.pad(x, (taps - 1, 0)), weight[:, None], groups=4)
    y, gradient = function(x.to(device), weight.to(device), tap_order="correlation").cpu(), torch.randn_like(x)
    assert_rows_close(y, expected, 1e-13)
    for ours, theirs in zip(*(torch.autograd.grad(out, [x, weight], gradient) for out in (y, expected)), strict=True):
        assert_rows_close(ours, theirs, 1e-13)


@pytest.mark.parametrize(
    ("dtype", "taps"), [(BF16, 4), (BF16, 512), (BF16, 513), (F32, 32), (F32, 33), (F32, 128), (F32, 129), (F64, 2000)]
)
@pytest.mark.parametrize("state", [False, True])
def test_causal_conv_on_both_sides_of_its_choice(device, dtype, taps, state):
    inputs = make(dtype, taps, 1200, batch=1, channels=2, bias=False, state=state)
    check_rows(ng.causal_conv, exact_conv, device, inputs, return_state=state)


@pytest.mark.parametrize(("function", "taps"), [(ng.causal_conv1d, 4), (ng.causal_conv1d, 32), (ng.causal_conv, 300)])
def test_chunks_of_any_size_give_one_pass(device, function, taps):
    x, weight = make(F32, taps, 900, bias=False).values()
    state, pieces = None, []
    for chunk in x.to(device).split([1, 2, 0, 500, 1, 396], -1):
        y, state = function(chunk, weight.to(device), tap_order="fir", initial_state=state, return_state=True)
        pieces.append(y)
    assert_rows_close(torch.cat(pieces, -1), exact_conv(x.double(), weight.double()), BOUNDS[F32])


@pytest.mark.parametrize("tap_order", ["fir", "correlation"])
def test_taps_far_past_the_length_are_not_read(device, tap_order):
    inputs = make(BF16, 3000, 100, bias=False)
    expected, upstream = differentiate(exact_conv, {name: tensor.double() for name, tensor in inputs.items()}, {})
    ordered = (lambda taps: taps) if tap_order == "fir" else (lambda taps: taps.flip(-1))
    inputs["weight"][:, 256:] = torch.nan
    inputs = {"x": inputs["x"].to(device), "weight": ordered(inputs["weight"]).to(device)}
    actual, _ = differentiate(ng.causal_conv, inputs, {"tap_order": tap_order}, [upstream[0].to(device, BF16)])
    actual["grad_weight"] = ordered(actual["grad_weight"])
    for name, value in actual.items():
        assert_rows_close(value, expected[name], BOUNDS[BF16], name)


@pytest.mark.parametrize("order", ORDERS)
def test_results_and_gradients_keep_the_layout(device, order):
    inputs = {name: tensor.to(device) for name, tensor in make(F32, 4, 40, order).items()}
    actual, _ = differentiate(ng.causal_conv1d, inputs, {"tap_order": "fir"})
    assert actual["y"].stride() == actual["grad_x"].stride() == inputs["x"].stride()
    check_elements(ng.causal_conv1d, device, make(F32, 4, 40, order))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("taps", [4, 32])
def test_any_strides(device, layout, taps):
    def ours(**arguments):
        for name in ("x", "weight", "bias", "initial_state"):
            like = laid_out(arguments[name].detach().cpu(), layout)
            memory = torch.full([like.untyped_storage().nbytes() // 2], torch.nan, dtype=BF16, device=device)
            arguments[name] = memory.as_strided(like.shape, like.stride(), like.storage_offset()).copy_(arguments[name])
        return ng.causal_conv1d(**arguments)

    check_rows(ours, exact_conv, device, make(BF16, taps, 1031, state=True), return_state=True)


@pytest.mark.parametrize("shape", [(0, 4, 9), (2, 0, 9), (2, 4, 0)])
def test_empty_tensors(device, shape):
    inputs = {"x": torch.ones(shape), "weight": torch.ones(shape[1], 3), "bias": torch.ones(shape[1])}
    actual, _ = differentiate(ng.causal_conv1d, {k: v.to(device) for k, v in inputs.items()}, {"tap_order": "fir"})
    assert actual["y"].shape == actual["grad_x"].shape == shape
    assert not actual["grad_weight"].any()
    assert not actual["grad_bias"].any()


@pytest.mark.parametrize("wanted", ["x", "weight", "bias", "initial_state"])
@pytest.mark.parametrize(("taps", "order"), [(4, "first"), (4, "last"), (32, "first")])
def test_one_gradient_alone(device, wanted, taps, order):
    inputs = make(F32, taps, 600, order, state=True)
    check_rows(
        lambda **given: ng.causal_conv1d(
            **{k: v.detach() if k in inputs and k != wanted else v for k, v in given.items()}
        ),
        lambda **given: exact_conv(**{k: v if k == wanted else v.detach() for k, v in given.items()}),
        device,
        inputs,
    )


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize(("dtype", "taps"), [(BF16, 4), (F32, 12), (F16, 32), (F64, 300)])
def test_packed_sequences(device, dtype, taps, order):
    ids = torch.cat([packing(1, 2, 700, 1, 1, 395), packing(600, 3, 7, 490)])
    ids[1, 600:603] = ids[1, -20:] = -1
    ids[0, 704] = 2  # It is compared with each earlier token's, and need not be in a run.
    check_rows(ng.causal_conv1d, exact_conv, device, make(dtype, taps, 1100, order), seq_idx=ids, activation="silu")


@pytest.mark.parametrize("order", ["first", "last"])
def test_sequence_ids_of_64_bits(device, order):
    ids = torch.tensor([[2**31 - 1, 0, -(2**40), 7], [3, 2, 1, 0]]).repeat_interleave(10, 1)
    inputs = make(F32, 4, 40, order)
    check_rows(ng.causal_conv1d, exact_conv, device, inputs, seq_idx=ids)

    ids[1, 5] += 2**32  # Cut to 32 bits, it would pass for its neighbours' id.
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    if device == "cpu":
        with pytest.raises(ValueError, match=r"causal_conv1d: seq_idx\[1, 5\] is 4294967299. Number the sequences"):
            ng.causal_conv1d(**inputs, tap_order="fir", seq_idx=ids)
    else:
        assert ng.causal_conv1d(**inputs, tap_order="fir", seq_idx=ids.to(device)).isnan().all()


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize(("dtype", "on_host"), [(torch.int32, False), (torch.int64, True)])
def test_offsets_give_each_sequence_alone(device, order, dtype, on_host):
    lengths = [0, 5, 1, 0, 0, 300, 2, 0]
    offsets = torch.tensor([0, *lengths]).cumsum(0).to("cpu" if on_host else device, dtype)
    check_rows(
        lambda **given: ng.causal_conv1d(**given, cu_seqlens=offsets),
        lambda x, **given: torch.cat([exact_conv(part, **given) for part in x.split(lengths, -1)], -1),
        device,
        make(F32, 4, sum(lengths), order, batch=1),
    )


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("taps", [4, 32])
@pytest.mark.parametrize("packed", [False, True])
def test_a_nan_stays_in_its_sequence_row_and_channel(device, order, taps, packed):
    ids = packing(100, 43, 57).repeat(2, 1).to(device)
    inputs = {name: tensor.to(device) for name, tensor in make(BF16, taps, 200, order).items()}
    options = {"tap_order": "fir", "activation": "silu", "seq_idx": ids if packed else None}
    clean, upstream = differentiate(ng.causal_conv1d, inputs, options)
    spoiled = (1, 2, slice(100, 143) if packed else slice(None))
    inputs["x"][spoiled] = upstream[0][spoiled] = torch.nan
    actual, _ = differentiate(ng.causal_conv1d, inputs, options, upstream)
    for name, place in {"y": spoiled, "grad_x": spoiled, "grad_weight": 2, "grad_bias": 2}.items():
        expected = clean[name].detach().clone()
        expected[place] = torch.nan
        torch.testing.assert_close(actual[name], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("taps", "order"), [(4, "first"), (4, "last"), (128, "first")])
def test_gradients_repeat(device, taps, order):
    inputs = {name: tensor.to(device) for name, tensor in make(BF16, taps, 9000, order, groups=2, weights=F32).items()}
    first, upstream = differentiate(ng.causal_conv1d, inputs, {"tap_order": "fir"})
    second, _ = differentiate(ng.causal_conv1d, inputs, {"tap_order": "fir"}, upstream)
    for name, value in first.items():
        assert_same_bits(second[name].detach(), value.detach(), name)


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(4, 10)}, r"x has shape \[4, 10\]. Pass a tensor of shape \[batch, channels, length\]"),
        ({"x": torch.ones(1, 4, 10, dtype=torch.int32)}, "x has dtype int32. Convert it"),
        ({"weight": torch.ones(3, 4)}, r"weight has shape \[3, 4\], but there are 4 channels"),
        ({"weight": torch.ones(4, 1, 4)}, r"weight has shape \[4, 1, 4\]"),
        ({"weight": torch.ones(4, 0)}, "one tap or more"),
        ({"weight": torch.ones(4, 4, dtype=F64)}, "weight has dtype float64"),
        ({"bias": torch.ones(5)}, r"bias has shape \[5\]. Pass a tensor of shape \[4\]"),
        ({"activation": "relu"}, "activation is 'relu'. Pass None or"),
        ({"tap_order": "last"}, "tap_order is 'last'. Pass 'fir' or 'correlation'"),
        ({"initial_state": torch.ones(1, 4, 4)}, r"initial_state has shape \[1, 4, 4\]. .* \[1, 4, 3\]"),
        ({"seq_idx": packing(9)}, r"seq_idx has shape \[1, 9\]"),
        ({"seq_idx": packing(10).float()}, "seq_idx has dtype float32. Convert it to int32 or int64"),
        ({"seq_idx": packing(10), "cu_seqlens": offsets(0, 10)}, "seq_idx and cu_seqlens are both given"),
        ({"seq_idx": packing(10), "initial_state": torch.ones(1, 4, 3)}, "packed sequences have no state"),
        ({"cu_seqlens": offsets(0, 10), "return_state": True}, "packed sequences have no state"),
        ({"cu_seqlens": offsets(0, 7, 3, 10)}, r"cu_seqlens\[2\] is 3, after 7"),
        ({"cu_seqlens": offsets(0, 11)}, r"cu_seqlens\[1\] is 11, but x has 10 tokens"),
        ({"x": torch.ones(2, 4, 10), "cu_seqlens": offsets(0, 10, 20)}, "Put all the tokens in a batch of 1"),
    ],
)
def test_bad_input_is_named(device, changes, message):
    arguments = {"x": torch.ones(1, 4, 10), "weight": torch.ones(4, 4), "tap_order": "fir"} | changes
    with pytest.raises(ValueError, match=f"causal_conv1d: .*{message}"):
        ng.causal_conv1d(**{k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in arguments.items()})
