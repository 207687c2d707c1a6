"""Trains a model for a few steps and records all that can be seen of it, to compare a graphed run with an eager one."""

import torch
from layer_harness import CURRENT, DELAYED, HIDDEN, SHAPE, build, deterministic, noise, quantizing, scaling_states

import narrowgauge.torch as ng
from narrowgauge.recipe import Float8BlockScaling, MXFP8BlockScaling, NVFP4BlockScaling

RECIPES = {
    "plain": None,
    "delayed": DELAYED,
    "current": CURRENT,
    "block": Float8BlockScaling(),
    "mxfp8": MXFP8BlockScaling(),
    "nvfp4": NVFP4BlockScaling(),
}
DTYPE = torch.bfloat16
DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}


def square(device, **options):
    return build("Linear", device, DTYPE, out_features=HIDDEN, **options)


def batch(seed, device, shape=SHAPE, dtype=DTYPE):
    """Each has a size of its own, so that a stale scale shows."""
    return (noise(shape, seed, dtype, device) * (1 + seed % 3)).requires_grad_()


def graph(modules, samples, recipe=None, **options):
    with deterministic():
        return ng.make_graphed_callables(modules, samples, recipe=recipe, **{"enabled": recipe is not None} | options)


def add_main_grads(model):
    """They start with values that a first microbatch overwrites, and that any other adds to."""
    for parameter in model.parameters():
        if parameter.ndim == 2:
            parameter.main_grad = noise(parameter.shape, 7, torch.float32, parameter.device)
    return model


def gradients_of(model):
    """The tensors themselves, not copies: a later replay must leave them alone. Only `main_grad` is the caller's."""
    found = {f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
    mains = {name: p.main_grad.clone() for name, p in model.named_parameters() if hasattr(p, "main_grad")}
    return found | {f"{name}.main_grad": value for name, value in mains.items()}


def state_of(model):
    states = scaling_states(model).items()
    return {f"{prefix}{way} {part}": t for (prefix, way), pair in states for part, t in zip("sh", pair, strict=True)}


@torch.no_grad()
def descend(model):
    for parameter in model.parameters():
        gradient = parameter.grad if parameter.grad is not None else getattr(parameter, "main_grad", None)
        if gradient is not None:
            parameter.sub_(0.02 * gradient.sign().to(parameter.dtype))
    model.zero_grad()


def train(model, run, recipe, *, caching=False, after=None, steps=3, microbatches=2, shape=SHAPE, dtype=DTYPE):
    """`run(x, **keywords)` is the forward pass, and `after()` follows each backward one. It draws no seed itself."""
    device, seen = next(model.parameters()).device, {}
    with deterministic():
        for step in range(steps):
            for index in range(microbatches):
                x = batch(step * microbatches + index, device, shape, dtype)
                with quantizing(recipe):
                    y = run(x, **{"is_first_microbatch": index == 0} if caching else {})
                loss = (y.float() - noise(y.shape, 50 + index, device=device)).square().mean()
                loss.backward()
                if after:
                    after()
                results = {"output": y.detach(), "loss": loss.detach(), "x.grad": x.grad} | state_of(model)
                seen |= {f"step {step}.{index}: {name}": value for name, value in results.items()}
            seen |= {f"step {step}: {name}": value for name, value in gradients_of(model).items()}
            descend(model)
    return seen


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(value.isfinite().all() for value in expected.values())
    differing = [name for name in expected if not torch.equal(actual[name], expected[name])]
    assert not differing, f"{len(differing)} of {len(expected)} differ, first {differing[:6]}"


def assert_trains_alike(make, recipe, *, caching=False, keywords=None, pays=False, options=None, **training):
    """Compares a graphed `make()` with an eager one. Both start from one seed, which comes before the capture."""
    runs, keywords = [], keywords or {}
    for graphed in (False, True):
        torch.manual_seed(1)
        model = make()
        device = next(model.parameters()).device
        if graphed:
            sample = batch(99, device, training.get("shape", SHAPE), training.get("dtype", DTYPE))
            graph(model, (sample,), recipe, sample_kwargs=keywords, cache_quantized_params=caching, **options or {})

        def run(x, model=model, **microbatch):
            return model(x, **keywords, **microbatch)

        def pay(model=model, graphed=graphed):
            for module in [model] if graphed else model.modules():
                getattr(module, "backward_dw", lambda: None)()

        runs.append(train(model, run, recipe, caching=caching, after=pay if pays else None, **training))
        runs[-1]["the next random number"] = torch.rand(1, device=device)
    assert_same(runs[1], runs[0])
