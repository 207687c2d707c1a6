"""Trains a model for a few steps, and records all that saving memory must leave as it is."""

import contextlib
import copy

import torch
from layer_harness import HIDDEN, SHAPE, build, deterministic, noise, quantizing, scaling_states

import narrowgauge.torch as ng
from narrowgauge import recipe

RECIPES = {
    "plain": None,
    "delayed": recipe.DelayedScaling(amax_history_len=4),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(),
    "delayed_dpa": recipe.DelayedScaling(amax_history_len=4, fp8_dpa=True),
    "delayed_mha": recipe.DelayedScaling(amax_history_len=4, fp8_mha=True),
    "current_mha": recipe.Float8CurrentScaling(fp8_mha=True),
}
DELAYED = RECIPES["delayed"]


class Experts(ng.GroupedLinear):
    def forward(self, x, **keywords):
        return super().forward(x.flatten(0, 1), [20, 0, 28], **keywords).view_as(x)


def transformer(device, dtype=torch.bfloat16, **options):
    return build("TransformerLayer", device, dtype, **{"hidden_dropout": 0.1, "attention_dropout": 0.1} | options)


def hyena(device, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    return ng.HyenaLayer(HIDDEN, 96, "short", input_format="sbhd", device=device, params_dtype=dtype, **options)


def experts(device, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return Experts(3, HIDDEN, HIDDEN, device=device, params_dtype=dtype)


def stack(*layers):
    return torch.nn.ModuleList(layers)


def plainly(layers, x, **keywords):
    for layer in layers:
        x = layer(x, **keywords)
    return x


def train(model, recipe=None, run=plainly, *, caches=False, order="in turn", steps=2, shape=SHAPE):
    """Trains a copy of `model` through `run(model, x)`, on two microbatches a step, which grow so that scales move.

    `order` is that of the passes: "in turn", "forwards first", or "together", with one autocast and one backward.
    """
    model, results = copy.deepcopy(model), {}
    like = next(model.parameters())
    torch.manual_seed(1)

    def forward(step, microbatch):
        x = (noise(shape, 2 * step + microbatch, like.dtype, like.device) * (1 + step + microbatch)).requires_grad_()
        with quantizing(recipe) if recipe else contextlib.nullcontext():
            y = run(model, x, **({"is_first_microbatch": microbatch == 0} if caches else {}))
        results[f"output {step} {microbatch}"] = y.detach()
        x.register_hook(lambda gradient: results.update({f"input {step} {microbatch}": gradient.clone()}))
        return (y * noise(y.shape, 7, y.dtype, y.device)).sum()

    with deterministic():
        for step in range(steps):
            losses = (forward(step, microbatch) for microbatch in range(2))
            if order == "together":
                with quantizing(recipe):
                    losses = [sum(losses)]
            for loss in list(losses) if order == "forwards first" else losses:
                loss.backward()
            for name, parameter in model.named_parameters():
                if parameter.grad is not None:
                    results[f"{name} {step}"], parameter.grad = parameter.grad, None
                    with torch.no_grad():
                        parameter -= 1e-3 * results[f"{name} {step}"].sign()
            for key, (scale, history) in scaling_states(model).items():
                results[f"{key} {step}"] = torch.cat([scale[None], history])
    results["the next draw"] = torch.rand(4, device=like.device)
    assert all(tensor.isfinite().all() for tensor in results.values())
    return results


@contextlib.contextmanager
def saved_bytes(*excluded):
    """Yields a dictionary that fills with the size of each storage that is saved, but for parameters and these."""
    sizes, skipped = {}, {tensor.untyped_storage() for tensor in excluded}

    def pack(tensor):
        if not isinstance(tensor, torch.nn.Parameter) and (storage := tensor.untyped_storage()) not in skipped:
            sizes[storage] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield sizes
