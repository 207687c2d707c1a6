"""The direct convolutions' C entries and benchmark rows, and tensors past 2^32 elements."""

from functools import partial

import pytest
import torch

import narrowgauge.torch as ng
from narrowgauge.cli.bench import conv_rows
from support.bounds import assert_same_bits
from support.c_api import Api, ApiError, B2bTensors, ConvOptions, ConvTensors, ConvUpdateOptions
from support.direct_conv import differentiate, exact_b2b, exact_conv
from support.layouts import LAYOUTS, blank, laid_out, state
from support.signals import BOUNDS, REAL, assert_rows_close, normal

BF16, F16, F32, F64 = REAL
FIR, CORRELATION = 1, 2

CASES = {
    "causal_conv1d": (ConvTensors, partial(exact_conv, activation="silu"), {"weight": (6, 4), "bias": (6,)}, 3),
    "causal_conv": (ConvTensors, exact_conv, {"weight": (2, 130)}, 129),
    "b2b_causal_conv1d": (
        B2bTensors,
        exact_b2b,
        {"projection_weight": (6, 3), "mixer_weight": (2, 7), "skip": (2,)},
        8,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("entry", CASES)
def test_entries_write_their_outputs_in_any_layout(device, entry, layout):
    tensors, exact, shapes, history = CASES[entry]
    shapes = {"x": (2, 6, 531), **shapes, "initial_state": (2, 6, history)}
    inputs = {name: normal(F32, *shape) for name, shape in shapes.items()}

    def in_correlation_order(**given):
        return exact(**{k: v.flip(-1) if "weight" in k else v for k, v in given.items()})

    wide = {name: tensor.double() for name, tensor in inputs.items()}
    expected, upstream = differentiate(in_correlation_order, wide, {"return_state": True})
    actual = {name: blank(value.shape, F32, layout) for name, value in expected.items()}
    arguments = [tensors(**{name: laid_out(tensor, layout) for name, tensor in inputs.items()}), CORRELATION]
    arguments += [ConvOptions(activation=1)] if entry == "causal_conv1d" else []
    getattr(Api(device), entry)(*arguments, actual["y"], actual["the final state"])
    gradients = tensors(**{name: actual[f"grad_{name}"] for name in inputs})
    getattr(Api(device), f"{entry}_backward")(*(laid_out(g.float(), layout) for g in upstream), *arguments, gradients)
    for name, value in actual.items():
        assert_rows_close(value, expected[name], BOUNDS[F32], name)


def test_the_update_entry(device):
    x, weight, bias, ring = normal(F32, 1, 6, 2), normal(F32, 6, 4), normal(F32, 6), normal(F32, 2, 6, 4)
    pool, y = state(ring, "strided"), blank(x.shape)
    options = ConvUpdateOptions(activation=1, bias=bias, positions=torch.tensor([3]), state_indices=torch.tensor([1]))
    Api(device).causal_conv1d_update(x, pool, weight, FIR, options, y)
    expected = exact_conv(x.double(), weight.double(), bias.double(), ring[1:, :, :3].double(), "silu")
    assert_rows_close(y, expected, BOUNDS[F32])
    ring[1, :, [3, 0]] = x[0]
    assert_same_bits(pool, ring)


def test_bad_arguments_of_the_entries(device):
    api, x, weight = Api(device), normal(F32, 1, 2, 9), normal(F32, 2, 3)
    inputs, y = ConvTensors(x=x, weight=weight), blank(x.shape)
    with pytest.raises(ApiError, match="tap_order is 0"):
        api.causal_conv1d(inputs, 0, None, y, None)
    with pytest.raises(ApiError, match=r"options\.activation is 2. Pass one of the NG_CONV_ACTIVATION_"):
        api.causal_conv1d(inputs, FIR, ConvOptions(activation=2), y, None)
    with pytest.raises(ApiError, match=r"options\.reserved is 1"):
        api.causal_conv1d(inputs, FIR, ConvOptions(reserved=1), y, None)
    with pytest.raises(ApiError, match="bias is given, but this entry has none"):
        api.causal_conv(ConvTensors(x=x, weight=weight, bias=normal(F32, 2)), FIR, y, None)
    with pytest.raises(ApiError, match="grad_bias is given, but bias is not"):
        api.causal_conv1d_backward(x, None, inputs, FIR, None, ConvTensors(bias=blank([2])))
    unsorted = ConvOptions(cu_seqlens=torch.tensor([0, 7, 3, 9]))
    if device == "cpu":
        with pytest.raises(ApiError, match=r"cu_seqlens\[2\] is 3, after 7"):
            api.causal_conv1d(inputs, FIR, unsorted, y, None)
    else:
        api.causal_conv1d(inputs, FIR, unsorted, y, None)
        assert y.isnan().all()


@pytest.mark.parametrize(
    "row",
    [
        partial(conv_rows.short, (2, 4, 100), True),
        partial(conv_rows.plain, (2, 4, 100), 32),
        partial(conv_rows.mixer, (2, 4, 100), 7, False),
        partial(conv_rows.mixer, (2, 4, 200), 128, True),
    ],
)
def test_benchmark_rows_agree_with_their_baselines(row):
    assert row(torch.device("cpu")).baseline().isfinite().all()


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize(
    ("shape", "channel_last", "taps"),
    [
        ((1, 1, 2**32 + 4100), False, [4]),
        ((1, 1024, 2**22 + 4100), True, [4]),
        ((3, 2**18, 5472), False, [128]),
        ((1, 3, 2**32 // 3 + 4099), False, [3, 128]),
    ],
)
def test_the_far_end_of_a_huge_tensor(shape, channel_last, taps):
    torch.cuda.empty_cache()
    batch, channels, length = shape
    x = torch.empty((batch, length, channels) if channel_last else shape, dtype=BF16, device="cuda").normal_()
    x = (x.mT if channel_last else x).requires_grad_()
    assert x.numel() > 2**32
    ours, exact = (ng.causal_conv1d, exact_conv) if len(taps) == 1 else (ng.b2b_causal_conv1d, exact_b2b)
    filters = [normal(BF16, 1, count, scale=count**-0.5).cuda().requires_grad_() for count in taps]
    y = ours(x, *filters, tap_order="fir")
    far_y = y[-1:, -3:, -2000:].detach().cpu()
    gradient = y.detach().zero_()
    gradient[-1:, -3:, -1500:].normal_()
    gradients = torch.autograd.grad(y, [x, *filters], gradient)

    leaves = [tensor.detach().cpu().double().requires_grad_() for tensor in (x[-1:, -3:, -2000:], *filters)]
    expected = exact(*leaves)
    assert_rows_close(far_y[..., 500:], expected[..., 500:], BOUNDS[BF16])
    expected = torch.autograd.grad(expected, leaves, gradient[-1:, -3:, -2000:].cpu().double())
    for actual, value in zip((gradients[0][-1:, -3:, -2000:], *gradients[1:]), expected, strict=True):
        assert_rows_close(actual, value, BOUNDS[BF16])
