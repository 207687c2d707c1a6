"""The optimizers on DTensors, against PyTorch's on whole FP64 tensors."""

import pytest
import torch
import torch.distributed as dist
from data_parallel_harness import mesh_of, noise
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import narrowgauge.torch as ng
from support.traffic import Traffic

SHAPES = (24, 40), (5, 70), (1, 9), (12, 8), (6, 6)


def step_twins(device, kind):
    """One shard is uneven, one is empty, and a replica's gradient is still to be summed."""
    size = dist.get_world_size()
    mesh = mesh_of(device, data=size // 2, tensor=2)
    layouts = [Shard(0), Shard(1)], [Replicate(), Shard(0)], [Shard(0), Shard(0)], [Replicate(), Replicate()], None
    starts = [noise(shape, seed, device) for seed, shape in enumerate(SHAPES)]
    twins = [
        torch.nn.Parameter(start.float() if kind == "Muon" else start.double()) for start in map(torch.clone, starts)
    ]

    def spread(tensor, layout):
        return distribute_tensor(tensor, mesh, layout, src_data_rank=None) if layout else tensor

    params = [torch.nn.Parameter(spread(start.clone(), layout)) for start, layout in zip(starts, layouts, strict=True)]
    options = {"lr": 0.1, "weight_decay": 0.1} | ({} if kind == "FusedAdam" else {"momentum": 0.9})
    ours = getattr(ng.optimizers, kind)(params, max_grad_norm=2.0, **options)
    theirs = {"FusedAdam": torch.optim.AdamW, "FusedSGD": torch.optim.SGD, "Muon": torch.optim.Muon}[kind]
    theirs = theirs(twins, **options)
    alone = [torch.nn.Parameter(start.clone()) for start in starts]
    unsharded = getattr(ng.optimizers, kind)(alone, max_grad_norm=2.0, **options)
    for step in range(3):
        for seed, (param, twin, single, layout) in enumerate(zip(params, twins, alone, layouts, strict=True)):
            gradient = noise(param.shape, 10 * step + seed + 10, device)
            param.grad, twin.grad, single.grad = spread(gradient, layout), gradient.to(twin, copy=True), gradient
        params[3].grad = DTensor.from_local(alone[3].grad / 2, mesh, [Replicate(), Partial()])
        norm = torch.nn.utils.clip_grad_norm_(twins, 2.0)
        for optimizer in (ours, theirs, unsharded):
            optimizer.step()
        torch.testing.assert_close(ours.grad_norm, norm.float())
    for param, twin, single, start in zip(params, twins, alone, starts, strict=True):
        actual = param.full_tensor() if isinstance(param, DTensor) else param
        if kind == "Muon":  # Its iteration is in BF16.
            assert (actual - twin).norm() < 0.05 * (twin - start).norm()
            assert (actual - single).norm() < 0.01 * (single - start).norm()
        else:
            torch.testing.assert_close(actual, twin.float())


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("kind", ["FusedAdam", "FusedSGD", "Muon"])
def test_sharded_steps_with_clipping_match_pytorch(kind, size, ranks, device):
    ranks(size)(step_twins, device, kind)


def count_bytes(device):
    param = torch.nn.Parameter(distribute_tensor(noise((8, 6), 0, device), mesh_of(device), [Shard(0)]))
    param.grad = torch.ones_like(param)
    counts = []
    for optimizer in (ng.optimizers.FusedAdam([param], max_grad_norm=1.0), ng.optimizers.Muon([param])):
        with Traffic() as traffic:
            optimizer.step()
        counts.append(traffic.bytes)
    return counts


def test_the_norm_moves_one_number_and_muon_its_bf16_shard(ranks, device):
    assert ranks(2)(count_bytes, device) == [[4, 2 * 48 // 2]] * 2


def clip_shards(device):
    """Three heads lie on two ranks, and the rate is zero, so only the clip changes a weight."""
    attention = ng.MultiheadAttention(24, 3, attention_dropout=0, fuse_qkv_params=True, device=device)
    before = attention.qkv.weight.detach().clone()
    fully_shard(attention, mesh=mesh_of(device))
    groups = [{"params": attention.parameters(), "use_muon": False}]
    optimizer = ng.optimizers.MuonClip(groups, attention, 0.0, threshold=1.0, process_group=dist.group.WORLD)
    attention(noise((8, 1, 24), dist.get_rank(), device) * 50).sum().backward()
    optimizer.step()
    assert optimizer.max_logit.min() > 1
    shares = torch.tensor([0.5, 0.5, 0], device=device)  # Of each head's queries, keys and values.
    factors = (optimizer.max_logit[:, None] ** -shares).repeat_interleave(8, 1).view(-1, 1)
    torch.testing.assert_close(attention.qkv.weight.full_tensor(), before * factors)


def test_the_clip_takes_heads_that_shards_cut_through(ranks, device):
    ranks(2)(clip_shards, device)


def resume_with_a_master():
    mesh = mesh_of("cpu")
    whole, gradient = torch.randn(2, 5, 70).bfloat16()
    twin = torch.nn.Parameter(whole.double())
    twin.grad = gradient.double()
    param = torch.nn.Parameter(distribute_tensor(whole, mesh, [Shard(0)]))
    param.grad = distribute_tensor(gradient, mesh, [Shard(0)])
    reference, saved = torch.optim.Adam([twin]), None
    for _ in range(3):
        optimizer = ng.optimizers.FusedAdam([param], master_weights=True, exp_avg_dtype=torch.float16)
        if saved:
            optimizer.load_state_dict(saved)
        optimizer.step()
        reference.step()
        saved = optimizer.state_dict()
    master = saved["state"][0]["master_param"].full_tensor()
    torch.testing.assert_close(master, twin.float())
    assert torch.equal(param.full_tensor(), master.bfloat16())


def test_a_sharded_master_survives_its_state_dict(ranks):
    ranks(2)(resume_with_a_master)


def clip_replicas():
    attention = ng.MultiheadAttention(32, 2, bias=False, fuse_qkv_params=True, device="cpu")
    before = attention.qkv.weight.detach().clone()
    world = dist.group.WORLD
    optimizer = ng.optimizers.MuonClip(attention.parameters(), attention, 0.0, threshold=1.0, process_group=world)
    attention(torch.randn(8, 1, 32) * (100 if dist.get_rank() == 0 else 0)).sum().backward()
    optimizer.step()
    weights = [torch.empty_like(before) for _ in range(2)]
    dist.all_gather(weights, attention.qkv.weight.detach())
    assert torch.equal(*weights)
    assert not torch.equal(weights[1], before)


def test_replicas_clip_alike(ranks):
    ranks(2)(clip_replicas)
