"""Delayed scaling on several ranks, against one process that runs all their work."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from data_parallel_harness import wider
from torch.utils.checkpoint import checkpoint

import narrowgauge.torch as ng
from narrowgauge.recipe import CustomRecipe, DelayedScaling
from narrowgauge.torch.distributed import update_gradient_scales
from support.traffic import Traffic

REDUCED = DelayedScaling(amax_history_len=4)
ALONE = DelayedScaling(amax_history_len=4, reduce_amax=False)
# By step and rank, the layers that run: in other orders, on one rank only, late, and none at all.
ROUTES = [[(0, 1), (1, 0), (0,), ()], [(0,), (), (1,), (1,)], [(), (2, 0), (), (2,)], [(2, 1, 0), (0,), (), ()]]


def layers(device):
    torch.manual_seed(1)
    kinds = ng.Linear, ng.Linear, ng.LayerNormMLP, ng.Linear
    return torch.nn.ModuleList(kind(16, 16, device=device) for kind in kinds)


def batch(step, rank, device):
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(10 * step + rank)) * (1 + rank + step)
    return x.to(device).requires_grad_()


def loss_of(model, route, x):
    return sum((model[index](x).square().sum() for index in route), x.sum())


def region(model, route, x, recipe, group=None):
    with ng.autocast(recipe=recipe, amax_reduction_group=group):
        return loss_of(model, route, x)


def recomputed(model, route, x, recipe, group=None):
    with ng.autocast(recipe=recipe, amax_reduction_group=group):
        return checkpoint(loss_of, model, route, x, use_reentrant=bool(dist.get_rank() % 2))


def one_process(members, device):
    """The input gradients of each rank by step, and the last state."""
    model, gradients = layers(device), []
    for step, routes in enumerate(ROUTES):
        xs = {rank: batch(step, rank, device) for rank in members}
        with ng.autocast(recipe=ALONE):
            loss = sum(loss_of(model, routes[rank], x) for rank, x in xs.items())
        loss.backward()
        gradients.append({rank: x.grad for rank, x in xs.items()})
    return gradients, model.state_dict()


def assert_same_state(model, expected):
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), rtol=0, atol=0)


def follow_routes(device, how, pairs):
    rank, group = dist.get_rank(), dist.new_subgroups(2)[0] if pairs else None
    gradients, expected = one_process(dist.get_process_group_ranks(group or dist.group.WORLD), device)
    model = layers(device)
    run = torch.compile(region, backend="aot_eager", fullgraph=True) if how == "compiled" else globals()[how]
    for step, routes in enumerate(ROUTES):
        x = batch(step, rank, device)
        run(model, routes[rank], x, REDUCED, group).backward()
        torch.testing.assert_close(x.grad, gradients[step][rank])
    update_gradient_scales(group)
    assert_same_state(model, expected)
    assert not any(key.startswith("3.fp8") for key in expected), "No rank has run it."


@pytest.mark.parametrize(
    ("size", "how", "pairs"),
    [(2, "region", False), (4, "recomputed", False), (4, "region", True), wider(2, "compiled", True)],
)
def test_ranks_that_run_different_layers_have_one_process_scales(size, how, pairs, ranks, device):
    ranks(size)(follow_routes, device, how, pairs)


def count_messages(device):
    model = layers(device)
    for step in range(2):
        with Traffic() as traffic:
            region(model, (dist.get_rank(),), batch(step, 0, device), REDUCED).backward()
    with Traffic() as silence:
        with torch.no_grad():
            region(model, (0,), batch(0, 0, device), REDUCED)
        region(model, (0,), batch(0, 0, device), ALONE).backward()
    return [message.op for message in traffic.messages], silence.messages


def test_a_step_has_one_collective_and_evaluation_none(ranks, device):
    assert ranks(2)(count_messages, device) == [(["allreduce"], [])] * 2


def input_scale(layer):
    return layer.fp8_meta["scaling_fwd"].scale[0].item()


def build_different_modules(device):
    rank = dist.get_rank()
    own = ng.Linear(16, 16, device=device, name=f"expert {rank}")
    extra = [ng.LayerNormMLP(16, 32, device=device) for _ in range(rank)]
    shared = ng.Linear(16, 16, device=device)
    x = torch.full((8, 16), 1.0 + rank, device=device)
    with ng.autocast(recipe=REDUCED):
        for layer in (own, *extra, shared):
            layer(x)
    first = input_scale(own), input_scale(shared)
    late = [copy.deepcopy(shared) for _ in range(rank)]  # Only one rank makes a module, and runs it.
    with ng.autocast(recipe=REDUCED):
        for layer in (*late, shared):
            layer(x * (8 if layer in late else 2))
    return *first, input_scale(shared), *map(input_scale, late)


def test_ranks_may_own_different_modules(ranks, device):
    assert ranks(2)(build_different_modules, device) == [(448, 224, 112), (224, 224, 112, 28)]


def operations(device):
    model = ng.ops.Sequential(ng.ops.BasicLinear(16, 16, device=device))
    with ng.autocast(recipe=REDUCED):
        model(torch.full((8, 16), 1.0 + dist.get_rank(), device=device))
    return input_scale(model[0])


def test_fusible_operations_reduce_too(ranks, device):
    assert ranks(2)(operations, device) == [224] * 2


def replay(device):
    layer, rank = ng.Linear(16, 16, device=device), dist.get_rank()
    x = torch.full((8, 16), 1.0 + rank, device=device, requires_grad=True)
    ng.make_graphed_callables(layer, (x,), enabled=True, recipe=REDUCED, amax_reduction_group=dist.group.WORLD)
    layer(x).backward(x.detach() * 4)
    update_gradient_scales()
    return input_scale(layer), layer.fp8_meta["scaling_bwd"].scale[0].item()


def test_a_graphed_callable_reduces_too(ranks, device):
    assert ranks(2)(replay, device) == [(448 / 2, 57344 / 8)] * 2


def test_the_group_must_be_one():
    with pytest.raises(TypeError, match=r"autocast: amax_reduction_group is 'world'\. Pass a"):
        ng.autocast(amax_reduction_group="world")


def quantize_parts(device):
    x = torch.randn(2, 32, 32, device=device) * torch.tensor([1, 9], device=device).view(2, 1, 1)
    transformed = functools.partial(ng.NVFP4Quantizer, with_rht=True, with_post_rht_amax=True)
    for make in (functools.partial(ng.Float8CurrentScalingQuantizer, torch.float8_e4m3fn), transformed):
        for _ in range(12):  # On a GPU, a pass that repeats would become a CUDA graph, which no collective can join.
            x *= 1.5
            part, whole = make(with_amax_reduction=True)(x[dist.get_rank()]), make()(x.view(64, 32))
        assert torch.equal(part.dequantize(), whole.dequantize().chunk(2)[dist.get_rank()])
        assert torch.equal(part._columnwise_data, whole._columnwise_data.chunk(2, 1)[dist.get_rank()])

    def inputs_alone(role):
        reduces = role == "linear_input"
        return ng.Float8CurrentScalingQuantizer(torch.float8_e4m3fn, with_amax_reduction=True) if reduces else None

    layer = ng.Linear(32, 32, bias=False, init_method=torch.nn.init.eye_, device=device)
    with ng.autocast(recipe=CustomRecipe(qfactory=inputs_alone)):
        y = layer(x[dist.get_rank()])
    scale = 448 / x.abs().max()
    torch.testing.assert_close(y, (x[dist.get_rank()] * scale).to(torch.float8_e4m3fn).float() / scale)


def test_a_quantizer_gives_a_part_the_codes_of_the_whole(ranks, device):
    ranks(2)(quantize_parts, device)


def with_given_amax(device, reads):
    amax, x = torch.tensor([2.0 + 2 * dist.get_rank()], device=device), torch.full((4, 16), 1.0 + dist.get_rank())
    options = {"with_amax_reduction": True, "use_existing_amax": reads, "amax": amax}
    quantized = ng.Float8CurrentScalingQuantizer(torch.float8_e4m3fn, **options)(x.to(device))
    return round(1 / quantized._scale_inv.item()), amax.item()


def test_a_quantizer_reduces_the_amax_that_it_is_given_or_reports(ranks, device):
    assert ranks(2)(with_given_amax, device, True) == [(112, 2), (112, 4)]
    assert ranks(2)(with_given_amax, device, False) == [(224, 2), (224, 2)]
