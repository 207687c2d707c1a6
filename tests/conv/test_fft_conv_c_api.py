"""The FFT convolutions through the C API, which also sees writes outside an output."""

import pytest
import torch

from support.c_api import INVALID_ARGUMENT, UNSUPPORTED, Api, ApiError, invoke, stream_of
from support.fft_conv import assert_all_close, assert_rows_close, packed_reference, random_problem, reference
from support.layouts import LAYOUTS, blank, laid_out

FIR, CORRELATION = 1, 2


def run(device, name, problem, options=(), layout="dense"):
    x, weight, grad_y = (laid_out(tensor, layout) for tensor in problem)
    y, dx, dw = (blank(tensor.shape, tensor.dtype, layout) for tensor in (x, x, weight))
    getattr(Api(device), name)(x, weight, *options, y)
    getattr(Api(device), f"{name}_backward")(grad_y, x, weight, *options, dx, dw)
    return y, dx, dw


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("length", "taps"), [(101, 150), (1501, 33), (4999, 5000)])
def test_causal(device, layout, length, taps):
    x, weight, grad_y = random_problem((2, 4, length), (2, taps))
    y, dx, dw = run(device, "fft_causal_conv1d", (x, weight, grad_y), [CORRELATION], layout)
    assert_all_close((y, dx, dw.flip(-1)), reference(x, weight.flip(-1), grad_y))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "x_shape", "weight_shape"),
    [("fft_conv1d", (2, 3, 90), (2, 3, 50)), ("fft_conv2d", (2, 3, 9, 7), (3, 20, 4))],
)
def test_centred(device, layout, name, x_shape, weight_shape):
    problem = random_problem(x_shape, weight_shape)
    assert_all_close(run(device, name, problem, layout=layout), reference(*problem, centred=True), len(x_shape) - 2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("max_seqlen", [0, 199])
def test_packed(device, layout, max_seqlen):
    offsets = [0, 51, 51, 250]
    problem = random_problem((3, 250), (3, 300))
    options = laid_out(torch.tensor(offsets), layout), max_seqlen, FIR
    assert_all_close(
        run(device, "packed_fft_causal_conv1d", problem, options, layout), packed_reference(*problem, offsets)
    )


def test_either_gradient_is_optional(device):
    x, weight, grad_y = random_problem((2, 3, 100), (3, 100))
    dx, dw = blank(x.shape), blank(weight.shape)
    for gradients in ((dx, None), (None, dw), (None, None)):
        Api(device).fft_causal_conv1d_backward(grad_y, x, weight, FIR, *gradients)
    for actual, exact in zip((dx, dw), reference(x, weight, grad_y)[1:], strict=True):
        assert_rows_close(actual, exact)


@pytest.mark.parametrize(
    ("offsets", "max_seqlen"),
    [([0, 7, 3, 10], 0), ([0, 4, 2**62], 0), ([0, -(2**63), 10], 0), ([2, 10], 0), ([0, 4, 10], 5)],
)
def test_wrong_offsets_fail_on_the_cpu_and_give_nan_on_a_gpu(device, offsets, max_seqlen):
    x, weight, grad_y = random_problem((2, 10), (2, 3))
    options = torch.tensor(offsets), max_seqlen, FIR
    y, dx, dw = (blank(tensor.shape).zero_() for tensor in (x, x, weight))
    dw += 1
    api = Api(device)
    for call in (
        lambda: api.packed_fft_causal_conv1d(x, weight, *options, y),
        lambda: api.packed_fft_causal_conv1d_backward(grad_y, x, weight, *options, dx, dw),
    ):
        if device == "cpu":
            with pytest.raises(ApiError, match=r"cu_seqlens|max_seqlen"):
                call()
        else:
            call()
    assert [result.isnan().all() for result in (y, dx, dw)] == [device != "cpu"] * 3


def test_wrong_arguments_are_named(device):
    x, weight, grad_y = random_problem((2, 3, 10), (3, 4))
    api = Api(device)
    for call, message in (
        (lambda: api.fft_causal_conv1d(x, weight, 0, blank(x.shape)), "ng_fft_causal_conv1d: tap_order is 0"),
        (lambda: api.fft_conv1d(x, weight, blank((2, 3, 11))), r"ng_fft_conv1d: y has shape \[2, 3, 11\]"),
        (lambda: api.fft_conv1d(x, None, blank(x.shape)), "weight is NULL"),
        (lambda: api.fft_conv1d(x, weight, x), "x and y share memory"),
        (lambda: api.fft_conv1d_backward(grad_y.half(), x, weight, blank(x.shape), None), "grad_y has dtype float16"),
        (lambda: api.fft_conv1d_backward(grad_y, x, weight, None, blank((3, 5))), r"grad_weight has shape \[3, 5\]"),
        (
            lambda: api.packed_fft_causal_conv1d(x[0], weight, torch.tensor([0, 10]), -2, FIR, blank((3, 10))),
            "max_seqlen is -2",
        ),
    ):
        with pytest.raises(ApiError, match=message) as caught:
            call()
        assert caught.value.status == INVALID_ARGUMENT


def test_too_many_rows_for_one_filter_are_refused():
    x = torch.ones(1, 1, 1).expand(2**31, 1, 1)
    with pytest.raises(ApiError, match="each serve 2147483648 rows") as caught:
        invoke("fft_conv1d_backward", x, x, torch.ones(1, 1), None, torch.ones(1, 1), None)
    assert caught.value.status == UNSUPPORTED


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("shape", [(2**32 // 1024 + 2, 1, 1024), (1, 1, 2**32 + 2048)], ids=["rows", "length"])
def test_the_far_end_of_more_than_2_to_the_32_elements(shape):
    """All else is zero, so an index that wraps reads the wrong values, or leaves NaN at the end."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 25 << 30:
        pytest.skip("needs 25 GiB of free GPU memory")
    tail, weight, _ = random_problem((2, 1, 1024) if shape[0] > 1 else (1, 1, 2048), (1, 1024), torch.bfloat16)
    x = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    x.view(-1)[-2048:] = tail.view(-1)
    out, dw = torch.full_like(x, torch.nan), torch.empty_like(weight, device="cuda")

    invoke("fft_causal_conv1d", x, weight.cuda(), FIR, out, stream_of("cuda"))
    y = out.view(-1)[-2048:].view(tail.shape).cpu()
    out.fill_(torch.nan)
    invoke("fft_causal_conv1d_backward", x, x, weight.cuda(), FIR, out, dw, stream_of("cuda"))
    assert_all_close((y, out.view(-1)[-2048:].view(tail.shape), dw), reference(tail, weight, tail))
    assert not out.view(-1)[:4096].any()
    del x, out
    torch.cuda.empty_cache()
