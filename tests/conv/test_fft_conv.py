"""The dense FFT convolutions, forward and backward."""

from functools import partial

import pytest
import scipy.signal
import torch

import narrowgauge.torch as ng
from narrowgauge.cli.bench import fft_conv_rows
from support.bounds import assert_same_bits
from support.fft_conv import (
    assert_all_close,
    assert_rows_close,
    differentiate,
    random_problem,
    reference,
    scipy_reference,
)
from support.signals import REAL

causal = partial(ng.fft_causal_conv1d, tap_order="fir")
BF16, F16, F32, F64 = REAL
# A length and a filter for each path: one window, chunks, joined windows, and several passes.
PATHS = [(200, 200), (3000, 70), (5000, 5000), (25000, 25000)]


# The longest signals that each kind of window in one kernel takes.
WINDOWS = [128, 256, 512, 1024, 2048, 4096, 6144, 8192, 12288, 16384, 24576]


def check(op, device, x_shape, weight_shape, dtype=F32, weight_dtype=None, oracle=reference):
    problem = random_problem(x_shape, weight_shape, dtype, weight_dtype)
    results = differentiate(op, device, *problem)
    assert [result.dtype for result in results] == [dtype, dtype, weight_dtype or dtype]
    assert_all_close(results, oracle(*problem, centred=op is not causal), axes=len(x_shape) - 2)


@pytest.mark.parametrize("length", [1, 2, 8194, *(size + extra for size in WINDOWS for extra in (0, 1))])
def test_a_filter_as_long_as_the_signal_matches_the_direct_sum(device, length):
    check(causal, device, (2, 2 if length < 5000 else 1, length), (2 if length < 5000 else 1, length))


@pytest.mark.parametrize("length", [2**15, 2**15 + 1, 2**17, 2**18 + 1])
def test_long_signals_match_scipy(device, length):
    check(causal, device, (1, 2, length), (2, length), oracle=scipy_reference)


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "taps"), [(2**20, 2**20), (2**22 + 1, 2**22), (3_000_000, 40_000)])
def test_millions_of_samples_match_scipy(length, taps):
    """The second has rows that take several passes themselves, and the third has chunks that do."""
    check(causal, "cuda", (1, 1, length), (1, taps), oracle=scipy_reference)


@pytest.mark.gpu
def test_more_filters_than_one_workspace_holds():
    x, weight, grad_y = random_problem((1, 1, 2**17), (1, 2**17))
    scales = torch.linspace(1, 2, 600, device="cuda")[:, None]
    y, dx, dw = differentiate(
        causal, "cuda", x.cuda() * scales, weight.cuda() / scales, grad_y.cuda().expand(1, 600, -1)
    )
    for actual, exact in zip((y, dx * scales, dw / scales), scipy_reference(x, weight, grad_y), strict=True):
        assert ((actual - exact.cuda()).norm(dim=-1) < 1e-5 * exact.norm()).all()


@pytest.mark.parametrize(
    ("length", "taps"),
    [(1000, 1), (250, 7), (251, 7), (5000, 128), (5000, 129), (8194, 700), (30000, 2500), (6000, 4000), (100, 3000)],
)
def test_filters_of_other_lengths_match_the_direct_sum(device, length, taps):
    check(causal, device, (2, 3, length), (3, taps))


@pytest.mark.parametrize(("length", "taps"), PATHS)
@pytest.mark.parametrize(("dtype", "weight_dtype"), [(F64, F64), (F16, F16), (BF16, F32), (F32, BF16)], ids=str)
def test_types(device, length, taps, dtype, weight_dtype):
    check(causal, device, (2, 2, length), (2, taps), dtype, weight_dtype, oracle=scipy_reference)


@pytest.mark.parametrize("length", [512, 4096, 8192])
def test_float64_has_sizes_of_its_own(device, length):
    check(causal, device, (2, 1, length), (1, length), F64)


@pytest.mark.parametrize(("length", "taps"), PATHS)
def test_grouped_filters(device, length, taps):
    check(causal, device, (2, 6, length), (2, taps), oracle=scipy_reference)


@pytest.mark.parametrize("shape", [(700, 1), (1, 700), (37, 5)])
def test_many_rows(device, shape):
    check(causal, device, (*shape, 100), (shape[1], 100))


@pytest.mark.gpu
def test_more_filters_than_the_gpu_has_teams():
    check(causal, "cuda", (1, 20000, 20), (20000, 20))


@pytest.mark.parametrize(("length", "taps"), [*PATHS, (50, 80)])
def test_correlation_reverses_the_taps(device, length, taps):
    x, weight, grad_y = random_problem((2, 2, length), (2, taps))
    y, dx, dw = differentiate(partial(ng.fft_causal_conv1d, tap_order="correlation"), device, x, weight, grad_y)
    assert_all_close((y, dx, dw.flip(-1)), scipy_reference(x, weight.flip(-1), grad_y))


def test_taps_past_the_signal_have_no_effect_and_no_gradient(device):
    x, weight, grad_y = random_problem((2, 3, 50), (3, 80))
    exact = reference(x, weight, grad_y)
    weight[:, 50:] = torch.nan
    results = differentiate(causal, device, x, weight, grad_y)
    assert_all_close(results, exact)
    assert not results[2][:, 50:].any()


@pytest.mark.parametrize(("length", "taps"), PATHS)
@pytest.mark.parametrize("wanted", [0, 1])
def test_one_gradient_alone(device, length, taps, wanted):
    x, weight, grad_y = random_problem((2, 2, length), (2, taps))
    leaves = [x.to(device, copy=True), weight.to(device, copy=True)]
    leaves[wanted].requires_grad_()
    causal(*leaves).backward(grad_y.to(device))
    assert_rows_close(leaves[wanted].grad, scipy_reference(x, weight, grad_y)[1 + wanted])


@pytest.mark.parametrize(
    ("length", "taps"),
    [
        (1, 1),
        (1, 4),
        (256, 511),
        (100, 199),
        (37, 73),
        (256, 129),
        (171, 171),
        (172, 172),
        (10, 64),
        (4000, 50),
        (8194, 8194),
    ],
)
def test_centred(device, length, taps):
    check(ng.fft_conv1d, device, (2, 2, length), (2, taps))


def test_centred_in_several_passes(device):
    check(ng.fft_conv1d, device, (2, 2, 25000), (2, 2, 30000), oracle=scipy_reference)


@pytest.mark.parametrize("weight_shape", [(1, 4, 60), (3, 4, 60), (3, 2, 60), (2, 60)])
def test_centred_filters_may_be_grouped_or_for_each_sample(device, weight_shape):
    check(ng.fft_conv1d, device, (3, 4, 150), weight_shape)


@pytest.mark.parametrize(
    ("image", "taps"),
    [
        ((1, 1), (1, 1)),
        ((8, 8), (3, 4)),
        ((14, 14), (7, 7)),
        ((14, 9), (28, 30)),
        ((32, 32), (32, 32)),
        ((64, 64), (64, 64)),
        ((64, 64), (127, 127)),
        ((300, 20), (5, 6)),
        ((3, 900), (2, 41)),
        ((50, 1), (9, 1)),
    ],
)
def test_images_match_the_direct_sum(device, image, taps):
    check(ng.fft_conv2d, device, (2, 2, *image), (2, *taps))


@pytest.mark.parametrize(("image", "taps"), [((65, 65), (129, 129)), ((150, 200), (90, 101)), ((700, 600), (9, 8))])
def test_large_images_match_scipy(device, image, taps):
    check(ng.fft_conv2d, device, (1, 2, *image), (2, *taps), oracle=scipy_reference)


@pytest.mark.parametrize(("dtype", "weight_shape"), [(F64, (1, 3)), (F16, (2, 3)), (BF16, (2, 1))], ids=str)
def test_images_of_other_types_with_filters_for_each_sample(device, dtype, weight_shape):
    check(ng.fft_conv2d, device, (2, 3, 12, 20), (*weight_shape, 6, 11), dtype)


def test_one_column_of_an_image(device):
    x, weight, grad_y = (tensor.to(device)[..., 1:2] for tensor in random_problem((2, 2, 50, 3), (2, 9, 3)))
    exact = reference(x, weight, grad_y, centred=True)
    assert_all_close(differentiate(ng.fft_conv2d, device, x, weight, grad_y), exact, axes=2)


def test_odd_filters_are_centred_as_scipy_centres_them(device):
    x, weight, _ = random_problem((1, 1, 20, 30), (1, 7, 5))
    exact = scipy.signal.convolve2d(x[0, 0].double(), weight[0].double(), mode="same")
    assert_rows_close(ng.fft_conv2d(x.to(device), weight.to(device))[0, 0], torch.from_numpy(exact), axes=2)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_even_filters_are_centred_as_pytorch_centres_them(device):
    problem = random_problem((2, 3, 9, 10), (3, 4, 6), F64)

    def same(x, weight):
        return torch.nn.functional.conv2d(x, weight.flip(-2, -1)[:, None], padding="same", groups=3)

    assert_all_close(differentiate(ng.fft_conv2d, device, *problem), differentiate(same, "cpu", *problem), axes=2)


@pytest.mark.parametrize("op", [causal, ng.fft_conv2d])
@pytest.mark.parametrize("layout", ["channel-last", "sliced", "broadcast"])
def test_any_strides(device, op, layout):
    tail = (130,) if op is causal else (10, 13)
    problem = [tensor.to(device) for tensor in random_problem((2, 3, *tail), (3, *tail))]
    if layout == "channel-last":
        problem = [tensor.transpose(0, -1).contiguous().transpose(0, -1) for tensor in problem]
    elif layout == "sliced":
        problem = [torch.cat([tensor] * 3, -1)[..., 1 : 1 + tail[-1]] for tensor in problem]
    else:
        problem = [
            problem[0][:1].expand(2, 3, *tail),
            problem[1][:1].expand(3, *tail),
            problem[2].mean().expand(2, 3, *tail),
        ]
    exact = reference(*problem, centred=op is not causal)
    assert_all_close(differentiate(op, device, *problem), exact, axes=len(tail))


@pytest.mark.parametrize(("length", "taps"), PATHS)
def test_a_nan_stays_in_its_row(device, length, taps):
    x, weight, grad_y = random_problem((2, 4, length), (4, taps))
    clean = differentiate(causal, device, x, weight, grad_y)
    x[0, 0, 5] = grad_y[1, 1, 5] = weight[2, 5] = torch.nan
    dirty = differentiate(causal, device, x, weight, grad_y)
    touched = [[1, 0, 1, 0], [0, 0, 1, 0]], [[0, 0, 1, 0], [0, 1, 1, 0]], [1, 1, 0, 0]
    for before, after, rows in zip(clean, dirty, touched, strict=True):
        rows = torch.tensor(rows, dtype=torch.bool, device=device)
        assert torch.equal(after.isnan().any(-1), rows)
        assert_same_bits(after[~rows], before[~rows])


@pytest.mark.parametrize(("length", "taps"), PATHS)
def test_results_repeat_bit_for_bit(device, length, taps):
    problem = random_problem((5, 2, length), (2, taps))
    first = differentiate(causal, device, *problem)
    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            for again, expected in zip(differentiate(causal, device, *problem), first, strict=True):
                assert_same_bits(again, expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("op", "x_shape", "weight_shape"),
    [
        (causal, (0, 3, 9), (3, 4)),
        (causal, (2, 0, 9), (0, 4)),
        (causal, (2, 3, 0), (3, 4)),
        (ng.fft_conv1d, (0, 3, 9), (0, 3, 4)),
        (ng.fft_conv2d, (2, 3, 5, 0), (3, 4, 4)),
    ],
)
def test_empty_tensors(device, op, x_shape, weight_shape):
    y, dx, dw = differentiate(op, device, *random_problem(x_shape, weight_shape))
    assert y.shape == dx.shape == x_shape
    assert_same_bits(dw, torch.zeros(weight_shape))


@pytest.mark.usefixtures("lesser_gpu")
@pytest.mark.parametrize("length", [4096, 8192, 16384])
def test_limited_shared_memory(device, length):
    """HazyResearch/flash-fft-conv#19 and #6."""
    channels = 128 if device == "cuda" else 1
    check(causal, device, (4, channels, length), (channels, length), F16, oracle=scipy_reference)


@pytest.mark.usefixtures("lesser_gpu")
def test_images_and_float64_in_limited_shared_memory(device):
    check(ng.fft_conv2d, device, (2, 2, 64, 64), (2, 64, 64), oracle=scipy_reference)
    check(causal, device, (2, 2, 8192), (2, 8192), F64, oracle=scipy_reference)


@pytest.mark.parametrize("taps", [3, 5])
def test_a_summed_loss_over_26000_samples(device, taps):
    """HazyResearch/flash-fft-conv#30 and #18."""
    channels = 512 if device == "cuda" else 4
    x, weight, _ = random_problem((4, channels, 26000), (channels, taps), BF16)
    problem = [tensor.to(device) for tensor in (x, weight, torch.ones((), dtype=BF16))]
    problem[2] = problem[2].expand(x.shape)

    def conv1d(x, weight):
        return torch.nn.functional.conv1d(x, weight[:, None], padding=taps - 1, groups=channels)[..., :26000]

    exact = [tensor.cpu() for tensor in differentiate(conv1d, device, *(tensor.double() for tensor in problem))]
    assert_all_close(differentiate(partial(ng.fft_causal_conv1d, tap_order="correlation"), device, *problem), exact)


@pytest.mark.parametrize(
    ("op", "x_shape", "weight_shape", "message"),
    [
        (causal, (3, 9), (3, 4), r"fft_causal_conv1d: x has shape \[3, 9\]. Pass a tensor with 3 dimensions"),
        (causal, (2, 3, 9), (2, 4), r"weight has shape \[2, 4\], but there are 3 channels"),
        (causal, (2, 3, 9), (2, 3, 4), r"weight has shape \[2, 3, 4\]. Pass a tensor with 2 dimensions"),
        (causal, (2, 3, 9), (3, 0), "one tap or more"),
        (ng.fft_conv1d, (2, 3, 9), (4,), r"fft_conv1d: weight has shape \[4\]. Pass a tensor with 2 dimensions, or"),
        (ng.fft_conv1d, (2, 3, 9), (3, 3, 4), r"weight has shape \[3, 3, 4\], but the batch is 2"),
        (ng.fft_conv2d, (2, 3, 9), (3, 4, 4), r"fft_conv2d: x has shape \[2, 3, 9\]. Pass a tensor with 4"),
        (ng.fft_conv2d, (2, 3, 9, 9), (2, 2, 4, 4), "but there are 3 channels"),
        (ng.fft_conv2d, (2, 3, 9, 9), (3, 0, 4), "one tap or more"),
    ],
)
def test_wrong_shapes_are_named(op, x_shape, weight_shape, message):
    with pytest.raises(ValueError, match=message):
        op(torch.zeros(x_shape), torch.zeros(weight_shape))


def test_wrong_types_and_options_are_named():
    x, weight, _ = random_problem((1, 2, 9), (2, 4))
    with pytest.raises(ValueError, match="fft_causal_conv1d: x has dtype int32"):
        causal(x.int(), weight)
    with pytest.raises(ValueError, match=r"fft_conv1d: weight has dtype float32\. Convert it to float64"):
        ng.fft_conv1d(x.double(), weight)
    with pytest.raises(ValueError, match="weight has dtype float64"):
        causal(x, weight.double())
    with pytest.raises(ValueError, match="tap_order is 'reversed'"):
        ng.fft_causal_conv1d(x, weight, tap_order="reversed")
    with pytest.raises(TypeError, match="weight is of type list"):
        causal(x, [1.0])


@pytest.mark.parametrize(
    "row",
    [
        partial(fft_conv_rows.causal, 2, 2, 100),
        partial(fft_conv_rows.packed, 2, 512, 8, 128),
        partial(fft_conv_rows.images, 2, 2, 8),
    ],
)
def test_the_benchmark_rows_agree_with_their_baselines(row):
    workload = row(torch.device("cpu"))
    assert workload.ours().numel() == workload.baseline().numel()
