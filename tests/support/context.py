"""The groups of context parallelism, and a rank's share of a sequence, written out."""

import functools
from itertools import pairwise

import torch
import torch.distributed as dist

SCHEMES = "p2p", "all_gather", "a2a", "a2a+p2p"


@functools.cache
def pairs_of_four():
    """This rank's group of neighbours, and its group of every second rank."""
    return [dist.new_subgroups_by_enumeration(ranks)[0] for ranks in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])]


def shared_by(module, scheme, group=None):
    group = group or (pairs_of_four() if scheme == "a2a+p2p" else dist.group.WORLD)
    module.set_context_parallel_group(group, None, None, scheme)
    return module


def share(tensor, axis=0, starts=None, group=None):
    """Rows after the last packed sequence are dealt out evenly."""
    size, rank = dist.get_world_size(group), dist.get_rank(group)
    bounds = [0, tensor.shape[axis]] if starts is None else starts.tolist()
    pieces = []
    for start, end in pairwise(bounds):
        chunks = tensor.narrow(axis, start, end - start).tensor_split(2 * size, axis)
        pieces += [chunks[rank], chunks[-1 - rank]]
    rest = tensor.narrow(axis, bounds[-1], tensor.shape[axis] - bounds[-1])
    return torch.cat([*pieces, rest.tensor_split(size, axis)[rank]], axis)


def summed(terms, group=None):
    total = terms.detach().float().cpu().clone()
    dist.all_reduce(total, group=group)
    return total.to(terms.device)
