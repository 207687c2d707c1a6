"""The offsets of packed sequences."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from narrowgauge._specs.offsets import MeasureSequencesPass
from narrowgauge.torch._call import Call
from narrowgauge.torch._compiler import is_tracing
from narrowgauge.torch._plans import plain


def _longest(op: str, on_host: torch.Tensor, tokens: int, max_seqlen: int | None) -> int:
    most_length = tokens if max_seqlen is None else max_seqlen
    return int(Call(op, "cu_seqlens", on_host)(MeasureSequencesPass(0, tokens, most_length)))


def checked_offsets(
    op: str, cu_seqlens: torch.Tensor, x: torch.Tensor, max_seqlen: int | None = None
) -> tuple[torch.Tensor, int | None]:
    """The offsets on the device of `x`, and the length of the longest sequence. Invalid ones raise.

    Offsets on a GPU are read back, which waits for it. While it captures a graph they cannot be, so the length is
    None and the kernels' own check must serve, as it must in a compiled graph. Offsets on the CPU cost no wait.
    """
    if plain(op, "cu_seqlens", cu_seqlens).device != x.device and cu_seqlens.device.type != "cpu":
        raise ValueError(f"{op}: cu_seqlens is on device {cu_seqlens.device}. Move it to {x.device} or the CPU.")
    if is_tracing():
        return cu_seqlens.to(x.device), None
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        if not cu_seqlens.is_cuda:
            raise ValueError(f"{op}: cu_seqlens is on the CPU, but a graph is being captured. Move it to {x.device}.")
        return cu_seqlens, None
    on_host = cu_seqlens.cpu()
    longest = _longest(op, on_host, x.shape[-1], max_seqlen)
    if cu_seqlens.device != x.device:
        # The caller may change pinned memory before the copy has read it, so that goes through a clone.
        cu_seqlens = on_host.clone().to(x.device, non_blocking=True)
    return cu_seqlens, longest


@contextmanager
def checking_offsets(op: str, cu_seqlens: torch.Tensor, x: torch.Tensor, max_seqlen: int) -> Iterator[torch.Tensor]:
    """Gives the offsets to work that needs no length, and whose kernels are safe from invalid ones.

    Offsets on a GPU are checked once that work is queued, so the GPU does not run dry while the host waits.
    """
    on_gpu = plain(op, "cu_seqlens", cu_seqlens).is_cuda and cu_seqlens.device == x.device
    if not on_gpu or is_tracing() or torch.cuda.is_current_stream_capturing():
        yield checked_offsets(op, cu_seqlens, x, max_seqlen)[0]
        return
    on_host = cu_seqlens.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(x.device).record_event()
    yield cu_seqlens
    copied.synchronize()
    _longest(op, on_host, x.shape[-1], max_seqlen)
