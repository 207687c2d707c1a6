"""Layers with a `tp_group` under the data-parallel wrappers, against one process."""

import pytest
import torch
import torch.distributed as dist
from data_parallel_harness import keeping_quantized, mesh_of, quantizing, whole
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import narrowgauge.torch as ng
from narrowgauge.torch.distributed import sum_sequence_parallel_gradients, update_gradient_scales
from support.sharding import assert_near, compare, noise, tolerance_for, world

HIDDEN = 32


def layer_of(device, **options):
    options |= {"hidden_dropout": 0, "attention_dropout": 0, "fuse_qkv_params": True, "device": device}
    return ng.TransformerLayer(HIDDEN, 32, 2, **options)


def train_twins(device, sharded, name, quantized=False, **options):
    """Two replicas, with data of their own, of two ranks that have sequence parallelism and every bias."""
    mesh = mesh_of(device, data=2, tensor=2)
    (replica, part), group = mesh.get_coordinate(), mesh["tensor"].get_group()
    # After a step, what FP8 tensor cores round has moved codes in every product. A sum that is missing costs 0.7.
    tolerance = 1e-4 if name == "plain" or device == "cpu" else 0.3
    with keeping_quantized(name, quantized):
        reference = layer_of(device)
        inner = layer_of(device, tp_group=group, set_parallel_mode=True, sequence_parallel=True, **options)
    axes = {key: getattr(param, "partition_dim", None) for key, param in inner.named_parameters()}
    model = fully_shard(inner, mesh=mesh["data"]) if sharded else inner
    if not sharded:
        ng.distributed.accumulate_into_grad(inner)
        model = DistributedDataParallel(inner, process_group=mesh["data"].get_group())

    def own(tensor, axis=0):
        return tensor if axis is None else tensor.chunk(2, axis)[part]

    values = {
        key: noise(param.shape, seed, device) / 8 for seed, (key, param) in enumerate(reference.named_parameters())
    }
    reference.load_state_dict(values)
    for key, param in inner.named_parameters():
        rows = own(values[key], axes[key])
        param.detach().to_local().copy_(rows.chunk(2)[replica]) if sharded else param.detach().copy_(rows)
    optimizers = [ng.optimizers.FusedSGD(each.parameters(), 0.1, max_grad_norm=1.0) for each in (model, reference)]
    for step in range(2):
        xs, gradients = (
            [noise((8, 2, HIDDEN), 10 * step + 2 * i + j, device) * (1 + i) for i in (0, 1)] for j in (0, 1)
        )
        x = own(xs[replica]).clone().requires_grad_()
        with quantizing(name, alone=True):
            expected = [reference(each.requires_grad_()) for each in xs]
        torch.autograd.backward(expected, gradients)
        with quantizing(name):
            output = model(x)
        output.backward(own(gradients[replica]))
        sum_sequence_parallel_gradients(model, group)
        assert_near(output, own(expected[replica]), tolerance, "the output")
        assert_near(x.grad, own(xs[replica].grad), tolerance, "the input's gradient")
        for key, param in inner.named_parameters():
            assert_near(whole(param.grad), own(reference.get_parameter(key).grad.div_(2), axes[key]), tolerance, key)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_near(*(optimizer.grad_norm for optimizer in optimizers), tolerance, "the norm")
    if name == "delayed":
        update_gradient_scales()
        scales = {key: value for key, value in reference.state_dict().items() if "fp8_meta_scale" in key}
        assert len(scales) == 6
        for key, value in scales.items():
            torch.testing.assert_close(inner.state_dict()[key], value, rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    ("sharded", "name", "options"),
    [
        (False, "plain", {"fuse_wgrad_accumulation": True}),
        (True, "delayed", {"ub_tp_comm_overlap": True}),
        (True, "current", {"quantized": True, "fuse_wgrad_accumulation": True}),
    ],
    ids=["ddp", "fsdp2", "fsdp2 with quantized weights"],
)
def test_with_bias_and_sequence_parallelism(ranks, device, sharded, name, options):
    ranks(4)(train_twins, device, sharded, name, **options)


def mlp_of(device, **options):
    return ng.LayerNormMLP(HIDDEN, 32, device=device, **options)


def wrap_the_shards(device):
    shards = r"has the ranks \[0, 1\], but those of tp_group hold different shards of "
    with pytest.raises(ValueError, match=f"^LayerNormMLP: fully_shard's mesh {shards}fc1_weight"):
        fully_shard(mlp_of(device, **world(set_parallel_mode=True)), mesh=mesh_of(device))
    with pytest.raises(ValueError, match=f"^HyenaMixer: fully_shard's mesh {shards}projection_weight"):
        fully_shard(ng.HyenaLayer(HIDDEN, 32, "long", device=device, **world()).mixer, mesh=mesh_of(device))
    with pytest.raises(ValueError, match=f"^LayerNormMLP: DistributedDataParallel's process_group {shards}fc1_weight"):
        DistributedDataParallel(mlp_of(device, **world(set_parallel_mode=True)))(noise((4, HIDDEN), 1, device))
    fully_shard(ng.Linear(HIDDEN, HIDDEN, device=device, **world()), mesh=mesh_of(device))  # Its weight is whole.


def test_a_wrapper_that_takes_shards_for_copies_is_refused(ranks, device):
    ranks(2)(wrap_the_shards, device)


def with_a_whole_model_on_one_rank(device):
    """Gathered codes have one scale, so ranks that took different layers for one would give wrong results."""
    alone = mlp_of(device)
    source = [mlp_of(device) for _ in range(dist.get_rank() == 0)]
    shared = mlp_of(device, **world(True, set_parallel_mode=True))
    compare(alone, shared, noise((8, HIDDEN), 1, device), "delayed", (0, 0), tolerance_for("delayed", device, 2))
    return len(source)


def test_a_whole_model_on_one_rank_is_not_taken_for_the_shards(ranks, device):
    assert ranks(2)(with_a_whole_model_on_one_rank, device) == [1, 0]
