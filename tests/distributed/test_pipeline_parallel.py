"""Stages under torch.distributed.pipelining, against one process. Over gloo, its sends take only CPU tensors."""

import pytest
import torch
import torch.distributed as dist
from data_parallel_harness import WIDTH, assert_close, mesh_of, noise, quantizing, wider
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard

import narrowgauge.torch as ng
from support.traffic import Traffic

CPU = torch.device("cpu")
LAYERS, MICROBATCHES, HEADS, LENGTH = 4, 4, 2, 8
PRODUCTS = ng.Linear, ng.LayerNormLinear, ng.LayerNormMLP


class Layers(torch.nn.Module):
    """Some of the model's layers, under the names that they have in it."""

    def __init__(self, numbers, device=CPU, recomputes=False, **options):
        super().__init__()
        options |= {"hidden_dropout": 0, "attention_dropout": 0, "attn_input_format": "bshd", "device": device}
        for number in numbers:
            layer = ng.TransformerLayer(WIDTH, 32, HEADS, layer_number=number + 1, **options)
            self.add_module(str(number), layer)
            for seed, param in enumerate(layer.parameters(), 100 * number):
                param.detach().copy_(noise(param.shape, seed, device) / 4)
        self.angles, self.recomputes = ng.RotaryPositionEmbedding(WIDTH // HEADS)(LENGTH).to(device), recomputes

    def forward(self, x, caches=None, microbatch=None):
        options = {"rotary_pos_emb": self.angles, "inference_params": caches and caches(int(microbatch))}
        for layer in self.children():
            x = ng.checkpoint(layer, x, use_reentrant=False, **options) if self.recomputes else layer(x, **options)
        return x


def loss_of(output, target):
    return (output * target).sum()


def batch(step, replica=0, device=CPU):
    return [noise((MICROBATCHES, LENGTH, WIDTH), 10 * step + 2 * replica + i, device) * (1 + replica) for i in (0, 1)]


def step_alone(model, name, step, replicas, reduces, device):
    """Reduced scales move once a step. Otherwise the gradients' move after each microbatch."""
    pairs = [pair for i in range(replicas) for pair in zip(*(t.split(1) for t in batch(step, i, device)), strict=True)]
    with quantizing(name, alone=True):
        outputs = [model(x) for x, _ in pairs]
    losses = [loss_of(output, target) for output, (_, target) in zip(outputs, pairs, strict=True)]
    for part in [losses] if reduces else losses:
        torch.autograd.backward(part)
    for param in model.parameters():
        param.grad /= len(pairs)
    return torch.cat(outputs).chunk(replicas)


def stages_of(group, per_rank=1, delays=False, fuses=False, device=CPU, **options):
    count = group.size() * per_rank
    for index in range(group.rank(), count, group.size()):
        part = Layers(range(index * LAYERS // count, (index + 1) * LAYERS // count), device, **options)
        owing = [module for module in part.modules() if isinstance(module, PRODUCTS)]
        for module in owing:
            module.delay_wgrad_compute, module.fuse_wgrad_accumulation = delays, fuses
        ng.distributed.accumulate_into_grad(part)

        def weight_gradients(owing=owing):
            return lambda: [module.backward_dw() for module in owing]

        builder = weight_gradients if delays else None
        stage = pipelining.PipelineStage(part, index, count, device, group=group, dw_builder=builder)
        ng.distributed.prepare_pipeline_stage(stage)
        yield stage


def train_twins(kind, name, folder, replicas=1, reduces=True, device=CPU, **options):
    mesh = mesh_of(device.type, data=replicas, pipeline=dist.get_world_size() // replicas)
    replica, reference = mesh["data"].get_local_rank(), Layers(range(LAYERS), device)
    stages = [*stages_of(mesh["pipeline"].get_group(), device=device, **options)]
    if replicas > 1:
        for module in (*stages[0].submod.children(), stages[0].submod):
            fully_shard(module, mesh=mesh["data"])
    model = torch.nn.ModuleDict({key: layer for stage in stages for key, layer in stage.submod.named_children()})
    schedule = getattr(pipelining, kind)(stages if len(stages) > 1 else stages[0], MICROBATCHES, loss_of)
    optimizers = [ng.optimizers.FusedSGD(each.parameters(), 2**-10, max_grad_norm=1.0) for each in (model, reference)]
    for step in range(2):
        expected = step_alone(reference, name, step, replicas, reduces, device)[replica]
        x, target = batch(step, replica, device)
        with quantizing(name, alone=not reduces):
            output = schedule.step(*([x] if stages[0].is_first else []), target=target)
        if stages[-1].is_last:
            assert_close(output, expected, "the output")
        for key, param in model.named_parameters():
            assert_close(param.grad, reference.get_parameter(key).grad, key)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_close(*(optimizer.grad_norm for optimizer in optimizers), "the norm")
    ng.distributed.save_checkpoint(folder, model)
    ng.distributed.load_checkpoint(folder, resumed := Layers(range(LAYERS), device))
    actual, expected = resumed.state_dict(), reference.state_dict()
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert_close(actual[key].float(), value.float(), key)


@pytest.mark.parametrize(
    ("size", "kind", "name", "options"),
    [
        (2, "ScheduleGPipe", "plain", {}),
        (2, "ScheduleGPipe", "delayed", {"reduces": False}),
        (2, "Schedule1F1B", "current", {}),
        (2, "Schedule1F1B", "delayed", {"fuses": True, "recomputes": True}),
        (4, "Schedule1F1B", "delayed", {"recomputes": True}),
        (4, "Schedule1F1B", "delayed", {"replicas": 2}),
        (2, "ScheduleInterleavedZeroBubble", "delayed", {"per_rank": 2, "delays": True}),
    ],
    ids=str,
)
def test_stages_have_the_outputs_gradients_and_scales_of_one_process(size, kind, name, options, ranks, tmp_path):
    ranks(size)(train_twins, kind, name, tmp_path, **options)


@torch.no_grad()
def decode():
    """Each microbatch has a cache. The prompt and later tokens have a schedule each, since a stage has one shape."""
    (first,) = stages_of(dist.group.WORLD)
    later = pipelining.PipelineStage(first.submod.eval(), first.stage_index, first.num_stages, CPU)
    prefill, decoding = (pipelining.ScheduleGPipe(stage, 2) for stage in (first, later))
    caches = [ng.InferenceParams(2, LENGTH, HEADS, WIDTH // HEADS, torch.float32, device=CPU) for _ in range(2)]
    x, outputs = batch(0)[0], []
    for tokens in x.split([5, 1, 1, 1], 1):
        for cache in caches:
            cache.pre_step(dict.fromkeys("ab", tokens.shape[1]))
        schedule, given = decoding if outputs else prefill, [tokens.contiguous()] if first.is_first else []
        outputs.append(schedule.step(*given, caches=caches.__getitem__, microbatch=torch.arange(2)))
    if first.is_last:
        assert_close(torch.cat(outputs, 1), Layers(range(LAYERS))(x))
    return first.is_last


@pytest.mark.parametrize("size", [2, wider(4)])
def test_decoding_with_rope_and_a_cache_matches_one_pass_over_all_tokens(size, ranks):
    assert ranks(size)(decode)[-1]


def count_bytes():
    x, target = batch(0)
    stage = pipelining.PipelineStage(ng.Linear(WIDTH, WIDTH, device=CPU), dist.get_rank(), 4, CPU)
    schedule = pipelining.Schedule1F1B(stage, MICROBATCHES, loss_of)
    for _ in range(2):
        with Traffic() as traffic, quantizing("current"):
            schedule.step(*([x] if stage.is_first else []), target=target)
    return traffic.bytes


def test_the_bytes_of_a_step(ranks):
    activations = 4 * MICROBATCHES * LENGTH * WIDTH
    assert ranks(4)(count_bytes) == [activations, 2 * activations, 2 * activations, activations]


class Casting(torch.nn.Sequential):
    def forward(self, x):
        with quantizing("delayed"):
            return super().forward(x)


def reduce_inside_a_stage():
    """The ranks pass their shapes, and call their stages themselves, so that each meets the error."""
    x = noise((2, WIDTH), 0, CPU)
    stage = pipelining.PipelineStage(Casting(ng.Linear(WIDTH, WIDTH, device=CPU)), 0, 2, CPU, x, x)
    if hasattr(stage, "_inference_mode"):  # In later releases of PyTorch, a schedule sets it.
        stage._inference_mode = pipelining.stage.InferenceMode.STATIC
    stage._prepare_forward_infra(1, (x,))
    with pytest.raises(RuntimeError) as caught:
        stage.forward_one_chunk(0, (x,), {})
    return str(caught.value.__cause__)


def test_a_reduction_that_would_wait_for_ever_is_refused(ranks):
    for rank, message in enumerate(ranks(2)(reduce_inside_a_stage)):
        assert f"it ends inside a pipeline stage, but amax_reduction_group has the ranks [{1 - rank}]" in message


def split_backward():
    (stage,) = stages_of(dist.group.WORLD)
    with pytest.raises(NotImplementedError, match="dw_builder is None, but this schedule puts off the weights'"):
        stage.backward_weight_one_chunk(0)


def test_a_split_backward_pass_needs_a_dw_builder(ranks):
    ranks(2)(split_backward)


def test_only_a_stage_can_be_prepared():
    with pytest.raises(TypeError, match=r"^prepare_pipeline_stage: stage is of type Linear"):
        ng.distributed.prepare_pipeline_stage(ng.Linear(8, 8))
