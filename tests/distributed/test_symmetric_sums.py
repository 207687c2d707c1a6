"""`symmetric_ar_type`. Symmetric memory needs a GPU for each rank, so two ranks have stand-ins for its kernels."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import narrowgauge.torch as ng
from narrowgauge.torch import _ranks, _symmetric
from support.sharding import compare, noise, world


def mlp_matches_one_process(device, method, rows=(5,), dtype=torch.float32, tolerance=1e-4):
    options = world(set_parallel_mode=True, symmetric_ar_type=method)
    whole, shared = (ng.LayerNormMLP(20, 32, device=device, params_dtype=dtype, **each) for each in ({}, options))
    for count in rows:
        compare(whole, shared, noise((count, 20), 1, device, dtype), "plain", (None, None), tolerance)


def with_stand_ins(device, method):
    """They keep to the kernels' contract. Returns the sizes that were allocated, and those that were summed."""
    allocated, summed = [], []

    def allocate(size, dtype, device, group):
        allocated.append(torch.full((size,), torch.nan, dtype=dtype, device=device))
        return allocated[-1], SimpleNamespace(multicast_ptr=1)

    def kernel(vector, operation, group_name):
        assert (operation, group_name) == ("sum", dist.group.WORLD.group_name)
        assert vector.data_ptr() == allocated[-1].data_ptr()
        assert vector.dtype in (torch.float32, torch.bfloat16)
        summed.append(len(vector))
        total = vector.clone() if method == "one_shot" else vector
        dist.all_reduce(total)
        return total

    _symmetric._buffers.clear()
    with mock.patch.multiple(_symmetric, serves=lambda *_: True, _allocate=allocate, _kernel={method: kernel}.get):
        mlp_matches_one_process(device, method, (5, 6, 3), torch.float16, 1e-2)
    _symmetric._buffers.clear()
    return [len(buffer) for buffer in allocated], summed


@pytest.mark.parametrize("method", _symmetric.METHODS)
def test_only_the_forward_sum_goes_through_symmetric_memory(method, ranks, device):
    assert ranks(2)(with_stand_ins, device, method) == [([112, 224], [112, 128, 64])] * 2


def test_gpus_without_multicast_are_named(monkeypatch):
    monkeypatch.setattr(_symmetric, "_allocate", lambda size, *_: (torch.empty(size), SimpleNamespace(multicast_ptr=0)))
    with pytest.raises(RuntimeError, match="symmetric_ar_type is 'multimem_all_reduce', but these GPUs have no multi"):
        _symmetric.all_reduce("multimem_all_reduce", torch.ones(3), mock.Mock(size=lambda: 2))


def test_ranks_without_common_memory_get_the_same_sum(ranks, device):
    ranks(2)(mlp_matches_one_process, device, "two_shot")


def test_pytorch_has_the_kernels():
    for method in _symmetric.METHODS:
        names = [argument.name for argument in _symmetric._kernel(method).default._schema.arguments]
        assert names == ["input", "reduce_op", "group_name"]


def alone(method):
    with mock.patch.object(_ranks, "LEAST_RANKS", 1):
        mlp_matches_one_process("cuda", method, (5, 64))
    return len(_symmetric._buffers)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["one_shot", "two_shot"])
def test_one_rank_runs_the_real_kernels(method, ranks):
    assert ranks(1, "nccl")(alone, method) == [1]
