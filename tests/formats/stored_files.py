"""Where the stored files lie, and the objects that record.py saves and the tests load them into."""

import contextlib
import gzip
import importlib
from pathlib import Path

import safetensors.torch
import torch

import narrowgauge.torch as ng
from narrowgauge import recipe
from narrowgauge.torch.optimizers import FusedAdam, FusedSGD, Muon

STORED = Path(__file__).with_name("stored")
EXPECTED = "expected.safetensors"
WIDTH = 16

DELAYED = recipe.DelayedScaling(amax_history_len=3, fp8_dpa=True)
RECIPES = {
    "delayed": recipe.DelayedScaling(margin=1, amax_history_len=3, amax_compute_algo="most_recent"),
    "current": recipe.Float8CurrentScaling(fp8_quant_fwd_inp=recipe.QParams(amax_epsilon=0.5)),
    "block": recipe.Float8BlockScaling(fp8_format=recipe.Format.HYBRID),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(disable_stochastic_rounding=True),
}
_SMALL = "--data text --hidden 16 --ffn 16 --context 16 --batch 4 --steps 33 --lr 0.02"
TRAINING_RUNS = {
    "transformer": f"{_SMALL} --layers 1",
    "hyena": f"{_SMALL} --layers 4 --model hyena --experts 2 --optimizer muonclip --recipe current",
}
_MASTERS = {"master_weights": True, "weight_decay": 0.1}
OPTIMIZERS = {  # With the parameter's dtype.
    "adam": (torch.float32, FusedAdam, {"betas": (0.8, 0.9)}),
    "adam_remainders": (torch.bfloat16, FusedAdam, _MASTERS | {"store_param_remainders": True}),
    "adam_scaled": (torch.float16, FusedAdam, _MASTERS | {"exp_avg_dtype": torch.uint8, "capturable": True}),
    "sgd": (torch.float32, FusedSGD, {"momentum": 0.9}),
    "muon": (torch.float32, Muon, {"momentum": 0.8}),
}


def expected(name, device="cpu"):
    """What the objects gave that were saved in that folder, and were never loaded."""
    return safetensors.torch.load_file(STORED / name / EXPECTED, device)


def under(prefix, tensors):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def unpack_run(name, folder):
    """Makes `folder` the working folder of a run that was stopped, which is in "run"."""
    (folder / "run").mkdir(exist_ok=True)
    (folder / "text").write_bytes((STORED / "train-4/text").read_bytes())
    path = folder / "run/checkpoint.safetensors"
    path.write_bytes(gzip.decompress((STORED / f"train-4/{name}.safetensors.gz").read_bytes()))
    return path


def quantizing(chosen):
    return ng.autocast(recipe=chosen) if chosen else contextlib.nullcontext()


def every_module(device):
    """Each kind that has entries in a state dict."""
    quiet = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "device": device}
    fused = {"fuse_qkv_params": True, "activation": "swiglu", "normalization": "RMSNorm", "qk_norm_type": "RMSNorm"}
    operations = ng.ops.LayerNorm(WIDTH, device=device), ng.ops.Linear(WIDTH, WIDTH, device=device), ng.ops.GELU()
    return torch.nn.ModuleDict(
        {
            "linear": ng.Linear(WIDTH, WIDTH, device=device),
            "norm": ng.LayerNorm(WIDTH, zero_centered_gamma=True, device=device),
            "rms_norm": ng.RMSNorm(WIDTH, device=device),
            "split": ng.LayerNormLinear(WIDTH, WIDTH, parameters_split=("a", "b"), device=device),
            "grouped_linear": ng.GroupedLinear(2, WIDTH, WIDTH, device=device),
            "grouped_mlp": ng.GroupedMLP(2, WIDTH, WIDTH, activation="swiglu", device=device),
            "gpt": ng.TransformerLayer(WIDTH, WIDTH, 1, **quiet),
            "llama": ng.TransformerLayer(WIDTH, WIDTH, 2, kv_channels=16, **fused, **quiet),
            "operations": ng.ops.Sequential(*operations),
            **{kind: ng.HyenaLayer(WIDTH, WIDTH, kind, device=device) for kind in ("short", "medium", "long")},
        }
    )


def outputs_of(modules, x):
    return {
        name: module(x.flatten(0, 1), [5, 11]) if name.startswith("grouped") else module(x)
        for name, module in modules.items()
    }


def quantized_linear(chosen, device):
    with ng.quantized_model_init(recipe=chosen):
        return ng.Linear(2 * WIDTH, 2 * WIDTH, bias=False, device=device)


def optimizer_for(name, values, lr):
    dtype, kind, options = OPTIMIZERS[name]
    parameter = torch.nn.Parameter(values.to(dtype, copy=True))
    return parameter, kind([parameter], lr=lr, **options)


def small_training(device, lr):
    model = torch.nn.Sequential(ng.Linear(WIDTH, WIDTH, device=device), ng.RMSNorm(WIDTH, device=device))
    return model, FusedAdam(model.parameters(), lr=lr)


def training_state(model, optimizer):
    states = {
        f"{name}.{kind}": value
        for name, parameter in model.named_parameters()
        for kind, value in optimizer.state[parameter].items()
    }
    group = optimizer.param_groups[0]
    return model.state_dict() | states | {name: torch.tensor(group[name]) for name in ("lr", "step")}


def flax_layer():
    flax = importlib.import_module("narrowgauge.jax.flax")
    return flax.TransformerLayer(WIDTH, WIDTH, 1, enable_relative_embedding=False, mlp_activations=("silu", "linear"))
