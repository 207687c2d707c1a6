"""Small models, trained by several ranks and by one process on all their data."""

import contextlib
import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh

import narrowgauge.torch as ng
from narrowgauge import recipe as recipes

RECIPES = {
    "plain": None,
    "delayed": recipes.DelayedScaling(amax_history_len=4),
    "current": recipes.Float8CurrentScaling(),
    "block": recipes.Float8BlockScaling(),
    "mxfp8": recipes.MXFP8BlockScaling(),
    "nvfp4": recipes.NVFP4BlockScaling(disable_stochastic_rounding=True, disable_rht=True),
}
WIDTH = 32


def wider(*values):
    """A case that only a machine with a GPU, which has the cores for it, runs."""
    return pytest.param(*values, marks=pytest.mark.gpu)


@functools.cache
def _mend_gloo(dispatch_key):
    """DTensor's all-gather takes a path of gloo's that reads CUDA memory from the host, and crashes."""

    def all_gather(part, size, name):
        everyones = part.new_empty(size * len(part), *part.shape[1:])
        group = dist.distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name
        dist.all_gather_into_tensor(everyones, part.contiguous(), group)
        return everyones

    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor", all_gather, dispatch_key)
    return library


@functools.cache
def mesh_of(device, **sizes):
    """By default, one axis of all ranks."""
    sizes = sizes or {"data": dist.get_world_size()}
    if device == "cuda" and dist.get_backend() == "gloo":
        _mend_gloo("CUDA")
    return init_device_mesh(torch.device(device).type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def quantizing(name, alone=False):
    recipe = RECIPES[name]
    if recipe is None:
        return contextlib.nullcontext()
    return ng.autocast(recipe=dataclasses.replace(recipe, reduce_amax=False) if alone and recipe.delayed() else recipe)


def keeping_quantized(name, enabled=True):
    return ng.quantized_model_init(enabled, RECIPES[name] or RECIPES["current"], preserve_high_precision_init_val=True)


def noise(shape, seed, device, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def whole(tensor):
    tensor = tensor.detach()
    if not hasattr(tensor, "full_tensor"):
        return tensor.dequantize() if isinstance(tensor, ng.QuantizedTensor) else tensor
    return tensor.full_tensor()


def stack(device, **options):
    torch.manual_seed(1)
    mlp = ng.LayerNormMLP(WIDTH, 64, activation="swiglu", device=device, **options)
    return torch.nn.Sequential(mlp, ng.Linear(WIDTH, WIDTH, device=device, **options))


def shares(step, count, device):
    """Each rank's input and output gradient. The ranks' sizes differ, and so would scales that are not reduced."""
    return [
        [noise((32, WIDTH), 100 * step + 2 * rank + i, device) * (1 + rank) for i in (0, 1)] for rank in range(count)
    ]


def step_alone(model, name, step, count, device):
    """Leaves the mean of the ranks' gradients, and returns their outputs."""
    batches = shares(step, count, device)
    with quantizing(name, alone=True):
        outputs = [model(x) for x, _ in batches]
    torch.autograd.backward(outputs, [gradient for _, gradient in batches])
    for param in model.parameters():
        param.grad /= count
    return outputs


def step_together(model, name, step, device):
    x, gradient = shares(step, dist.get_world_size(), device)[dist.get_rank()]
    with quantizing(name):
        output = model(x)
    output.backward(gradient)
    return output


def stored(folder):
    dcp_to_torch_save(next(folder.glob("checkpoint-*")), folder / "whole")
    entries = torch.load(folder / "whole", weights_only=True)
    return {key: value.float() for key, value in entries.items() if isinstance(value, torch.Tensor)}


def assert_close(actual, expected, what=""):
    """Ranks sum in another order than one process does."""
    actual, expected = whole(actual), whole(expected)
    if expected.is_cuda:  # FP8 tensor cores keep about 14 bits of a sum, so a few later codes round the other way.
        assert (actual - expected).norm() <= 0.02 * expected.norm(), what
        return
    bound = 1e-5 * expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=bound, msg=lambda text: f"{what}: {text}")


def assert_same_gradients(model, reference):
    for (name, expected), actual in zip(reference.named_parameters(), model.parameters(), strict=True):
        assert_close(actual.grad, expected.grad, name)


def assert_same_scales(model, reference):
    ng.distributed.update_gradient_scales()
    state = model.state_dict()
    expected = {key: value for key, value in reference.state_dict().items() if "fp8_meta" in key}
    assert expected.keys() == {key for key in state if "fp8_meta" in key}
    for key, value in expected.items():
        assert_close(state[key].float(), value.float(), key)
