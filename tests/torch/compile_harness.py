"""Runs a function compiled and eagerly, step by step, on twin models."""

import copy

import torch
from layer_harness import assert_same_bits, assert_within, deterministic, noise, quantizing
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch.utils import _pytree as pytree

from narrowgauge import recipe as recipes

BLOCK_RECIPES = {
    "block": recipes.Float8BlockScaling(),
    "mxfp8": recipes.MXFP8BlockScaling(),
    "nvfp4": recipes.NVFP4BlockScaling(),
}


def call(model, *arguments, **keywords):
    return model(*arguments, **keywords)


def trained(shape, seed, device, dtype=torch.float32):
    return noise(shape, seed, dtype, device).requires_grad_()


def state_of(model):
    """Its parameters, scales and gradients, and whatever else a step leaves in it."""
    found = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        for kind in ("grad", "main_grad"):
            if (gradient := getattr(parameter, kind, None)) is not None:
                found[f"{name}.{kind}"] = gradient.clone()
    return found


def outcome(function, model, arguments, recipe=None, seed=0):
    """Of a forward and a backward pass. Without a `recipe`, no `autocast` is around it."""
    arguments = pytree.tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), arguments)
    torch.manual_seed(seed)
    with quantizing(recipe) if recipe else torch.set_grad_enabled(torch.is_grad_enabled()):
        results = function(model, *arguments)
    outputs = [torch.as_tensor(leaf) for leaf in pytree.tree_leaves(results)]
    if wanted := [output for output in outputs if output.requires_grad]:
        torch.autograd.backward(wanted, [noise(y.shape, 100 + i).to(y) for i, y in enumerate(wanted)])
    found = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    for i, leaf in enumerate(pytree.tree_leaves(arguments)):
        if getattr(leaf, "grad", None) is not None:
            found[f"gradient {i}"] = leaf.grad
    return found | state_of(model)


class Twins:
    """`function(model, *arguments)` as one graph, beside an eager copy of the model."""

    def __init__(self, function=call, model=None, backend="aot_eager", bound=None, twin=None, **options):
        torch.compiler.reset()
        self.function, self.bound = function, bound
        self.model = torch.nn.Module() if model is None else model
        self.twin = copy.deepcopy(self.model) if twin is None else twin
        self._code = function.__code__
        self.compiled = torch.compile(function, backend=backend, **{"fullgraph": True} | options)
        self._steps = 0

    @property
    def compilations(self):
        return len(_debug_get_cache_entry_list(self._code))

    def step(self, *arguments, recipe=None):
        """The same kernels run, so the bits are the same unless the compiler's own kernels are among them."""
        self._steps += 1
        with deterministic():
            actual = outcome(self.compiled, self.model, arguments, recipe, self._steps)
            expected = outcome(self.function, self.twin, arguments, recipe, self._steps)
        self.compare(actual, expected)
        return actual

    def compare(self, actual, expected):
        if self.bound is None:
            assert_same_bits(actual, expected)
        else:
            assert_within(*({name: t.double() for name, t in each.items()} for each in (actual, expected)), self.bound)
