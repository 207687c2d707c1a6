"""The FFT convolution of packed sequences."""

import itertools
from functools import partial

import pytest
import torch

import narrowgauge.torch as ng
from support.bounds import assert_same_bits
from support.fft_conv import (
    assert_all_close,
    assert_rows_close,
    differentiate,
    packed_reference,
    random_problem,
    reference,
    scipy_reference,
)
from support.signals import REAL

BF16, F16, F32, F64 = REAL


def offsets_of(lengths):
    return [0, *itertools.accumulate(lengths)]


def packed(offsets, max_seqlen=None, *, device="cpu", dtype=torch.int32, tap_order="fir"):
    cu_seqlens = torch.tensor(offsets, dtype=dtype, device=device)
    return partial(ng.packed_fft_causal_conv1d, cu_seqlens=cu_seqlens, max_seqlen=max_seqlen, tap_order=tap_order)


def check(device, lengths, weight_shape, channels=2, dtype=F32, max_seqlen=None, oracle=reference):
    offsets = offsets_of(lengths)
    problem = random_problem((channels, offsets[-1]), weight_shape, dtype)
    results = differentiate(packed(offsets, max_seqlen, device=device), device, *problem)
    exact = packed_reference(*problem, offsets, oracle)
    assert_all_close(results, exact)
    for begin, end in itertools.pairwise(offsets):
        for ours, theirs in zip(results[:2], exact[:2], strict=True):
            assert_rows_close(ours[:, begin:end], theirs[:, begin:end], f"tokens {begin} to {end}")


@pytest.mark.parametrize("taps", [1, 100, 700, 5000])
def test_each_sequence_matches_its_direct_sum(device, taps):
    check(device, [0, 1, 128, 129, 0, 0, 2, 256, 257, 1025, 1024, 63, 4000, 513, 0], (2, taps))


@pytest.mark.parametrize("taps", [300, 40000])
def test_sequences_past_16384(device, taps):
    check(device, [8194, 16384, 5, 6144, 16385, 0, 33000, 12288, 4097, 24577], (2, taps), oracle=scipy_reference)


@pytest.mark.parametrize("dtype", [F64, F16, BF16], ids=str)
def test_types_and_groups(device, dtype):
    check(device, [100, 0, 250, 17, 200], (2, 256), channels=6, dtype=dtype)


def test_more_sequences_than_one_block_has_threads(device):
    check(device, torch.randint(4, 40, (1100,)).tolist(), (1, 16), channels=1)


@pytest.mark.parametrize("max_seqlen", [300, 301, 10**9])
def test_any_true_bound_serves(device, max_seqlen):
    check(device, [300, 20, 150], (2, 400), max_seqlen=max_seqlen)


@pytest.mark.parametrize("taps", [600, 2000])
def test_the_bucket_of_the_longest_may_be_empty(device, taps):
    """It is the one that writes the filter's gradient first."""
    check(device, [200] * 6, (2, taps), max_seqlen=1100)


def test_a_batch_of_one_in_correlation_order_with_int64_offsets_on_the_host(device):
    offsets = [0, 70, 300]
    x, weight, grad_y = random_problem((3, 300), (3, 90))
    op = packed(offsets, dtype=torch.int64, tap_order="correlation")
    y, dx, dw = differentiate(op, device, x.T.contiguous().T[None], weight, grad_y[None])
    assert_all_close((y[0], dx[0], dw.flip(-1)), packed_reference(x, weight.flip(-1), grad_y, offsets))


@pytest.mark.parametrize("wanted", [0, 1])
def test_one_gradient_alone(device, wanted):
    offsets = [0, 70, 300]
    x, weight, grad_y = random_problem((2, 300), (2, 256))
    leaves = [x.to(device, copy=True), weight.to(device, copy=True)]
    leaves[wanted].requires_grad_()
    packed(offsets)(*leaves).backward(grad_y.to(device))
    assert_rows_close(leaves[wanted].grad, packed_reference(x, weight, grad_y, offsets)[1 + wanted])


def test_one_plan_serves_other_offsets(device):
    for lengths in ([500, 0, 0], [100, 200, 200], [1, 499, 0], [128, 128, 244]):
        check(device, lengths, (2, 500), max_seqlen=500)


@pytest.mark.parametrize("taps", [20, 1000])
def test_a_nan_stays_in_its_sequence_and_channel(device, taps):
    op = packed([0, 100, 200, 1100, 2000])
    x, weight, grad_y = random_problem((2, 2000), (2, taps))
    clean = differentiate(op, device, x, weight, grad_y)
    for tensor in (x, grad_y):
        tensor[0, [100, 199, 1100]] = torch.nan
    dirty = differentiate(op, device, x, weight, grad_y)
    for before, after in zip(clean, dirty, strict=True):
        assert after[0].isnan().any()
        assert_same_bits(after[1], before[1])
    for before, after in zip(clean[:2], dirty[:2], strict=True):
        assert_same_bits(after[0, :100], before[0, :100])
        assert_same_bits(after[0, 200:1100], before[0, 200:1100])


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_buckets_that_run_side_by_side_keep_their_order():
    """More filters than one wave takes, so that kernels overlap. The call is soon replayed as a graph."""
    offsets = offsets_of([9000, 100, 5000, 3000, 700, 8000])
    problem = random_problem((140, offsets[-1]), (140, 9000), BF16)
    function = packed(offsets, 9000, device="cuda")
    first = differentiate(function, "cuda", *problem)
    assert_all_close(first, packed_reference(*problem, offsets, scipy_reference))
    for _ in range(8):
        for again, expected in zip(differentiate(function, "cuda", *problem), first, strict=True):
            assert_same_bits(again, expected)


def test_results_repeat_bit_for_bit(device):
    offsets = offsets_of(torch.randint(0, 500, (60,)).tolist())
    problem = random_problem((2, offsets[-1]), (2, 500))
    first, second = (differentiate(packed(offsets), device, *problem) for _ in range(2))
    for again, expected in zip(second, first, strict=True):
        assert_same_bits(again, expected)


@pytest.mark.parametrize(("channels", "offsets"), [(2, [0]), (2, [0, 0, 0]), (0, [0, 5])])
def test_nothing_to_convolve(device, channels, offsets):
    y, dx, dw = differentiate(packed(offsets), device, *random_problem((channels, offsets[-1]), (channels, 4)))
    assert y.shape == dx.shape == (channels, offsets[-1])
    assert_same_bits(dw, torch.zeros(channels, 4))


@pytest.mark.parametrize(
    ("offsets", "max_seqlen", "message"),
    [
        ([0, 7, 3, 10], None, r"cu_seqlens\[2\] is 3, after 7"),
        ([0, -1, 10], None, r"cu_seqlens\[1\] is -1, after 0"),
        ([0, 4, 2**30], 10, r"cu_seqlens\[2\] is 1073741824"),
        ([0, 4, 11], None, r"cu_seqlens\[2\] is 11, but x has 10 tokens"),
        ([1, 10], None, r"cu_seqlens\[0\] is 1"),
        ([0, 4, 9], 10, "cu_seqlens ends at 9, but x has 10 tokens"),
        ([0, 4, 10], 5, "max_seqlen is 5, but a sequence has 6 tokens"),
        ([0, 10], -1, "max_seqlen is -1"),
        ([], None, r"cu_seqlens has shape \[0\]"),
        ([[0, 10]], None, r"cu_seqlens has shape \[1, 2\]"),
    ],
)
def test_wrong_offsets_are_named(device, offsets, max_seqlen, message):
    x, weight = torch.ones(2, 10, device=device), torch.ones(2, 3, device=device)
    with pytest.raises(ValueError, match=f"packed_fft_causal_conv1d: {message}"):
        packed(offsets, max_seqlen, device=device)(x, weight)


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="cu_seqlens has dtype float32"):
        packed([0, 10], dtype=F32)(torch.ones(2, 10), torch.ones(2, 3))
    with pytest.raises(ValueError, match="but there are 2 channels"):
        packed([0, 10])(torch.ones(2, 10), torch.ones(3, 3))
    with pytest.raises(TypeError, match="cu_seqlens is of type list"):
        ng.packed_fft_causal_conv1d(torch.ones(2, 10), torch.ones(2, 3), [0, 10], tap_order="fir")


def test_a_batch_of_two_is_refused():
    """fla-org/flash-linear-attention#955."""
    with pytest.raises(ValueError, match=r"x has shape \[2, 768, 1024\]. Pass \[channels, tokens\]"):
        packed([0, 1024, 2048])(torch.ones(2, 768, 1024, dtype=BF16), torch.ones(768, 4))


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_graph_follows_its_offsets_and_gives_nan_for_wrong_ones():
    x, weight, grad_y = (tensor.cuda() for tensor in random_problem((2, 500), (2, 500)))
    op = packed([0, 250, 500], 400, device="cuda")
    op(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = op(x, weight)
    for offsets, valid in (([0, 100, 500], True), ([0, 50, 500], False), ([0, 600, 500], False), ([0, 390, 500], True)):
        op.keywords["cu_seqlens"].copy_(torch.tensor(offsets))
        graph.replay()
        if valid:
            assert_rows_close(y, packed_reference(x, weight, grad_y, offsets)[0])
        else:
            assert y.isnan().all()
