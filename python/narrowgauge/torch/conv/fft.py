"""Depthwise convolutions by FFT, for long filters.

Samples outside `x` are zero. Results are contiguous, and have the type of `x`. A filter with fewer rows than there
are channels is grouped: channel d uses row d // (channels // rows).
"""

import torch

from narrowgauge import _arguments
from narrowgauge._conv import TapOrder, is_correlation
from narrowgauge._plans import next_power_of_two
from narrowgauge._specs.fft_conv import CausalFftConvPass, CentredFftConvPass, PackedFftConvPass
from narrowgauge.torch._call import Call, goes_into_graph
from narrowgauge.torch.conv._offsets import checked_offsets, checking_offsets

__all__ = ["fft_causal_conv1d", "fft_conv1d", "fft_conv2d", "packed_fft_causal_conv1d"]


def fft_causal_conv1d(x: torch.Tensor, weight: torch.Tensor, *, tap_order: TapOrder) -> torch.Tensor:
    """The causal convolution of `x`, [batch, channels, length], with `weight`, [groups, taps].

    In "fir" order y[t] is the sum of weight[j] * x[t - j]; "correlation" reverses the taps.
    """
    op = "fft_causal_conv1d"
    call = Call(op, "x", x)
    return call(CausalFftConvPass(0, call.add("weight", weight), is_correlation(op, tap_order)))


def packed_fft_causal_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int | None = None,
    *,
    tap_order: TapOrder,
) -> torch.Tensor:
    """`fft_causal_conv1d` of each sequence of `x`, [channels, tokens] or [1, channels, tokens], by itself.

    `cu_seqlens` holds 0 and then the end of each sequence, as int32 or int64. `max_seqlen` bounds the lengths. Both
    are checked on the host, so offsets on a GPU cost a wait for it, which `max_seqlen` hides behind the convolution.
    A CUDA graph cannot raise: there, offsets that fail the checks make every result NaN.
    """
    op = "packed_fft_causal_conv1d"
    call = Call(op, "x", x)
    correlation = is_correlation(op, tap_order)
    goes_into_graph(op)  # Which refuses other transforms, before the offsets are read.

    def run(offsets: torch.Tensor, most_length: int | None) -> torch.Tensor:
        slots = call.add("weight", weight), call.add("cu_seqlens", offsets)
        return call(PackedFftConvPass(0, *slots, most_length, correlation))

    if x.dim() != 2 and (x.dim() != 3 or x.shape[0] != 1):
        return run(cu_seqlens, None)  # Which refuses x, before its offsets can be blamed.
    if max_seqlen is None:
        offsets, longest = checked_offsets(op, cu_seqlens, x)
        # Rounded up to a power of two, so that batches share a plan.
        return run(offsets, None if longest is None else next_power_of_two(longest))
    most_length = _arguments.count(op, "max_seqlen", max_seqlen)
    with checking_offsets(op, cu_seqlens, x, most_length) as offsets:
        return run(offsets, most_length)


def fft_conv1d(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The centred convolution of `x`, [batch, channels, length]: y[t] is the sum of weight[j] * x[t + taps // 2 - j].

    `weight` is [groups, taps] or [1, groups, taps], or [batch, groups, taps] for a filter for each sample.
    """
    call = Call("fft_conv1d", "x", x)
    return call(CentredFftConvPass(0, call.add("weight", weight), 1))


def fft_conv2d(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`fft_conv1d` along both axes of `x`, [batch, channels, height, width].

    `weight` is [groups, rows, columns], which a first dimension of 1 or of the batch may precede.
    """
    call = Call("fft_conv2d", "x", x)
    return call(CentredFftConvPass(0, call.add("weight", weight), 2))
