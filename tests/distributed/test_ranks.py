"""The harness that the other tests here trust."""

import pytest
import torch
import torch.distributed as dist

from support.traffic import Message, Traffic


def gather_ranks(device):
    whole = torch.empty(3 * dist.get_world_size(), device=device)
    with Traffic() as traffic:
        dist.all_gather_into_tensor(whole, torch.full((3,), float(dist.get_rank()), device=device))
    return whole.tolist(), traffic.messages


def fail_on_one_rank():
    assert dist.get_rank() == 0, "as planned"


def test_a_collective_reaches_every_rank_and_is_counted(ranks, device):
    expected = [0, 0, 0, 1, 1, 1], [Message("allgather_base", torch.float32, 12)]
    assert ranks(2)(gather_ranks, device) == [expected, expected]


def test_one_ranks_failure_fails_the_test(ranks):
    with pytest.raises(AssertionError, match=r"(?s)Rank 1:.*as planned"):
        ranks(2)(fail_on_one_rank)
