"""A model from `convert`, used as torchtitan uses one, against one process."""

import pytest
import torch
import torch.distributed as dist
from data_parallel_harness import (
    WIDTH,
    assert_close,
    assert_same_gradients,
    assert_same_scales,
    keeping_quantized,
    mesh_of,
    noise,
    quantizing,
    wider,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import narrowgauge.torch as ng
from support.traffic import Traffic


class Block(nn.Module):
    def __init__(self, norm, recomputes=False):
        super().__init__()
        self.norm, self.up, self.down = norm(WIDTH), nn.Linear(WIDTH, 128), nn.Linear(128, WIDTH)
        self.recomputes = recomputes

    def branch(self, x):
        return self.down(self.up(self.norm(x)).relu())

    def forward(self, x):
        return x + (checkpoint(self.branch, x, use_reentrant=False) if self.recomputes else self.branch(x))


def converted(device, name, quantized, *options):
    with torch.device(device):
        model = Block(*options)
    with keeping_quantized(name, quantized):
        ng.convert(model, min_size=0)
    return model


def plan(sequence):
    if not sequence:
        return {"up": ColwiseParallel(), "down": RowwiseParallel()}
    up, down = ColwiseParallel(input_layouts=Shard(0)), RowwiseParallel(output_layouts=Shard(0))
    return {"norm": SequenceParallel(sequence_dim=0), "up": up, "down": down}


def train_twins(device, tensor, names, sequence, quantized=False, compiles=False, recomputes=False):
    replicas = dist.get_world_size() // tensor
    mesh = mesh_of(device, data=replicas, tensor=tensor)
    replica, part = mesh.get_coordinate()
    norm = ng.LayerNorm if sequence and not compiles else nn.RMSNorm
    for name in names:
        torch.manual_seed(2)
        reference = converted(device, name, False, norm)
        values = {key: value.clone() for key, value in reference.state_dict().items()}
        with keeping_quantized(name, quantized):
            ng.convert(reference, min_size=0)
        model = parallelize_module(converted("meta", name, quantized, norm, recomputes), mesh["tensor"], plan(sequence))
        if compiles:
            torch.compiler.reset()
            model.compile(backend="aot_eager", fullgraph=True)
        if replicas > 1 or quantized:
            fully_shard(model, mesh=mesh["data"], reshard_after_forward=True)
        model.to_empty(device=device)
        for module in model.children():
            module.reset_parameters()
        set_model_state_dict(model, values, options=StateDictOptions(full_state_dict=True))
        optimizers = [ng.optimizers.FusedSGD(each.parameters(), 0.1, max_grad_norm=1.0) for each in (model, reference)]

        def own(rows):
            return rows.chunk(tensor)[part] if sequence else rows

        for step in range(2):
            xs, gradients = (
                [noise((128, WIDTH), 10 * step + 2 * i + j, device) * (1 + i) for i in range(replicas)] for j in (0, 1)
            )
            x = own(xs[replica]).clone().requires_grad_()
            with quantizing(name, alone=True):
                expected = [reference(each.requires_grad_()) for each in xs]
            torch.autograd.backward(expected, gradients)
            for param in reference.parameters():
                param.grad /= replicas
            with quantizing(name):
                output = model(x)
            output.backward(own(gradients[replica]))
            assert_close(output, own(expected[replica]), name)
            assert_close(x.grad, own(xs[replica].grad), name)
            assert_same_gradients(model, reference)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            assert_close(*(optimizer.grad_norm for optimizer in optimizers))
        if not quantized:
            assert_same_scales(model, reference)


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize(("size", "tensor"), [(2, 2), wider(4, 4), (4, 2)])
def test_styles_match_one_process(size, tensor, sequence, ranks, device):
    ranks(size)(train_twins, device, tensor, ["plain", "delayed", "current"], sequence)


def test_quantized_weights_are_split_and_sharded(ranks, device):
    ranks(4)(train_twins, device, 2, ["delayed", "mxfp8", "nvfp4"], True, quantized=True, recomputes=True)


@pytest.mark.parametrize(("size", "name", "quantized"), [wider(4, "delayed", False), (2, "current", True)])
def test_split_sharded_and_compiled(size, name, quantized, ranks, device):
    ranks(size)(train_twins, device, 2, [name], True, quantized, compiles=True)


def count_messages(device):
    model = parallelize_module(converted(device, "current", False, nn.RMSNorm), mesh_of(device), plan(True))
    with Traffic() as traffic:
        with quantizing("current"):
            output = model(noise((8, WIDTH), 0, device).requires_grad_())
        output.sum().backward()
    return traffic.bytes


def test_styles_move_what_pytorch_moves_and_four_amaxes(ranks, device):
    part = 8 * WIDTH * 4  # Twice it is gathered, and twice the whole is scattered.
    assert ranks(2)(count_messages, device) == [2 * part + 2 * 2 * part + 4 * 4] * 2


def misuse(device):
    mesh, odd = mesh_of(device), nn.Linear(4, 7, device=device)
    ng.convert(odd, min_size=0)
    with pytest.raises(ValueError, match="Linear: out_features is 7, which does not divide among the 2 ranks"):
        parallelize_module(odd, mesh, ColwiseParallel())
    model = parallelize_module(converted(device, "plain", False, ng.RMSNorm), mesh, plan(False))
    x = noise((8, WIDTH), 0, device)
    with pytest.raises(TypeError, match="its weight is a DTensor, but the input is of type Tensor"):
        model.up.forward(x)
    with pytest.raises(ValueError, match="RMSNorm: the input is a DTensor, but the weight is not"):
        model.norm(distribute_tensor(x, mesh, [Replicate()]))
    sharded = fully_shard(nn.Sequential(ng.Linear(WIDTH, WIDTH, device=device)), mesh=mesh)
    with pytest.raises(ValueError, match="Linear: weight is a DTensor"):
        sharded[0](x)


def test_bad_input_is_named_on_every_rank(ranks, device):
    ranks(2)(misuse, device)
