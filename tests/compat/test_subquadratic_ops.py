"""`subquadratic_ops_torch` against float64, and the calls that BioNeMo's Evo2 makes."""

import importlib.metadata
import inspect
import itertools

import pytest
import subquadratic_ops_torch
import torch
import torch.nn.functional as F
from subquadratic_ops_torch.b2b_causal_conv1d import b2b_causal_conv1d
from subquadratic_ops_torch.causal_conv1d import causal_conv1d
from subquadratic_ops_torch.fft_causal_conv1d import fft_causal_conv1d
from subquadratic_ops_torch.fft_conv1d import fft_conv1d
from subquadratic_ops_torch.fft_conv2d import fft_conv2d
from subquadratic_ops_torch.fused_fft_conv2d import fused_fft_conv2d
from subquadratic_ops_torch.implicit_filter import implicit_filter
from subquadratic_ops_torch.packed_fft_causal_conv1d import packed_fft_causal_conv1d
from subquadratic_ops_torch.rearrange import rearrange

from support.direct_conv import exact_b2b, exact_conv
from support.modal import make_modes
from support.served_convs import assert_near, b2b, check, conv2d, correlate, modal_filter
from support.signals import normal

randn = torch.randn


@pytest.mark.parametrize("cuda", ["cu12", "cu13"])
def test_both_distributions_have_the_version(cuda):
    assert importlib.metadata.version(f"subquadratic-ops-torch-{cuda}") == subquadratic_ops_torch.__version__ == "0.3.1"


def test_an_operator_that_is_not_offered_says_who_is_speaking():
    with pytest.raises(ImportError, match=r"narrowgauge .* subquadratic_ops_torch\.explicit_conv1d"):
        import subquadratic_ops_torch.explicit_conv1d  # noqa: F401


@pytest.mark.parametrize(("dtype", "taps"), [(torch.float32, 4), (torch.bfloat16, 33)])
def test_causal_conv1d_in_both_layouts(device, dtype, taps):
    x, weight, bias = normal(dtype, 2, 8, 70), normal(dtype, 8, taps), normal(dtype, 8)
    check(causal_conv1d, correlate, device, x, weight)
    check(lambda *t: causal_conv1d(*t, "silu"), lambda *t: correlate(*t, activation="silu"), device, x, weight, bias)

    x, weight = x.mT.contiguous(), weight.mT.contiguous()
    check(
        lambda *t: causal_conv1d(*t, channel_last=True),
        lambda x, weight, bias: correlate(x.mT, weight.mT, bias).mT,
        *(device, x, weight, bias),
    )
    assert causal_conv1d(x.to(device), weight.to(device), channel_last=True).is_contiguous()


def test_fft_conv1d(device):
    def exact(x, weight):
        return conv2d(x[:, :, None], weight[:, None], (0, 36))[:, :, 0]

    check(fft_conv1d, exact, device, randn(2, 3, 37), randn(3, 73))


@pytest.mark.parametrize("filters", [(3,), (1, 3), (2, 3)])
def test_fft_conv2d(device, filters):
    check(fft_conv2d, lambda *t: conv2d(*t, (2, 3)), device, randn(2, 3, 6, 5), randn(*filters, 4, 7))


@pytest.mark.parametrize("shape", [(1, 3, 16, 16), (2, 3, 11, 6), (1, 3, 19, 15)])
def test_fused_fft_conv2d_is_centred_on_half_of_its_size(device, shape):
    x, weight = randn(2, 3, 8, 5), randn(shape)
    check(lambda *t: fused_fft_conv2d(*t, fft_size=16), lambda *t: conv2d(*t, (8, 8)), device, x, weight)


def test_packed_sequences_need_their_longest_and_default_their_shortest():
    parameters = inspect.signature(packed_fft_causal_conv1d).parameters
    assert (parameters["max_seqlen"].default, parameters["min_seqlen"].default) == (inspect.Parameter.empty, 1)
    with pytest.raises(ValueError, match="max_seqlen"):
        packed_fft_causal_conv1d(randn(1, 9), randn(1, 4), torch.tensor([0, 9], dtype=torch.int32), 8)


def test_packed_fft_causal_conv1d(device):
    offsets = [0, 5, 6, 40]
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=device)

    def exact(x, weight):
        return torch.cat([exact_conv(x[None, :, a:b], weight)[0] for a, b in itertools.pairwise(offsets)], -1)

    check(lambda *t: packed_fft_causal_conv1d(*t, cu_seqlens, 34), exact, device, randn(3, 40), randn(3, 20))


def test_operators_are_also_under_torch_ops(device):
    ops = torch.ops.subquadratic_ops_torch
    check(ops.fft_causal_conv1d, exact_conv, device, randn(2, 3, 20), randn(3, 20))
    check(ops.causal_conv1d, correlate, device, randn(2, 3, 20), randn(3, 4))
    check(lambda *t: ops.implicit_filter(*t, 9), lambda *t: modal_filter(*t, 9), device, *make_modes(3, 4))


def test_an_operator_compiles(device):
    compiled = torch.compile(
        lambda *t: torch.ops.subquadratic_ops_torch.fft_causal_conv1d(*t), backend="aot_eager", fullgraph=True
    )
    for length in 20, 33, 40:  # The second makes it symbolic.
        check(compiled, exact_conv, device, randn(2, 3, length), randn(3, 20))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: causal_conv1d(randn(1, 9, 4), randn(4, 3), channel_last=True), r"weight \[4, 3\].*\[taps, channels\]"),
        (lambda: causal_conv1d(randn(1, 4, 9), randn(4, 3), None, "relu"), "causal_conv1d: activation is 'relu'"),
        (lambda: fused_fft_conv2d(randn(1, 1, 4, 4), randn(1, 1, 8, 8), 12), "fft_size is 12. Pass 8 or"),
        (lambda: fused_fft_conv2d(randn(1, 1, 4, 5), randn(1, 1, 8, 8), 8), r"\[1, 1, 4, 5\], and fft_size is 8"),
        (lambda: fused_fft_conv2d(randn(1, 1, 4, 4), randn(8), 8), r"weight \[8\]"),
        (lambda: packed_fft_causal_conv1d(randn(1, 4), randn(1, 4), torch.tensor([0, 4]), 4, 5), "min_seqlen is 5"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("channels", "length"), [(2, 10), (4, 8)])
def test_bionemo_start_up_checks(device, channels, length):
    """It aborts unless tiny FP32 problems are within 1e-4."""
    x, short, long = randn(1, channels, length), randn(channels, 3), randn(channels, length)
    for ours, exact, tensors in [
        (causal_conv1d, correlate, (x, short)),
        (fft_causal_conv1d, exact_conv, (x, long)),
        (b2b_causal_conv1d, b2b, (randn(1, 3 * channels, length), randn(3 * channels, 3), short, randn(channels))),
    ]:
        actual = ours(*(tensor.to(device) for tensor in tensors)).cpu().double()
        torch.testing.assert_close(actual, exact(*(tensor.double() for tensor in tensors)), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("taps", "halo"), [(7, 0), (128, 129)], ids=["short", "medium with a halo"])
def test_bionemo_short_and_medium_layers(device, taps, halo):
    """Groups are expanded. The medium filter is stored in FIR order, and the short layer's skip is zeros."""
    medium = taps == 128

    def layer(projected, projection, grouped, skip):
        mixer = (grouped.flip(-1) if medium else grouped).repeat_interleave(4, dim=0)
        y = b2b_causal_conv1d(rearrange(projected, bhl_to_lbh=False), projection, mixer, skip)
        return rearrange(y[..., halo:], bhl_to_lbh=True)

    def exact(projected, projection, grouped, skip):
        y = exact_b2b(projected.permute(1, 2, 0), projection.flip(-1), grouped if medium else grouped.flip(-1), skip)
        return y[..., halo:].permute(2, 0, 1)

    tensors = randn(halo + 160, 2, 48), randn(48, 3), randn(4, taps) / taps**0.5, randn(16) * medium
    check(layer, exact, device, *(tensor.bfloat16() for tensor in tensors))


def test_bionemo_long_layer(device):
    """Its input is padded already, which leaves 8,194 samples. The filter and its FFT are FP32."""
    length = 8192
    x, weight = F.pad(normal(torch.bfloat16, 1, 6, length), (2, 0)), normal(torch.bfloat16, 6, 3)
    check(lambda *t: causal_conv1d(*t)[..., 2:], lambda *t: correlate(*t)[..., 2:], device, x, weight)

    def layer(u, glogp, residues):
        return fft_causal_conv1d(u, implicit_filter(glogp, residues, length))

    def exact(u, glogp, residues):
        spectra = [torch.fft.rfft(signal, 2 * length) for signal in (u, modal_filter(glogp, residues, length))]
        return torch.fft.irfft(spectra[0] * spectra[1])[..., :length]

    check(layer, exact, device, randn(1, 2, length), *make_modes(2, 16))


def test_weights_may_have_another_dtype(device):
    x, weight = normal(torch.bfloat16, 1, 4, 30), randn(4, 3)
    assert_near(causal_conv1d(x.to(device), weight.to(device)), correlate(x.double(), weight.double()), 2**-8)
