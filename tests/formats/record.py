"""Writes the stored files of the formats' present versions, where tests/formats/stored lacks them.

    PYTHONPATH=python python tests/formats/record.py

A folder that has been released is never changed or removed. A new version gets a folder beside it.
"""

import contextlib
import gzip
import importlib
import json
import pickle
import pkgutil
import random
import signal
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import stored_files as stored
import torch
from stored_files import DELAYED, RECIPES, WIDTH

import narrowgauge.compat
import narrowgauge.torch as ng
from narrowgauge import _formats, _specs
from narrowgauge.cli import main
from narrowgauge.cli.train.trainer import Trainer


def named(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def randomized(module):
    """Biases and norms too, so that a lost one shows."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(parameter + 0.2 * torch.randn(parameter.shape))
    return module


def run_twice(call, x, recipe=DELAYED):
    """Gives delayed scaling a history."""
    for factor in (3, 1):
        with stored.quantizing(recipe):
            y = call(factor * x)
        y.square().mean().backward()


def train():
    draw, values, step = random.Random(0), {}, Trainer.step
    text = "".join("".join(draw.choices("abcdefghijkl"[: 1 + n % 12], k=32)) for n in range(60))
    Path("text").write_text(text)

    def step_then_stop(trainer):
        step(trainer)
        if trainer.steps_done == 30:
            signal.raise_signal(signal.SIGINT)

    for name, flags in stored.TRAINING_RUNS.items():
        with tempfile.TemporaryDirectory() as out, mock.patch.object(Path, "absolute", lambda path: path):
            assert main(f"train {flags} --device cpu --out {out}/whole".split()) == 0
            values[name] = safetensors.torch.load_file(f"{out}/whole/checkpoint.safetensors")["losses"].clone()
            with mock.patch.object(Trainer, "step", step_then_stop):
                assert main(f"train {flags} --device cpu --out {out}/stopped".split()) == 130
            content = Path(out, "stopped/checkpoint.safetensors").read_bytes()
        Path(f"{name}.safetensors.gz").write_bytes(gzip.compress(content, mtime=0))
    return values


def modules():
    model, x = randomized(stored.every_module("cpu")), torch.randn(4, 4, WIDTH)
    run_twice(lambda x: torch.cat([y.flatten() for y in stored.outputs_of(model, x).values()]), x)
    safetensors.torch.save_file(model.state_dict(), "every_module.safetensors")
    values = {"x": x} | named("y.", stored.outputs_of(model, x))
    with stored.quantizing(DELAYED):
        values["delayed"] = model["linear"](x)

    states = {}
    for kind in ("short", "medium", "long"):
        _, state = model[kind](x, return_state=True)
        states |= {f"{kind}.{index}": tensor.detach().contiguous() for index, tensor in enumerate(state)}
        values[f"continued.{kind}"] = model[kind](torch.cat([x, x], 1))[:, 4:]
    safetensors.torch.save_file(states, "hyena_states.safetensors")

    weights, values["wide_x"] = {}, torch.randn(32, 2 * WIDTH)
    for name, recipe in RECIPES.items():
        run_twice(linear := randomized(stored.quantized_linear(recipe, "cpu")), values["wide_x"], recipe)
        weights |= named(f"{name}.", {key: value.clone() for key, value in linear.state_dict().items()})
        with stored.quantizing(recipe):
            values[f"quantized.{name}"] = linear(values["wide_x"])
    safetensors.torch.save_file(weights, "quantized_weights.safetensors")
    return values


def optimizers():
    values, saved = {"gradient": torch.randn(16, 16)}, {}
    for name in stored.OPTIMIZERS:
        parameter, optimizer = stored.optimizer_for(name, 0.1 * torch.randn(16, 16), lr=0.1)
        for _ in range(3):
            parameter.grad = torch.randn_like(parameter)
            optimizer.step()
        saved[name] = pickle.loads(pickle.dumps(optimizer.state_dict()))
        values[f"before.{name}"] = parameter.detach().clone()
        parameter.grad = values["gradient"].to(parameter.dtype)
        optimizer.step()
        values[f"after.{name}"] = parameter
    torch.save(saved, "state_dicts.pt")
    return values


def distributed():
    model, optimizer = stored.small_training("cpu", lr=0.1)
    run_twice(randomized(model), torch.randn(16, WIDTH))
    optimizer.step()
    ng.distributed.save_checkpoint("run", model, optimizer, {"step": 7, "name": "first"})
    return stored.training_state(model, optimizer)


def pickles():
    Path("recipes.pickle").write_bytes(pickle.dumps(RECIPES, protocol=4))
    weights = {name: randomized(stored.quantized_linear(recipe, "cpu")).weight for name, recipe in RECIPES.items()}
    torch.save(weights, "quantized_tensors.pt")
    x = torch.randn(4, 4, WIDTH)
    model = randomized(stored.every_module("cpu"))
    run_twice(lambda x: torch.cat([y.flatten() for y in stored.outputs_of(model, x).values()]), x)
    optimizer = ng.optimizers.FusedAdam(model["linear"].parameters(), lr=0.1)
    optimizer.step()
    model.zero_grad()
    torch.save((model, optimizer), "objects.pt")
    values = {"x": x} | named("y.", stored.outputs_of(model, x))
    values["y.linear"].sum().backward()
    optimizer.step()
    return values | {"stepped": model["linear"].weight} | {name: weight.float() for name, weight in weights.items()}


def descriptions():
    """The fields of every description, by the name that an exported program has for it."""
    modules = ["_specs", *(f"_specs.{module.name}" for module in pkgutil.iter_modules(_specs.__path__))]
    return {
        f"{module}.{name}": kind._fields
        for module in modules
        for name, kind in vars(importlib.import_module(f"narrowgauge.{module}")).items()
        if isinstance(kind, type) and hasattr(kind, "_fields") and kind.__module__ == f"narrowgauge.{module}"
    }


def exported():
    """The operator's call alone, since the rest of a saved program is in PyTorch's format or JAX's."""
    model, x = randomized(ng.LayerNormMLP(WIDTH, WIDTH, device="cpu")), torch.randn(16, WIDTH)
    program = torch.export.export(model, (x,))
    (call,) = program.graph.find_nodes(op="call_function", target=torch.ops.narrowgauge.run.default)
    given = {f"p_{name}": parameter for name, parameter in model.named_parameters()}
    outline, tensors, numbers, sizes = call.args
    Path("pytorch.json").write_text(json.dumps({"outline": outline, "numbers": numbers, "sizes": sizes}) + "\n")
    lines = (" ".join([name, *fields]) for name, fields in descriptions().items())
    Path("descriptions.txt").write_text("\n".join(lines) + "\n")

    from narrowgauge.jax import _library, dense

    with mock.patch.object(_library, "describe", wraps=_library.describe) as describe:
        dense.dense(np.ones((5, 7), np.float32), np.ones((7, 3), np.float32))
    Path("jax.json").write_text(describe.call_args.args[0] + "\n")
    return {"y": model(x)} | {f"tensor.{index}": given.get(node.name, x) for index, node in enumerate(tensors)}


def flax():
    import flax.linen
    import flax.serialization
    import jax

    import narrowgauge.jax

    layer, draw = stored.flax_layer(), np.random.default_rng(0)
    x = draw.standard_normal((2, 8, WIDTH), np.float32)

    def loss(variables):
        return (layer.apply(variables, x, deterministic=True) ** 2).mean()

    with narrowgauge.jax.autocast(True, RECIPES["delayed"]):
        variables = flax.linen.unbox(layer.init(jax.random.key(0), x, deterministic=True))
        variables["params"] = jax.tree.map(
            lambda value: value + 0.2 * draw.standard_normal(value.shape, np.float32), variables["params"]
        )
        variables["fp8_metas"] = jax.grad(loss)(variables)["fp8_metas"]
        Path("variables.msgpack").write_bytes(flax.serialization.to_bytes(variables))
    y = layer.apply({"params": variables["params"]}, x, deterministic=True)
    return {"x": torch.tensor(x), "y": torch.tensor(np.asarray(y))}


def paddle():
    import paddle

    import narrowgauge.paddle

    narrowgauge.compat.enable()
    import transformer_engine.paddle

    paddle.seed(0)
    x, values = paddle.randn([2, 8, WIDTH]), {}
    layers = {
        "layer": narrowgauge.paddle.TransformerLayer(WIDTH, WIDTH, 1, None, 1e-5, 0.0, 0.0),
        "served": transformer_engine.paddle.Linear(WIDTH, WIDTH),
    }
    for name, layer in layers.items():
        for parameter in layer.parameters():
            parameter.set_value(parameter + 0.2 * paddle.randn(parameter.shape))
        with narrowgauge.paddle.fp8_autocast(True, fp8_recipe=DELAYED):
            y = layer(x)
        y.square().mean().backward()
        paddle.save(layer.state_dict(), f"{name}.pdparams")
        values[f"y.{name}"] = layer(x)
    values |= {"x": x} | {f"scale_{way}": layers["served"].fp8_meta[f"scaling_{way}"].scale for way in ("fwd", "bwd")}
    return {name: torch.tensor(tensor.numpy()) for name, tensor in values.items()}


def served():
    narrowgauge.compat.enable()
    import transformer_engine.pytorch

    linear, x = randomized(transformer_engine.pytorch.Linear(WIDTH, WIDTH, device="cpu")), torch.randn(16, WIDTH)
    run_twice(linear, x)
    safetensors.torch.save_file(linear.state_dict(), "linear.safetensors")
    values = {
        f"fp8_meta_{field}_{way}": getattr(linear.fp8_meta[f"scaling_{way}"], field).clone()
        for field in ("scale", "amax_history")
        for way in ("fwd", "bwd")
    }
    with stored.quantizing(DELAYED):
        return values | {"x": x, "y": linear(x)}


# Each writes into the working folder, and returns the values that its files must give.
RECORDERS = {
    train: _formats.TRAIN_CHECKPOINT,
    modules: _formats.MODULE_STATE,
    optimizers: _formats.OPTIMIZER_STATE,
    distributed: _formats.DISTRIBUTED_CHECKPOINT,
    pickles: _formats.PICKLE,
    exported: _formats.EXPORTED_PASS,
    flax: _formats.MODULE_STATE,
    paddle: _formats.MODULE_STATE,
    served: _formats.MODULE_STATE,
}


def missing():
    folders = {record: stored.STORED / f"{record.__name__}-{kind.version}" for record, kind in RECORDERS.items()}
    return {record: folder for record, folder in folders.items() if not (folder / stored.EXPECTED).exists()}


if __name__ == "__main__":
    for record, folder in missing().items():
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        with contextlib.chdir(folder):
            values = {name: tensor.detach().clone().contiguous() for name, tensor in record().items()}
            safetensors.torch.save_file(values, stored.EXPECTED)
        print("Wrote", folder)
