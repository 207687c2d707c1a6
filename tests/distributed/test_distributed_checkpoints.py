"""Saving on one layout and resuming on another."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from data_parallel_harness import (
    WIDTH,
    assert_close,
    keeping_quantized,
    mesh_of,
    noise,
    quantizing,
    stack,
    stored,
    whole,
    wider,
)
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import narrowgauge.torch as ng
from narrowgauge.torch.distributed import load_checkpoint, save_checkpoint


def build(device, layout, quantized=False):
    with keeping_quantized("delayed", quantized):
        model = stack(device)
    if layout == "sharded":
        model[0] = checkpoint_wrapper(model[0])
        for module in (*model, model):
            fully_shard(module, mesh=mesh_of(device))
    model = DistributedDataParallel(model) if layout == "replicated" else model
    matrices, others = ([param for param in model.parameters() if param.ndim == ndim] for ndim in (2, 1))
    return model, ng.optimizers.FusedAdam([{"params": matrices}, {"params": others, "lr": 0.02}], 0.01)


def train(model, optimizer, steps, device):
    """Every rank has the same data, so that any number of them makes the same steps."""
    for step in steps:
        with quantizing("delayed"):
            output = model(noise((32, WIDTH), step, device) * (4 - step))
        output.backward(noise((32, WIDTH), 10 + step, device) * (4 - step))
        optimizer.step()
        optimizer.zero_grad()
    return output.detach().cpu(), [whole(optimizer.state[param]["exp_avg"]).cpu() for param in model.parameters()]


def begin(device, layout, quantized, folder):
    model, optimizer = build(device, layout, quantized)
    for step in range(2):
        train(model, optimizer, [step], device)
        save_checkpoint(folder, model, optimizer, {"step": step + 1})


def resume(device, layout, quantized, folder):
    model, optimizer = build(device, layout, quantized)
    optimizer.param_groups[1]["lr"] = 1.0
    return train(model, optimizer, range(load_checkpoint(folder, model, optimizer)["step"], 4), device)


def run(ranks, size, function, *arguments):
    return ranks(size)(function, *arguments) if size > 1 else [function(*arguments)]


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        wider((2, "sharded"), (4, "sharded")),
        ((4, "sharded"), (1, "alone")),
        ((1, "alone"), (2, "sharded")),
        ((2, "replicated"), (4, "sharded")),
    ],
    ids=str,
)
def test_a_resumed_run_makes_the_steps_of_an_unbroken_one(first, second, quantized, ranks, device, tmp_path):
    output, moments = train(*build(device, "alone", quantized), range(4), device)
    run(ranks, first[0], begin, device, first[1], quantized, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-2", "latest"]
    for actual, actual_moments in run(ranks, second[0], resume, device, second[1], quantized, tmp_path):
        for ours, theirs in zip((actual, *actual_moments), (output, *moments), strict=True):
            assert_close(ours.to(device), theirs.to(device))


def resume_through_pytorch(device, folder):
    saved, resumed = build(device, "sharded", True), build(device, "sharded", True)
    train(*saved, range(2), device)
    ng.distributed.update_gradient_scales()
    dcp.save(dict(enumerate(get_state_dict(*saved))), checkpoint_id=folder)
    with quantizing("delayed"):
        for module in resumed[0].modules():
            if hasattr(module, "init_fp8_metadata"):
                module.init_fp8_metadata()
    state = {str(index): part for index, part in enumerate(get_state_dict(*resumed))}
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*resumed, model_state_dict=state["0"], optim_state_dict=state["1"])
    torch.testing.assert_close(train(*resumed, range(2, 4), device), train(*saved, range(2, 4), device), rtol=0, atol=0)


def test_pytorchs_own_functions_resume_too(ranks, device, tmp_path):
    ranks(2)(resume_through_pytorch, device, tmp_path)


class Fatal:
    """Kills the rank that writes it, after the entries before it."""

    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


def die_while_saving(device, folder):
    model, optimizer = build(device, "sharded")
    save_checkpoint(folder, model, optimizer, {"step": 0, "fatal": Fatal()})


def test_a_rank_that_is_killed_leaves_the_earlier_checkpoint_whole(ranks, device, tmp_path):
    begin(device, "alone", False, tmp_path)
    with pytest.raises(AssertionError, match="The process died"):
        ranks(2)(die_while_saving, device, tmp_path)
    assert (tmp_path / "checkpoint-3").is_dir()
    expected, _ = train(*build(device, "alone"), range(4), device)
    assert torch.equal(resume(device, "alone", False, tmp_path)[0], expected)
    begin(device, "alone", False, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-5", "latest"]


def load_what_does_not_fit(device, folder):
    model, optimizer = build(device, "alone")
    with pytest.raises(FileNotFoundError, match="holds no whole checkpoint"):
        load_checkpoint(folder, model)
    save_checkpoint(folder, model)
    with pytest.raises(ValueError, match=r"has no optimizer state for 0\.fc1_weight"):
        load_checkpoint(folder, model, optimizer)
    with pytest.raises(ValueError, match="is not the model's"):
        save_checkpoint(folder, stack(device), optimizer)
    with pytest.raises(ValueError, match="on the meta device"):
        load_checkpoint(folder, stack("meta"))
    model[1] = ng.Linear(WIDTH, WIDTH + dist.get_rank(), device=device)  # Only one rank is at fault.
    before = model[1].weight.detach().clone()
    with pytest.raises(ValueError, match=r"1\.weight has shape \[32, 32\] in the checkpoint, and \[33, 32\]"):
        load_checkpoint(folder, model)
    assert torch.equal(model[1].weight, before)


def test_a_fault_is_named_on_every_rank(ranks, device, tmp_path):
    ranks(2)(load_what_does_not_fit, device, tmp_path)


def test_a_truncated_checkpoint_changes_nothing(device, tmp_path):
    begin(device, "alone", False, tmp_path)
    (data,) = tmp_path.glob("checkpoint-2/*.distcp")
    os.truncate(data, data.stat().st_size - 100)
    model, optimizer = build(device, "alone")
    with pytest.raises(RuntimeError, match=r"load_checkpoint: it failed .* Restore it from a copy"):
        load_checkpoint(tmp_path, model, optimizer)
    torch.testing.assert_close(model.state_dict(), stack(device).state_dict(), rtol=0, atol=0)
    assert not optimizer.state


def layers(device, tensor, sharded):
    """Every kind of split: gated halves, stacked and interleaved heads, rows, filters and their buffer."""
    mesh = mesh_of(device, data=dist.get_world_size() // tensor, tensor=tensor) if dist.is_initialized() else None
    shared = {"tp_group": mesh["tensor"].get_group() if tensor > 1 else None, "device": device}
    options = {"hidden_dropout": 0, "attention_dropout": 0, "set_parallel_mode": True, "fuse_qkv_params": True} | shared
    model = torch.nn.Sequential(
        ng.TransformerLayer(64, 32, 8, 4, activation="swiglu", qkv_weight_interleaved=False, **options),
        ng.TransformerLayer(64, 32, 4, **options),
        ng.HyenaLayer(64, 32, "medium", filter_size=8, input_format="sbhd", **shared),
    )
    for module in (*model, model) if sharded else ():
        fully_shard(module, mesh=mesh["data"])
    matrices, others = ([param for param in model.parameters() if (param.ndim == 2) == kind] for kind in (True, False))
    groups = [{"params": matrices}, {"params": others, "use_muon": False, "adam_eps": 1e-2}]
    return model, ng.optimizers.Muon(groups, 1e-3, max_grad_norm=1.0)


def take_steps(device, tensor, sharded, source, target, name):
    model, optimizer = layers(device, tensor, sharded)
    step = load_checkpoint(source, model, optimizer)["step"] if source else 0
    with quantizing(name):
        output = model(noise((8, 2, 64), step, device))
    output.backward(noise((8, 2, 64), 10 + step, device))
    optimizer.step()
    save_checkpoint(target, model, optimizer, {"step": step + 1})
    return output.detach().cpu(), optimizer.grad_norm.cpu()


@pytest.mark.parametrize(
    ("size", "tensor", "sharded", "name"),
    [wider(2, 2, False, "plain"), (4, 4, False, "delayed"), (4, 2, True, "delayed")],
)
def test_layers_with_a_tp_group_load_step_and_save_as_one_process(size, tensor, sharded, name, ranks, device, tmp_path):
    start, alone, together = (tmp_path / folder for folder in ("start", "alone", "together"))
    take_steps(device, 1, False, None, start, name)
    expected = take_steps(device, 1, False, start, alone, name)
    for actual in ranks(size)(take_steps, device, tensor, sharded, start, together, name):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(ours.to(device), theirs.to(device))
    before, expected, actual = map(stored, (start, alone, together))
    assert actual.keys() == expected.keys()
    # Muon's step is rounded to BF16, and magnifies what tensor cores round. A misplaced part would be off by 1.4.
    share = 0.02 if device == "cpu" else 0.5
    for key, value in expected.items():
        change = value / 4 if device == "cuda" and "fp8_meta" in key else value - before[key]
        assert (actual[key] - value).norm() <= share * change.norm() + 1e-6 * value.norm(), key
