"""Two ranks on the CPU: sharded parameters, and replicas that must clip alike."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import narrowgauge.torch as ng


def check_sharded_adam():
    mesh = init_device_mesh("cpu", (2,))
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


def check_replicas_clip_alike(rank):
    attention = ng.MultiheadAttention(32, 2, bias=False, fuse_qkv_params=True, device="cpu")
    before = attention.qkv.weight.detach().clone()
    world = torch.distributed.group.WORLD
    optimizer = ng.optimizers.MuonClip(attention.parameters(), attention, 0.0, threshold=1.0, process_group=world)
    attention(torch.randn(8, 1, 32) * (100 if rank == 0 else 0)).sum().backward()
    optimizer.step()
    weights = [torch.empty_like(before) for _ in range(2)]
    torch.distributed.all_gather(weights, attention.qkv.weight.detach())
    assert torch.equal(*weights)
    assert not torch.equal(weights[1], before)


def run_rank(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    check_sharded_adam()
    check_replicas_clip_alike(rank)
    torch.distributed.destroy_process_group()


def test_two_ranks(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
