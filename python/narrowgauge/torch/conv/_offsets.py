"""The offsets of packed sequences."""

import torch

from narrowgauge._specs.offsets import MeasureSequencesPass
from narrowgauge.torch._call import Call
from narrowgauge.torch._plans import plain


def checked_offsets(
    op: str, cu_seqlens: torch.Tensor, x: torch.Tensor, max_seqlen: int | None = None
) -> tuple[torch.Tensor, int | None]:
    """The offsets on the device of `x`, and the length of the longest sequence. Invalid ones raise.

    Offsets on a GPU are read back, which waits for it. While it captures a graph they cannot be, so the length is
    None and the kernels' own check must serve. Offsets on the CPU cost no wait.
    """
    if plain(op, "cu_seqlens", cu_seqlens).device != x.device and cu_seqlens.device.type != "cpu":
        raise ValueError(f"{op}: cu_seqlens is on device {cu_seqlens.device}. Move it to {x.device} or the CPU.")
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        if not cu_seqlens.is_cuda:
            raise ValueError(f"{op}: cu_seqlens is on the CPU, but a graph is being captured. Move it to {x.device}.")
        return cu_seqlens, None
    tokens = x.shape[-1]
    on_host = cu_seqlens.cpu()
    longest = Call(op, "cu_seqlens", on_host)(
        MeasureSequencesPass(0, tokens, tokens if max_seqlen is None else max_seqlen)
    )
    if cu_seqlens.device != x.device:
        # The caller may change pinned memory before the copy has read it, so that goes through a clone.
        cu_seqlens = on_host.clone().to(x.device, non_blocking=True)
    return cu_seqlens, int(longest)
