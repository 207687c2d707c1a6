"""Every form of parallelism on one rank that is made to send our messages all the same: over NCCL, with a GPU."""

from unittest import mock

import pytest
import test_amax_reduction as amax
import test_context_parallel_hyena as hyena
import test_data_parallel as data
import test_distributed_checkpoints as checkpoints
import test_expert_parallel as experts
import test_pipeline_parallel as pipeline
import test_tensor_parallel_layers as layers
import test_tensor_parallel_linear as linear
import torch
import torch.distributed as dist
from data_parallel_harness import assert_close

import narrowgauge.torch as ng
from narrowgauge.torch import _ranks
from support.sharding import assert_near, compare, noise, tolerance_for, world
from support.traffic import Traffic


def mlp(device, sequence, overlaps=False):
    options = world(sequence, set_parallel_mode=True, ub_overlap_ag=overlaps, ub_overlap_rs=overlaps)
    for name in ("plain", "current"):
        whole, shared = (ng.LayerNormMLP(32, 64, device=device, **each) for each in ({}, options))
        compare(whole, shared, noise((32, 32), 1, device), name, (0, 0), tolerance_for(name, device, 2))
    return [message.op for message in linear.traffic_of(shared, noise((32, 32), 1, device).requires_grad_(), "plain")]


def tensor(device, _):
    assert mlp(device, False) == ["allreduce"] * 2
    layers.experts(device)


def sequence(device, _):
    assert {*mlp(device, True)} == {"allgather_base", "reduce_scatter_base"}
    assert {*mlp(device, True, True)} >= {"broadcast", "reduce"}


def hyena_context(device, _):
    """Attention's has a test beside its others."""
    for kind in ("medium", "long"):
        x, results = noise((2, 16, hyena.HIDDEN), 1, device).requires_grad_(), []
        for group in (None, dist.group.WORLD):
            layer = hyena.layer_of(kind, device, cp_group=group)
            with Traffic() as traffic:
                y = layer(x)
                results.append((y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])))
        for expected, actual in zip(*results, strict=True):
            assert_near(actual, expected, 1e-4, kind)
    assert any(message.dtype == torch.uint8 for message in traffic.messages), "The modes are gathered."


def amax_reduction(device, _):
    amax.follow_routes(device, "region", False)
    assert amax.count_messages(device) == (["allreduce"], [])


def ddp(device, _):
    data.train_twins(device, data.replicated, ["delayed"], False)


def fsdp(device, _):
    data.train_flattened(device, True)


def fsdp2(device, _):
    data.train_twins(device, data.sharded, ["delayed", "mxfp8"], True)


def expert(device, _):
    with Traffic() as traffic:
        experts.against_float64(device)
    assert "alltoall_base" in [message.op for message in traffic.messages]
    experts.against_one_process(device, ["delayed"])


def pipeline_stage(device, folder):
    pipeline.train_twins("ScheduleGPipe", "delayed", folder, device=torch.empty(0, device=device).device)


def checkpoint(device, folder):
    expected, _ = checkpoints.train(*checkpoints.build(device, "alone", True), range(4), device)
    checkpoints.begin(device, "sharded", True, folder)
    assert_close(checkpoints.resume(device, "replicated", True, folder)[0].to(device), expected.to(device))


def sending(form, device, folder):
    with mock.patch.object(_ranks, "LEAST_RANKS", 1):
        form(device, folder)
    return dist.get_backend()


@pytest.mark.parametrize(
    "form", [tensor, sequence, hyena_context, amax_reduction, ddp, fsdp, fsdp2, expert, pipeline_stage, checkpoint]
)
def test_one_rank_matches_one_process(form, ranks, device, tmp_path):
    backend = "nccl" if device == "cuda" else "gloo"
    assert ranks(1, backend)(sending, form, device, tmp_path) == [backend]
