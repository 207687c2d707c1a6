"""Prepares a batch for context parallelism, in which rank r of P holds chunks r and 2P - 1 - r of each sequence.

These functions are for the loading of data, and read `cu_seqlens` on the host.
"""

from itertools import accumulate, pairwise
from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge.torch._context import read_groups
from narrowgauge.torch._plans import require_tensor


def context_parallel_share(
    tensor: torch.Tensor, cp_group: Any, dim: int = 0, cu_seqlens: torch.Tensor | None = None
) -> torch.Tensor:
    """This rank's share of the sequence that runs along `dim`, or of each one that `cu_seqlens` packs there.

    `cp_group` is what the layers take: a group, the pair of groups of "a2a+p2p", or None. With padding between the
    sequences, pass the offsets that count it.
    """
    op = "context_parallel_share"
    size, rank = read_groups(op, cp_group)
    require_tensor(op, "tensor", tensor)
    if not -tensor.ndim <= dim < tensor.ndim:
        raise ValueError(f"{op}: dim is {dim}, but tensor has shape {list(tensor.shape)}. Pass the axis of its tokens.")
    if size == 1:
        return tensor
    length = tensor.shape[dim]
    offsets = [0, length] if cu_seqlens is None else _read_offsets(op, cu_seqlens)
    return tensor.index_select(dim, _indices(op, offsets, length, size, rank).to(tensor.device))


def thd_get_partitioned_indices(
    cu_seqlens: torch.Tensor, total_tokens: int, world_size: int, rank: int
) -> torch.Tensor:
    """The indices of a rank's share among `total_tokens` packed ones, as int32 on the device of `cu_seqlens`."""
    op = "thd_get_partitioned_indices"
    size, rank = _arguments.count(op, "world_size", world_size, least=1), _arguments.count(op, "rank", rank)
    if rank >= size:
        raise ValueError(f"{op}: rank is {rank}. Pass one from 0 to {size - 1}.")
    tokens = _arguments.count(op, "total_tokens", total_tokens)
    return _indices(op, _read_offsets(op, cu_seqlens), tokens, size, rank).to(cu_seqlens.device, torch.int32)


def pad_thd_sequences_for_cp(
    input_ids: torch.Tensor,
    labels: torch.Tensor,
    cu_seqlens: torch.Tensor,
    divisibility_factor: int,
    padding_token_id: int = 0,
    padding_label_id: int = -100,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Pads each packed sequence at its end to a multiple of `divisibility_factor`, such as twice the number of ranks.

    `input_ids` and `labels` are [tokens] or [1, tokens]. It returns both as vectors, and `cu_seqlens_padded`.
    """
    op = "pad_thd_sequences_for_cp"
    multiple = _arguments.count(op, "divisibility_factor", divisibility_factor, least=1)
    offsets = _read_offsets(op, cu_seqlens[0] if getattr(cu_seqlens, "shape", ())[:-1] == (1,) else cu_seqlens)
    lengths = [end - start for start, end in pairwise(offsets)]
    starts = [0, *accumulate(-(-length // multiple) * multiple for length in lengths)]
    places = _ranges([(start, start + length) for start, length in zip(starts, lengths, strict=False)])

    def padded(name: str, tokens: torch.Tensor, filler: int) -> torch.Tensor:
        if tokens.shape not in ((offsets[-1],), (1, offsets[-1])):
            raise ValueError(
                f"{op}: {name} has shape {list(tokens.shape)}, but cu_seqlens ends at {offsets[-1]}. Pass a vector of "
                "that many."
            )
        return tokens.new_full((starts[-1],), filler).index_copy_(0, places.to(tokens.device), tokens.flatten())

    return (
        padded("input_ids", input_ids, padding_token_id),
        padded("labels", labels, padding_label_id),
        cu_seqlens.new_tensor(starts),
    )


def _read_offsets(op: str, cu_seqlens: Any) -> list[int]:
    is_vector = isinstance(cu_seqlens, torch.Tensor) and cu_seqlens.ndim == 1
    if not is_vector or cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{op}: cu_seqlens is {_arguments.show(cu_seqlens)}. Pass a vector of int32 or int64.")
    offsets: list[int] = cu_seqlens.tolist()
    if offsets[:1] != [0] or offsets != sorted(offsets):
        raise ValueError(f"{op}: cu_seqlens is {offsets}. Pass 0, and then the end of each sequence.")
    return offsets


def _indices(op: str, offsets: list[int], tokens: int, size: int, rank: int) -> torch.Tensor:
    """Tokens after the last sequence are padding, of which each rank takes as much."""
    if offsets[-1] > tokens:
        raise ValueError(f"{op}: cu_seqlens ends at {offsets[-1]}, but there are {tokens} tokens. Pass all of them.")
    if size == 1:
        return _ranges([(0, tokens)])
    chunks = []
    for index, (start, end) in enumerate(pairwise(offsets)):
        chunk, rest = divmod(end - start, 2 * size)
        if rest:
            raise ValueError(
                f"{op}: sequence {index} has {end - start} tokens, which do not divide into two chunks for each of the "
                f"{size} ranks. Pad it to a multiple of {2 * size}."
            )
        chunks += [(start + rank * chunk, start + (rank + 1) * chunk), (end - (rank + 1) * chunk, end - rank * chunk)]
    spare, rest = divmod(tokens - offsets[-1], size)
    if rest:
        raise ValueError(f"{op}: there are {tokens} tokens, which do not divide among the {size} ranks. Pad them.")
    return _ranges([*chunks, (offsets[-1] + rank * spare, offsets[-1] + (rank + 1) * spare)])


def _ranges(bounds: list[tuple[int, int]]) -> torch.Tensor:
    return torch.cat([torch.arange(start, end, device="cpu") for start, end in bounds or [(0, 0)]])
