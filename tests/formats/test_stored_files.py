"""Files that this release wrote, which every later one must open whole. record.py made them, on a CPU."""

import json
import pickle

import pytest
import record
import safetensors.torch
import stored_files as stored
import torch
from stored_files import DELAYED, RECIPES, STORED, WIDTH, expected, under

import narrowgauge.torch as ng
from narrowgauge import _formats
from narrowgauge._specs import text
from narrowgauge.cli.train import checkpoint
from narrowgauge.cli.train.data import Corpus
from narrowgauge.cli.train.trainer import Trainer


def assert_equal(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0, check_device=False)


def assert_near(actual, wanted, share):
    """Within that share of each tensor's largest value. A weight in the wrong place moves them by about all of it."""
    assert actual.keys() == wanted.keys()
    for name, values in wanted.items():
        bound = share * values.abs().max().item()
        torch.testing.assert_close(actual[name], values, rtol=0, atol=bound, msg=lambda text, n=name: f"{n}: {text}")


# FP32 sums in another order, and a GPU's FP8 sums, which keep about 13 bits.
FP32, FP8 = 2e-3, 1e-2


def test_the_present_version_of_every_format_is_stored():
    formats = [kind for kind in vars(_formats).values() if isinstance(kind, _formats.Format)]
    assert {*map(id, formats)} == {*map(id, record.RECORDERS.values())}
    assert not record.missing()


@pytest.mark.parametrize("name", stored.TRAINING_RUNS)
def test_train_4(name, device, tmp_path):
    path = stored.unpack_run(name, tmp_path)
    saved, corpus = checkpoint.load(path), Corpus.read(tmp_path / "text")
    assert saved.data.sha256 == corpus.tokens.sha256()
    trainer = Trainer(corpus, saved.settings, torch.device(device))
    trainer.restore(saved.tensors)
    assert_equal(trainer.state(), safetensors.torch.load_file(path))
    for _ in range(3):
        trainer.step()
    assert trainer.losses() == pytest.approx(expected("train-4")[name].tolist(), abs=0.1)


def test_modules_1(device):
    state = safetensors.torch.load_file(STORED / "modules-1/every_module.safetensors")
    values, modules = expected("modules-1", device), stored.every_module(device)
    modules.load_state_dict(state)
    assert_equal(dict(modules.state_dict()), state)
    assert_near(stored.outputs_of(modules, values["x"]), under("y.", values), FP32)
    with stored.quantizing(DELAYED):
        assert_near({"y": modules["linear"](values["x"])}, {"y": values["delayed"]}, FP8)

    states = safetensors.torch.load_file(STORED / "modules-1/hyena_states.safetensors", device)
    continued = {
        kind: modules[kind](values["x"], initial_state=tuple(t for _, t in sorted(under(f"{kind}.", states).items())))
        for kind in ("short", "medium", "long")
    }
    assert_near(continued, under("continued.", values), FP32)


@pytest.mark.parametrize("name", RECIPES)
def test_quantized_weights_1(name, device):
    state = under(f"{name}.", safetensors.torch.load_file(STORED / "modules-1/quantized_weights.safetensors"))
    values, linear = expected("modules-1", device), stored.quantized_linear(RECIPES[name], device)
    linear.load_state_dict(state)
    torch.testing.assert_close(dict(linear.state_dict()), state, rtol=1e-6, atol=0, check_device=False)
    with stored.quantizing(RECIPES[name]):
        assert_near({name: linear(values["wide_x"])}, {name: values[f"quantized.{name}"]}, FP8)


def test_served_1(device):
    """Written under Transformer Engine's import path, with an `_extra_state`."""
    values, linear = expected("served-1", device), ng.Linear(WIDTH, WIDTH, device=device)
    linear.load_state_dict(safetensors.torch.load_file(STORED / "served-1/linear.safetensors"))
    assert linear.fp8_meta["recipe"] == DELAYED
    loaded = under("fp8_meta_", linear.state_dict())
    assert loaded.pop("version") == 1
    assert_equal(loaded, under("fp8_meta_", values))
    with stored.quantizing(DELAYED):
        assert_near({"y": linear(values["x"])}, {"y": values["y"]}, FP8)


@pytest.mark.parametrize("name", stored.OPTIMIZERS)
def test_optimizers_1(name, device):
    values = expected("optimizers-1", device)
    saved = torch.load(STORED / "optimizers-1/state_dicts.pt", weights_only=True)[name]
    parameter, optimizer = stored.optimizer_for(name, values[f"before.{name}"], lr=5.0)
    optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=1e-6, atol=0, check_device=False)
    parameter.grad = values["gradient"].to(parameter.dtype)
    optimizer.step()
    # Muon iterates in BF16.
    share = FP8 * 3 if name == "muon" else max(FP32, torch.finfo(parameter.dtype).eps)
    assert_near({name: parameter.detach()}, {name: values[f"after.{name}"]}, share)


def test_distributed_1(device):
    model, optimizer = stored.small_training(device, lr=5.0)
    extra = ng.distributed.load_checkpoint(STORED / "distributed-1/run", model, optimizer)
    assert extra == {"step": 7, "name": "first"}
    assert_equal(dict(stored.training_state(model, optimizer)), expected("distributed-1"))


def test_pickles_1():
    folder, values = STORED / "pickles-1", expected("pickles-1")
    assert pickle.loads((folder / "recipes.pickle").read_bytes()) == RECIPES
    for name, weight in torch.load(folder / "quantized_tensors.pt", weights_only=False).items():
        assert_equal(weight.detach().float(), values[name])
        assert_near({name: weight.detach().quantize_(-values[name]).float()}, {name: -values[name]}, 0.1)
    modules, optimizer = torch.load(folder / "objects.pt", weights_only=False)
    outputs = stored.outputs_of(modules, values["x"])
    assert_near(outputs, under("y.", values), FP32)
    outputs["linear"].sum().backward()
    optimizer.step()
    assert_near({"weight": modules["linear"].weight}, {"weight": values["stepped"]}, FP32)


def test_exported_1():
    call, values = json.loads((STORED / "exported-1/pytorch.json").read_text()), expected("exported-1")
    tensors = [values[f"tensor.{index}"] for index in range(len(values) - 1)]
    y = torch.ops.narrowgauge.run(call["outline"], tensors, call["numbers"], call["sizes"])[0]
    assert_near({"y": y}, {"y": values["y"]}, FP32)


def test_every_description_that_an_export_can_hold_is_listed():
    lines = map(str.split, (STORED / "exported-1/descriptions.txt").read_text().splitlines())
    assert {name: tuple(fields) for name, *fields in lines} == record.descriptions()


def test_every_description_of_exported_1_is_still_read():
    """A program names each by its module, class and fields. So none may move or go, and a new field needs a default."""
    for name, *fields in map(str.split, (STORED / "exported-1/descriptions.txt").read_text().splitlines()):
        values = {field: index for index, field in enumerate(fields)}
        read = text.from_text(json.dumps({"version": 1, "outline": {"": name} | values}))
        assert {field: getattr(read, field) for field in fields} == values
