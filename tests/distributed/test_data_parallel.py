"""DistributedDataParallel, FSDP and FSDP2 against one process."""

import copy
import functools
import pickle

import pytest
import torch
import torch.distributed as dist
from data_parallel_harness import (
    RECIPES,
    assert_close,
    assert_same_gradients,
    assert_same_scales,
    keeping_quantized,
    mesh_of,
    noise,
    quantizing,
    stack,
    step_alone,
    step_together,
)
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import narrowgauge.torch as ng
from narrowgauge import _native
from narrowgauge.recipe import Float8BlockScaling
from support.traffic import Traffic


def sharded(model, device, mesh=None, **options):
    for module in (*model, model):
        fully_shard(module, mesh=mesh or mesh_of(device), **options)
    return model


def hybrid(model, device):
    return sharded(model, device, mesh_of(device, replicas=2, shards=2))


def replicated(model, device):
    return DistributedDataParallel(model)


def flattened(model, device, use_orig_params=True):
    device = torch.empty(0, device=device).device
    model = FullyShardedDataParallel(model, device_id=device, use_orig_params=use_orig_params)
    ng.distributed.prepare_te_modules_for_fsdp(model)
    return model


def train_twins(device, wrap, names, quantized, **options):
    for name in names:
        with keeping_quantized(name, quantized):
            reference, inner = stack(device), stack(device, **options)
        ng.distributed.accumulate_into_grad(inner) if wrap is replicated else None
        model = wrap(inner, device)
        optimizers = [ng.optimizers.FusedSGD(each.parameters(), 2**-10, 0.5) for each in (model, reference)]
        for step in range(2):
            expected = step_alone(reference, name, step, dist.get_world_size(), device)
            assert_close(step_together(model, name, step, device), expected[dist.get_rank()], name)
            assert_same_gradients(model, reference)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        if not quantized:  # Otherwise one process saves each weight's own scale.
            assert_same_scales(inner, reference)


@pytest.mark.parametrize(("size", "wrap"), [(2, replicated), (4, replicated), (2, sharded), (4, sharded), (4, hybrid)])
def test_ranks_match_one_process(size, wrap, ranks, device):
    ranks(size)(train_twins, device, wrap, ["plain", "delayed", "current"], False)


@pytest.mark.parametrize(("size", "wrap"), [(2, replicated), (2, sharded), (4, hybrid)])
def test_quantized_weights_train_as_in_one_process(size, wrap, ranks, device):
    ranks(size)(train_twins, device, wrap, [name for name in RECIPES if name != "plain"], True)


@pytest.mark.parametrize("wrap", [replicated, sharded])
def test_fused_accumulation_reaches_the_reduced_gradient(wrap, ranks, device):
    ranks(2)(train_twins, device, wrap, ["plain", "delayed"], False, fuse_wgrad_accumulation=True)
    ranks(2)(train_twins, device, wrap, ["current"], True, fuse_wgrad_accumulation=True)


def accumulate_microbatches(device):
    reference, model = stack(device), sharded(stack(device, fuse_wgrad_accumulation=True), device)
    sums = [0] * len([*reference.parameters()])
    for step in range(3):
        step_alone(reference, "current", step, 2, device)
        sums = [total + param.grad for total, param in zip(sums, reference.parameters(), strict=True)]
        reference.zero_grad()
        model.set_requires_gradient_sync(step == 2)
        generation = _native.generation
        step_together(model, "current", step, device)
    assert _native.generation == generation, "Gathering describes no pass anew."
    for param, total in zip(model.parameters(), sums, strict=True):
        assert_close(param.grad, total)


def test_fsdp2_accumulates_microbatches_in_the_product(ranks, device):
    ranks(2)(accumulate_microbatches, device)


def train_flattened(device, use_orig_params):
    for name in ("plain", "delayed"):
        reference, model = stack(device), flattened(stack(device), device, use_orig_params)
        optimizers = [ng.optimizers.FusedSGD(each.parameters(), 2**-10) for each in (model, reference)]
        for step in range(2):
            expected = step_alone(reference, name, step, dist.get_world_size(), device)
            assert_close(step_together(model, name, step, device), expected[dist.get_rank()], name)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_same_scales(model, reference)
        for key, value in model.state_dict().items():
            assert_close(value.float(), reference.state_dict()[key].float(), key)


@pytest.mark.parametrize(("size", "use_orig_params"), [(2, False), (4, True)])
def test_the_first_fsdp_matches_one_process(size, use_orig_params, ranks, device):
    ranks(size)(train_flattened, device, use_orig_params)


def misuse_the_first_fsdp(device):
    with pytest.raises(TypeError, match="fsdp_root is of type Sequential"):
        ng.distributed.prepare_te_modules_for_fsdp(stack(device))
    with keeping_quantized("current"), pytest.raises(NotImplementedError, match=r"LayerNormMLP '0' .* fully_shard"):
        flattened(stack(device), device)
    with pytest.raises(NotImplementedError, match="has fuse_wgrad_accumulation"):
        flattened(stack(device, fuse_wgrad_accumulation=True), device)


def test_the_first_fsdp_refuses_what_it_would_get_wrong(ranks, device):
    ranks(2)(misuse_the_first_fsdp, device)


GATHERED = {name: recipe for name, recipe in RECIPES.items() if recipe} | {
    "runs": Float8BlockScaling(w_block_scaling_dim=1, x_block_scaling_dim=1)
}


def gather_codes(device, rows):
    """The weight is built on the meta device, and gathered in BF16 from FP32 shards."""
    values = noise((rows, 160), 3, device) * torch.logspace(-2, 2, rows, device=device)[:, None]
    for name, recipe in GATHERED.items():
        with ng.quantized_model_init(recipe=recipe):
            reference = ng.Linear(160, rows, bias=False, device=device, params_dtype=torch.bfloat16)
            model = ng.Linear(160, rows, bias=False, device="meta")
        fully_shard(model, mesh=mesh_of(device), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        model.to_empty(device=device)
        for factor in (1, 3):  # The second gather fills the first one's memory.
            reference.load_state_dict({"weight": values * factor})
            model.weight.detach().to_local().copy_(
                (values * factor).split(-(-rows // dist.get_world_size()))[dist.get_rank()]
            )
            model.unshard()
            if name == "nvfp4" and rows % dist.get_world_size():
                assert torch.equal(model.weight, (values * factor).bfloat16())
            else:
                assert type(model.weight) is type(reference.weight)
                torch.testing.assert_close(
                    model.weight._codes._tensors(), reference.weight._codes._tensors(), rtol=0, atol=0
                )
            model.reshard()


@pytest.mark.parametrize(("size", "rows"), [(2, 256), (4, 160), (4, 70)])
def test_gathered_codes_and_scales_have_one_process_bits(size, rows, ranks, device):
    ranks(size)(gather_codes, device, rows)


def count_bytes(device, name, quantized, rows, cols):
    with keeping_quantized(name, quantized):
        model = ng.Linear(cols, rows, bias=False, device=device)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fully_shard(model, mesh=mesh_of(device), mp_policy=policy, reshard_after_forward=True)
    for _ in range(2):
        with Traffic() as traffic:
            with quantizing(name, alone=True):
                output = model(noise((32, cols), 0, device).requires_grad_())
            output.sum().backward()
    return traffic.bytes


@pytest.mark.parametrize(
    ("name", "gathered", "reduced"),
    [
        ("plain", 2, 0),
        ("delayed", 1, 4),
        ("current", 1, 4),
        ("block", 1 + 2 / 128**2, 0),
        ("mxfp8", 1 + 2 / 32, 0),
        ("nvfp4", 1 / 2 + 2 / 16**2, 4),
    ],
)
def test_fsdp2_moves_the_bytes_that_the_docs_give(name, gathered, reduced, ranks, device):
    elements, size = 256 * 128, 2
    expected = 2 * gathered * elements / size + reduced + 4 * elements
    assert ranks(size)(count_bytes, device, name, name != "plain", 256, 128) == [expected] * size


def count_replicas_bytes(device):
    model = replicated(stack(device), device)
    for step in range(3):
        with Traffic() as traffic:
            step_together(model, "delayed", step, device)
    return traffic.bytes, sum(param.nbytes for param in model.parameters())


def test_ddp_moves_the_gradients_and_five_amaxes_a_product(ranks, device):
    for moved, gradients in ranks(2)(count_replicas_bytes, device):
        assert moved == gradients + 4 * (1 + 5 * 3)


def train_offloaded(device):
    offloading = functools.partial(sharded, offload_policy=CPUOffloadPolicy(pin_memory=device != "cpu"))
    with keeping_quantized("current"):
        reference, model = stack(device), offloading(stack(device), device)
    expected = step_alone(reference, "current", 0, 2, device)
    assert_close(step_together(model, "current", 0, device), expected[dist.get_rank()])


def test_offloaded_shards_are_gathered_quantized(ranks, device):
    ranks(2)(train_offloaded, device)


def copy_shards(device):
    with keeping_quantized("current"):
        shard = sharded(stack(device), device)[1].weight._local_tensor
    pickled, copied = pickle.loads(pickle.dumps(shard)), copy.deepcopy(shard)
    assert (type(pickled), type(copied)) == (torch.Tensor, type(shard))
    assert torch.equal(pickled, shard)
    assert torch.equal(copied, shard)


def test_a_quantized_weights_shard_can_be_copied_and_pickled(ranks, device):
    ranks(2)(copy_shards, device)
