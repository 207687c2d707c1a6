"""The layers under PyTorch's own machinery: autograd, checkpoint, threads and streams."""

import functools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from layer_harness import (
    BATCH,
    CURRENT,
    DELAYED,
    FFN,
    HIDDEN,
    KINDS,
    LENGTH,
    RECIPES,
    SHAPE,
    SIZES,
    Subject,
    assert_same_bits,
    assert_within,
    build,
    deterministic,
    noise,
    quantizing,
    relative_error,
    step,
)
from torch.utils.checkpoint import checkpoint

import narrowgauge.torch as ng


def train(device, recipe, steps=3):
    """The last step of a layer whose every step depends on the one before."""
    layer = build("TransformerLayer", device, torch.bfloat16)
    for seed in range(steps):
        results = step(layer, noise(SHAPE, seed, torch.bfloat16, device), recipe)
        for parameter in layer.parameters():
            parameter.data -= 1e-3 * parameter.grad
    return results | layer.state_dict()


@pytest.mark.parametrize("recipe", RECIPES)
def test_training_repeats_bit_for_bit(recipe, device):
    with deterministic():  # This also fills fresh memory with NaN, so nothing may read what it has not written.
        assert_same_bits(train(device, RECIPES[recipe]), train(device, RECIPES[recipe]))


def test_threads_train_side_by_side_with_recipes_of_their_own(device):
    recipes = [*RECIPES.values(), DELAYED]
    with deterministic():
        with ThreadPoolExecutor(len(recipes)) as pool:
            together = list(pool.map(functools.partial(train, device), recipes))
        for recipe, results in zip(recipes, together, strict=True):
            assert_same_bits(results, train(device, recipe))


def test_autocast_belongs_to_its_thread(device):
    subject = Subject("Linear", device)
    expected, _ = subject.expect(subject.input())
    with quantizing(CURRENT), ThreadPoolExecutor(1) as pool:
        y = pool.submit(subject.module, subject.input()).result()
    assert relative_error(y, expected["output 0"]) < subject.bound(None)


@pytest.mark.gpu
def test_a_side_stream_orders_every_launch():
    layers = [build("TransformerLayer", "cuda", torch.bfloat16) for _ in range(2)]
    x = noise(SHAPE, 1, torch.bfloat16, "cuda")
    with deterministic():
        for layer in layers:  # The first step makes the state, and waits for the device.
            step(layer, x, DELAYED)
        expected = step(layers[0], x, DELAYED) | layers[0].state_dict()
        late, stream = torch.zeros_like(x), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)  # A launch on any other stream would overtake what follows.
            late.copy_(x)
            with quantizing(DELAYED):
                y = layers[1](late.requires_grad_())
            stream.synchronize()
            gradient = noise(SHAPE, 100, torch.bfloat16, "cuda")
            late_gradient = torch.zeros_like(gradient)
            torch.cuda._sleep(200_000_000)
            y.backward(late_gradient.copy_(gradient))
        torch.cuda.synchronize()
    actual = {"output 0": y, "input": late.grad} | layers[1].state_dict()
    assert_same_bits(actual, {name: expected[name] for name in actual})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(kind, reentrant, device):
    subject = Subject(kind, device)
    subject.check(through=functools.partial(checkpoint, subject.module, use_reentrant=reentrant))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_repeats_dropout(reentrant, device):
    layer, results = build("TransformerLayer", device, hidden_dropout=0.25, attention_dropout=0.5), []
    for through in (layer, functools.partial(checkpoint, layer, use_reentrant=reentrant)):
        torch.manual_seed(1)
        results.append(step(layer, noise(SHAPE, 1, device=device), through=through))
    assert_within(*results, 1e-5)


@pytest.mark.parametrize("recipe", RECIPES)
def test_saved_tensors_may_be_offloaded(recipe, device):
    subject = Subject("LayerNormMLP", device)

    def offloaded(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.to("cpu", copy=True), lambda t: t.to(device)):
            return subject.module(x)

    subject.check(RECIPES[recipe], through=offloaded)


@pytest.mark.parametrize("layout", ["sliced", "unaligned"])
def test_a_saved_view_that_comes_back_in_another_layout_is_an_error(layout, device):
    subject = Subject("LayerNormLinear", device)
    wide = subject.input((LENGTH, BATCH, HIDDEN + 16))
    x = wide[..., :HIDDEN] if layout == "sliced" else wide.flatten()[1 : 1 + LENGTH * BATCH * HIDDEN].view(SHAPE)

    def offloaded(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.to("cpu", copy=True), lambda t: t.to(device)):
            return subject.module(x)

    with pytest.raises(ValueError, match=r"LayerNormLinear: .*saved for backward came back with another"):
        step(subject.module, x, through=offloaded)


def test_backward_frees_what_was_saved(device):
    layer, saved = build("TransformerLayer", device).requires_grad_(False), []

    def pack(tensor):
        saved.append(weakref.ref(tensor))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), quantizing(CURRENT):
        y = layer(noise(SHAPE, 1, device=device).requires_grad_() + 1)
    y.backward(torch.ones_like(y))
    assert len(saved) > 2
    assert all(tensor() is None or isinstance(tensor(), torch.nn.Parameter) for tensor in saved)


@pytest.mark.parametrize("kind", KINDS)
def test_a_retained_graph_gives_the_same_gradients_again(kind, device):
    module, x = build(kind, device), noise(SHAPE, 1, device=device).requires_grad_()
    with quantizing(CURRENT), deterministic():
        y = module(x)
        runs = [torch.autograd.grad(y, [x, *module.parameters()], y.detach(), retain_graph=True) for _ in range(2)]
    assert_same_bits(*(dict(enumerate(run)) for run in runs))


@pytest.mark.parametrize("kind", KINDS)
def test_an_output_may_be_changed_in_place(kind, device):
    subject = Subject(kind, device)
    subject.check(through=lambda x: subject.module(x).mul_(2).div_(2))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_weight_changed_before_backward_is_an_error(recipe, device):
    module = build("Linear", device)
    with quantizing(RECIPES[recipe]):
        y = module(noise(SHAPE, 1, device=device).requires_grad_())
    with torch.no_grad():
        module.weight.neg_()
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_split_parameters_train_with_an_optimizer_as_one_linear_does(device):
    ours = build("Linear", device, parameters_split=("a", "b"))
    plain = torch.nn.Linear(HIDDEN, FFN, device=device, dtype=torch.float64)
    plain.load_state_dict(
        {name: torch.cat([getattr(ours, f"{p}_{name}") for p in "ab"]) for name in ("weight", "bias")}
    )
    outputs = []
    for module, dtype in ((ours, torch.float32), (plain, torch.float64)):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.5, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            for seed in (1, 2):
                module(noise(SHAPE, seed, dtype, device)).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 0.1)
            optimizer.step()
        outputs.append(module(noise(SHAPE, 3, dtype, device)))
    assert relative_error(*outputs) < 1e-5


def test_functional_call_uses_the_given_parameters(device):
    subject, other = (
        Subject("TransformerLayer", device),
        ng.TransformerLayer(**SIZES["TransformerLayer"], device="meta"),
    )
    subject.check(through=lambda x: torch.func.functional_call(other, dict(subject.module.named_parameters()), x))
