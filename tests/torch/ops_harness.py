"""Fusible operations in float64, on top of layer_reference.py, and what their tests share."""

import contextlib
import zlib

import torch
from layer_harness import DELAYED, RECIPES, assert_within, exactly, noise, scaling_states, step
from layer_reference import Reference, _Function, activate
from torch.nn import functional

from narrowgauge._plans import Plan
from narrowgauge.recipe import Float8BlockScaling, MXFP8BlockScaling, NVFP4BlockScaling
from narrowgauge.torch import ops

# The reference has no noise.
EVERY_RECIPE = RECIPES | {
    "block": Float8BlockScaling(),
    "mxfp8": MXFP8BlockScaling(),
    "nvfp4": NVFP4BlockScaling(disable_stochastic_rounding=True),
}


def sequential(*modules, device, dtype=torch.float32):
    """With random parameters that depend on their names alone, and keep activations near 1."""
    model = ops.Sequential(*modules).to(device, dtype)
    for name, parameter in model.named_parameters():
        values = noise(parameter.shape, zlib.crc32(name.encode()))
        if isinstance(model.get_submodule(name.rpartition(".")[0]), ops.BasicLinear):
            parameter.data.copy_(values * parameter.shape[1] ** -0.5)
        else:
            parameter.data += 0.3 * values.to(parameter)
    return model


def hook_all(model):
    for module in model.modules():
        module.register_forward_hook(lambda *_: None)
    return model


class Gain(ops.BasicOperation):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(1.5))

    def op_forward(self, ctx, input_, prev_op_grad_output_quantizer, next_op_input_quantizer):
        if ctx.requires_grad:
            ctx.save_for_backward(input_)
            ctx.axes = tuple(range(input_.ndim))
        return self.gain * input_

    def op_backward(self, ctx, grad_output):
        return self.gain * grad_output, [(ctx.saved_tensors[0] * grad_output).sum(ctx.axes)]


class Swap(ops.BasicOperation):
    num_extra_inputs = num_extra_outputs = 1

    def fuser_forward(self, basic_op_ctxs, input_, *, basic_op_extra_inputs, **_):
        return 2 * basic_op_extra_inputs[0][0], [(3 * input_,)]

    def fuser_backward(self, basic_op_ctxs, grad_output, *, basic_op_grad_extra_outputs):
        return 3 * basic_op_grad_extra_outputs[0][0], [()], [(2 * grad_output,)]


class OpsReference(Reference):
    product = None  # The latest.

    def run(self, model, x, *extra_inputs):
        extra_inputs, extra_outputs = list(extra_inputs), []
        for name, op in model.named_modules():
            if isinstance(op, ops.MakeExtraOutput):
                extra_outputs.append(x := self._stored(x))
            elif isinstance(op, ops.AddExtraInput):
                x = self._stored(x) + extra_inputs.pop(0)
            elif not list(op.children()):
                x = self._apply(op, x, name + ".")
        return self._stored(x), *extra_outputs

    def _apply(self, op, x, owner):
        kind, weight, bias = type(op).__name__, *(self.parameters.get(owner + name) for name in ("weight", "bias"))
        if kind == "BasicLinear":
            self.product = self._product(x, weight, None, owner)
            return self.product
        if kind == "Bias":
            return x + bias
        if kind == "Quantize":
            return self._round_trip(op, x, owner)
        # Under delayed scaling, a product quantizes its incoming gradient without rounding it first.
        x = x if x is self.product else self._stored(x)
        if kind == "LayerNorm":
            return functional.layer_norm(x, weight.shape, weight + op.zero_centered_gamma, bias, op.eps)
        if kind == "RMSNorm":
            return functional.rms_norm(x, weight.shape, weight + op.zero_centered_gamma, op.eps)
        if kind == "L2Normalization":
            return x * (x.square().sum(-1, keepdim=True) + op.eps).rsqrt()
        if kind == "ConstantScale":
            return op.scale * x
        if kind == "Reshape":
            return x.reshape(op.shape)
        if kind == "Dropout":
            return x * self.masks[owner]
        if kind == "ClampedSwiGLU":
            return activate("clamped_swiglu", x, {"limit": op.limit, "alpha": op.alpha})
        if kind in ("Identity", "AllGather", "AllReduce", "ReduceScatter"):
            return x
        return op(x) if kind == "Tanh" else activate(kind.lower(), x, {})

    def _round_trip(self, op, x, owner):
        def rounded(values, role, wanted):
            if not wanted or self.recipe is None:
                return values.clone()
            return self._orientations(values.flatten(0, -2), owner, 0, role)[0][:, : x.shape[-1]].reshape(x.shape)

        def function(x):
            return rounded(x, "input", op.quantize_forward), lambda g: [rounded(g, "gradient", op.quantize_backward)]

        return _Function.apply(function, x)


def run(model, x, *extra_inputs, recipe=None, **keywords):
    """A `step`, which names the extra inputs' gradients. An extra input of None stands for the input itself."""
    named = {f"extra {i}": extra for i, extra in enumerate(extra_inputs)}

    def through(x, **extras):
        return model(x, *(x if extra is None else extra for extra in extras.values()))

    return step(model, x, recipe, through=through, **named, **keywords)


class _Exact(torch.nn.Module):
    """What `run` needs of a model, computed by the reference."""

    def __init__(self, model, dtype, recipe, masks):
        super().__init__()
        leaves = {name: exactly(p.detach()).requires_grad_(p.requires_grad) for name, p in model.named_parameters()}
        scales = {key: scale for key, (scale, _) in scaling_states(model).items()}
        reference = OpsReference({}, leaves, dtype, recipe, scales, masks)
        self.named_parameters = lambda *_, **__: leaves.items()
        self.forward = lambda *tensors: reference.run(model, *tensors)


def check(model, x, *extra_inputs, bound, recipe=None, masks=None, **keywords):
    """Compares a step with the reference. Delayed scaling's first has scales of 1, so it is the second."""
    if recipe is DELAYED:
        run(model, x, *extra_inputs, recipe=recipe, **keywords)
    exact = [None if t is None else exactly(t.detach()).requires_grad_(t.requires_grad) for t in extra_inputs]
    dtype = keywords.get("autocast") or x.dtype
    reference = _Exact(model, dtype, recipe, masks)
    actual = run(model, x, *extra_inputs, recipe=recipe, **keywords)
    gradient = noise(actual["output 0"].shape, 100, dtype)
    expected = run(reference, exactly(x), *exact, gradient=gradient, train_input=keywords.get("train_input", True))
    assert_within(actual, expected, bound)
    return actual


@contextlib.contextmanager
def counting_steps(monkeypatch):
    """The kernels and library calls of each pass that runs."""
    steps, try_run = [], Plan.try_run

    def counting(plan, given):
        if slots := try_run(plan, given):
            steps.append(plan.steps)
        return slots

    with monkeypatch.context() as patch:
        patch.setattr(Plan, "try_run", counting)
        yield steps


def planned_steps(module, x, recipe, monkeypatch, **keywords):
    with counting_steps(monkeypatch) as steps:
        step(module, x, recipe, **keywords)
    return steps
