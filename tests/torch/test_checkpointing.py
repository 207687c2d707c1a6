"""A checkpointed run, ours or PyTorch's, gives the bits of a plain one: outputs, gradients, scales and later draws."""

import dataclasses
import functools
import gc
import weakref
from contextlib import contextmanager

import pytest
import torch
from layer_harness import HIDDEN, SHAPE, assert_same_bits, build, noise, quantizing
from memory_harness import DELAYED, RECIPES, experts, hyena, plainly, saved_bytes, stack, train, transformer
from torch.distributed import _composable as composable
from torch.utils import checkpoint as torch_checkpoint

import narrowgauge.torch as ng
from narrowgauge.torch import _autocast, _scaling


def pytorchs(reentrant, **options):
    def checkpoint(function, x, **keywords):
        function = functools.partial(function, **keywords)
        return torch_checkpoint.checkpoint(function, x, use_reentrant=reentrant, **options)

    return checkpoint


class ByHand(torch.autograd.Function):
    """As Megatron and DeepSpeed have one of their own."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad(), torch.random.fork_rng([x.device] if x.is_cuda else []):
            y = ctx.function(x)
        y.backward(gradient)
        return None, x.grad


CHECKPOINTS = {
    "ours_reentrant": ng.checkpoint,
    "ours": functools.partial(ng.checkpoint, use_reentrant=False),
    "torch_reentrant": pytorchs(True),
    "torch": pytorchs(False),
}
every_checkpoint = pytest.mark.parametrize("checkpoint", CHECKPOINTS.values(), ids=CHECKPOINTS)
both_of_pytorchs = pytest.mark.parametrize("checkpoint", [pytorchs(True), pytorchs(False)], ids=["reentrant", "not"])


def each_layer(checkpoint):
    return lambda layers, x, **keywords: plainly([functools.partial(checkpoint, one) for one in layers], x, **keywords)


def linears(device, count=2):
    return stack(*[build("Linear", device, out_features=HIDDEN) for _ in range(count)])


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_and_kind_of_layer(recipe, device):
    model = stack(transformer(device), hyena(device), experts(device))
    options = {"caches": True, "order": "forwards first"}
    expected = train(model, RECIPES[recipe], **options)
    for name in CHECKPOINTS if recipe == "delayed" else ("torch_reentrant", "torch"):
        assert_same_bits(train(model, RECIPES[recipe], each_layer(CHECKPOINTS[name]), **options), expected)


@every_checkpoint
@pytest.mark.parametrize("order", ["in turn", "forwards first", "together"])
def test_every_order_of_passes(checkpoint, order, device):
    model = linears(device)
    assert_same_bits(train(model, DELAYED, each_layer(checkpoint), order=order), train(model, DELAYED, order=order))


@every_checkpoint
@pytest.mark.parametrize("outer", [None, RECIPES["current"]])
def test_autocast_inside_the_function(checkpoint, outer, device):
    def quantized(layers, x):
        with quantizing(DELAYED):
            x = layers[0](x)
        with quantizing(DELAYED):  # The same module again, with the scales that the first context has left.
            return layers[1](layers[0](x))

    def run(layers, x):
        return checkpoint(functools.partial(quantized, layers), x)

    model = linears(device)
    model[0].requires_grad_(False)  # A sum of its gradients would depend on the order of the terms.
    assert_same_bits(train(model, outer, run), train(model, outer, quantized))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@every_checkpoint
@pytest.mark.parametrize("inner", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_nested(checkpoint, inner, device):
    def run(layers, x, **keywords):
        return checkpoint(lambda x: layers[2](each_layer(inner)(layers[:2], x, **keywords), **keywords), x)

    model, options = linears(device, 3), {"caches": True, "order": "together"}
    assert_same_bits(train(model, DELAYED, run, **options), train(model, DELAYED, **options))


@pytest.mark.parametrize("checkpoint", [pytorchs(True), pytorchs(False, early_stop=False), ByHand.apply])
def test_dropout_and_the_training_mode_are_the_first_runs(checkpoint, device):
    def run(layers, x):
        y = checkpoint(layers[0].train(), x)
        layers.eval()
        return y

    model = stack(transformer(device))
    assert_same_bits(train(model, DELAYED, run), train(model, DELAYED))


def test_a_checkpoint_that_does_not_rewind_the_generator(device):
    model = stack(transformer(device))
    actual = train(model, DELAYED, each_layer(pytorchs(False, preserve_rng_state=False)), order="together", steps=1)
    expected = train(model, DELAYED, order="together", steps=1)
    assert_same_bits(actual | {"the next draw": expected["the next draw"]}, expected)


def test_selective_checkpointing_and_the_composable_form(device):
    def composed(layers, x):
        if not hasattr(layers, "is_composed"):
            layers.is_composed = composable.checkpoint(layers[0]) is not None
        return plainly(layers, x)

    contexts = functools.partial(torch_checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model = linears(device)
    for run in (composed, each_layer(pytorchs(False, context_fn=contexts))):
        assert_same_bits(train(model, DELAYED, run), train(model, DELAYED))


def test_a_selective_checkpoint_that_keeps_every_result(device):
    keep = torch_checkpoint.CheckpointPolicy.MUST_SAVE
    contexts = functools.partial(torch_checkpoint.create_selective_checkpoint_contexts, lambda *_, **__: keep)
    model, recipe = stack(transformer(device)), RECIPES["delayed_dpa"]
    assert_same_bits(train(model, recipe, each_layer(pytorchs(False, context_fn=contexts))), train(model, recipe))


@both_of_pytorchs
def test_a_layer_that_calls_its_children(checkpoint, device):
    """PyTorch's own dropout follows ours, and so must find the generator where it did."""
    model, recipe = stack(transformer(device), torch.nn.Dropout(0.5)), RECIPES["delayed_dpa"]
    model[0].self_attention.proj.register_forward_hook(lambda *_: None)
    assert_same_bits(train(model, recipe, lambda m, x: checkpoint(lambda x: plainly(m, x), x)), train(model, recipe))


@both_of_pytorchs
@pytest.mark.parametrize("recipe", ["delayed_dpa", "mxfp8"])
def test_what_a_module_decides_from_the_recipe_before_its_pass(checkpoint, recipe, device):
    def run(layers, x):
        padded, counts = layers[1](x.flatten(0, 1), [4, 0, 44])
        heads = ng.GroupedLinear.forward(layers[0], padded, counts).view(-1, 1, 4, 16)
        out = layers[2](heads, heads, heads, fp8_output=recipe.fp8_dpa)
        return out.dequantize() if recipe.fp8_dpa else out

    model, recipe = stack(experts(device), ng.Fp8Padding(3), ng.DotProductAttention(4, 16)), RECIPES[recipe]
    assert_same_bits(train(model, recipe, lambda m, x: checkpoint(lambda x: run(m, x), x)), train(model, recipe, run))


@every_checkpoint
def test_a_retained_graph(checkpoint, device):
    gradients = []
    for through in (checkpoint, lambda module, x: module(x)):
        module, x = build("LayerNormMLP", device), noise(SHAPE, 1, device=device).requires_grad_()
        with quantizing(DELAYED):
            loss = through(module, x).square().sum()
        for _ in range(2):
            loss.backward(retain_graph=True)
        gradients.append({"input": x.grad, "weight": module.fc1_weight.grad})
    assert_same_bits(*gradients)


@both_of_pytorchs
def test_the_largest_scores_are_not_raised_again(checkpoint, device):
    layer = transformer(device)
    largest = ng.track_max_logit(layer)
    y = checkpoint(layer, noise(SHAPE, 1, torch.bfloat16, device).requires_grad_())
    assert largest.isfinite().all()
    largest.fill_(-torch.inf)
    y.sum().backward()
    assert largest.isneginf().all()


@every_checkpoint
def test_only_the_input_is_kept_and_backward_lets_go_of_the_cache(checkpoint, device):
    module, x = build("Linear", device), noise(SHAPE, 1, device=device).requires_grad_()
    with quantizing(DELAYED):
        module(x, is_first_microbatch=True)
        with saved_bytes() as sizes:
            y = checkpoint(module, x, is_first_microbatch=False)
    assert sum(sizes.values()) == x.nbytes
    cache = weakref.ref(module._weight_caches.pop(0))
    y.sum().backward()
    assert cache() is None


@every_checkpoint
def test_a_cache_from_inference_mode_is_filled_again(checkpoint, device):
    module, x = build("Linear", device), noise(SHAPE, 1, device=device).requires_grad_()
    with quantizing(RECIPES["current"]):
        (expected,) = torch.autograd.grad(module(x).sum(), x)
        with torch.inference_mode():
            module(x, is_first_microbatch=True)
        y = checkpoint(module, x, is_first_microbatch=False)
    y.sum().backward()
    assert torch.equal(x.grad, expected)


@every_checkpoint
def test_evaluation_leaves_the_scales_alone(checkpoint, device):
    module = build("Linear", device)
    with torch.no_grad():
        checkpoint(quantizing(DELAYED)(module.__call__), noise(SHAPE, 1, device=device).requires_grad_())
    assert module.fp8_meta["scaling_fwd"].scale.eq(1).all()


@every_checkpoint
@pytest.mark.parametrize("failing_run", [1, 2])
def test_an_exception_leaves_nothing_behind(checkpoint, failing_run, device):
    model, failing, runs = linears(device), linears(device), []
    expected = train(model, DELAYED)

    def fail(x):
        with quantizing(DELAYED):
            x = failing[0](x)
            runs.append(None)
            if len(runs) == failing_run:
                raise ZeroDivisionError
            return x.exp()

    def step():
        with quantizing(DELAYED):
            y = failing[1](checkpoint(fail, noise(SHAPE, 1, device=device).requires_grad_()))
        y.sum().backward()

    with pytest.raises(ZeroDivisionError):
        step()
    assert _autocast.current.mode is _autocast.PLAIN
    assert not (_autocast.current.outer_modes)
    assert not (_autocast.current.forward_states)
    assert_same_bits(train(model, DELAYED, each_layer(checkpoint)), expected)
    if _scaling._backward_runs:
        gc.collect()
    assert not _scaling._backward_runs


@pytest.mark.parametrize("reentrant", [False, True])
def test_training_goes_on_while_the_exception_is_still_held(reentrant, device):
    """As in a handler that retries with a smaller batch."""
    model = linears(device)
    expected = train(model, DELAYED)
    with pytest.raises(ZeroDivisionError) as held:
        ng.checkpoint(lambda x: 1 / 0, noise(SHAPE, 1, device=device).requires_grad_(), use_reentrant=reentrant)
    assert_same_bits(train(model, DELAYED), expected)
    assert held.traceback[-1].name == "<lambda>"


@pytest.mark.parametrize("reentrant", [False, True])
def test_arguments_and_results_of_any_structure(reentrant):
    a, b = (torch.tensor(value, requires_grad=True) for value in (2.0, 3.0))

    def function(pair, *, factor, label, notes):
        notes.append(len(notes))
        return {"product": pair[0] * pair[1] * factor, "label": label}

    result = ng.checkpoint(function, (a, 5), factor=b, label="text", notes=(notes := []), use_reentrant=reentrant)
    result["product"].backward()
    assert (result["product"].item(), result["label"], a.grad.item(), b.grad.item()) == (30, "text", 15, 10)
    assert notes == [0]


def test_a_result_in_a_dataclass_never_loses_its_gradient():
    result, x = dataclasses.make_dataclass("Result", ["loss"]), torch.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match=r"^checkpoint: function returns a Result, whose loss .* use_reentrant=False"):
        ng.checkpoint(lambda x: (x + 1, result(3 * x)), x)
    ng.checkpoint(lambda x: result(3 * x), x, use_reentrant=False).loss.sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_parameters_get_gradients_when_no_input_wants_one():
    linear = ng.Linear(2, 1, device="cpu")
    ng.checkpoint(linear, torch.tensor([[3.0, 4.0]])).sum().backward()
    assert linear.weight.grad.tolist() == [[3, 4]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_run_has_its_context_and_the_first_ones_autocast(reentrant):
    seen = []

    @contextmanager
    def noting(name):
        seen.append((name, _autocast.current.mode.recipe))
        yield

    with quantizing(DELAYED):
        y = ng.checkpoint(
            torch.sin,
            torch.ones(1, requires_grad=True),
            use_reentrant=reentrant,
            context_fn=lambda: (noting("first"), noting("again")),
            distribute_saved_activations=True,
        )
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [("first", DELAYED), ("again", DELAYED), ("again", DELAYED)]


def test_the_determinism_check():
    def run(check):
        dtypes, x = iter([torch.float32, torch.float64]), torch.zeros(2, requires_grad=True)
        y = ng.checkpoint(lambda x: x.to(next(dtypes)).sin(), x, use_reentrant=False, determinism_check=check)
        return torch.autograd.grad(y.sum(), x)[0].tolist()

    assert run("none") == [1, 1]
    with pytest.raises(torch_checkpoint.CheckpointError, match="different metadata"):
        run("default")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"debug": True}, ValueError, "debug is True, but so is use_reentrant"),
        ({"determinism_check": "all"}, ValueError, "determinism_check is 'all'"),
        ({"context_fn": 1}, TypeError, "context_fn is 1"),
        ({"get_rng_state_tracker": 1}, TypeError, "get_rng_state_tracker is 1"),
        ({"distribute_saved_activations": True, "tp_group": 2}, TypeError, "tp_group is of type int"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=f"^checkpoint: {message}"):
        ng.checkpoint(torch.sin, torch.ones(1), **options)
