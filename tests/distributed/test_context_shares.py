"""A rank's share of a batch, against chunks that are written out."""

import pytest
import torch
import torch.distributed as dist

from narrowgauge.torch.distributed import context_parallel_share, pad_thd_sequences_for_cp, thd_get_partitioned_indices


def shares_on_a_rank(device):
    tokens, offsets = torch.arange(14, device=device), torch.tensor([0, 4, 4, 12])
    return (
        context_parallel_share(tokens[:8].expand(3, 8), dist.group.WORLD, -1)[2].tolist(),
        context_parallel_share(tokens, dist.group.WORLD, cu_seqlens=offsets).tolist(),
    )


def test_a_rank_takes_a_chunk_and_its_mirror_image(ranks, device):
    assert ranks(2)(shares_on_a_rank, device) == [
        ([0, 1, 6, 7], [0, 3, 4, 5, 10, 11, 12]),
        ([2, 3, 4, 5], [1, 2, 6, 7, 8, 9, 13]),
    ]


def test_packed_sequences_are_padded_and_partitioned(device):
    ids, offsets = torch.arange(1, 9, device=device), torch.tensor([0, 3, 3, 8], dtype=torch.int32, device=device)
    padded, labels, starts = pad_thd_sequences_for_cp(ids[None], ids + 10, offsets, 4, padding_token_id=99)
    assert padded.tolist() == [1, 2, 3, 99, 4, 5, 6, 7, 8, 99, 99, 99]
    assert labels.tolist() == [11, 12, 13, -100, 14, 15, 16, 17, 18, -100, -100, -100]
    assert (starts.tolist(), starts.dtype, starts.device) == ([0, 4, 4, 12], torch.int32, offsets.device)
    indices = thd_get_partitioned_indices(starts, 12, 2, 1)
    assert (indices.tolist(), indices.dtype, indices.device) == ([1, 2, 6, 7, 8, 9], torch.int32, offsets.device)


@pytest.mark.parametrize(
    ("offsets", "tokens", "rank", "message"),
    [
        ([0, 4, 10], 10, 0, "sequence 1 has 6 tokens, .* multiple of 4"),
        ([0, 4], 7, 0, "there are 7 tokens, which do not divide"),
        ([0, 8], 4, 0, "cu_seqlens ends at 8, but there are 4 tokens"),
        ([0, 8, 4], 8, 0, r"cu_seqlens is \[0, 8, 4\]"),
        ([0.0, 8.0], 8, 0, "Pass a vector of int32"),
        ([0, 8], 8, 2, "rank is 2. Pass one from 0 to 1"),
    ],
)
def test_what_does_not_divide_is_refused(offsets, tokens, rank, message):
    with pytest.raises(ValueError, match=f"^thd_get_partitioned_indices: .*{message}"):
        thd_get_partitioned_indices(torch.tensor(offsets), tokens, 2, rank)
