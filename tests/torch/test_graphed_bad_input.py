"""What a graph cannot stand for is refused by name, and a failed capture leaves nothing behind."""

import pytest
import torch
from graph_harness import DTYPE, add_main_grads, assert_same, batch, graph, square, train
from layer_harness import CURRENT, DELAYED, HIDDEN, SHAPE, build, quantizing

import narrowgauge.torch as ng


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"modules": ()}, ValueError, "modules is empty"),
        ({"modules": (3,)}, TypeError, r"modules\[0\] is 3"),
        ({"sample_args": torch.ones(2)}, TypeError, "sample_args is not a tuple"),
        ({"sample_args": (torch.ones(2),)}, TypeError, "sample_args is not a tuple"),
        ({"sample_args": [(), ()]}, ValueError, "sample_args has 2 samples, but 1 are needed"),
        ({"sample_kwargs": {"a": 1}}, TypeError, "sample_kwargs is not a dict"),
        ({"sample_args": [(torch.ones(2, device="meta"),)]}, ValueError, r"the samples' .* on \['cpu', 'meta'\]"),
        ({"num_warmup_iters": -1}, ValueError, "num_warmup_iters is -1"),
        ({"enabled": (True, False)}, ValueError, r"enabled is \(True, False\), but modules has 1"),
        ({"recipe": "fp8"}, TypeError, "recipe is 'fp8'"),
        ({"fp8_recipe": DELAYED, "recipe": CURRENT}, ValueError, "fp8_recipe is .* one option"),
        ({"amax_reduction_group": "world"}, TypeError, "amax_reduction_group is 'world'"),
        ({"_num_layers_per_chunk": 1}, ValueError, "_num_layers_per_chunk is 1, but _order is None"),
        ({"_order": []}, ValueError, "_order is empty"),
        ({"_order": [1, 0]}, ValueError, r"_order\[1\] is 0\. Count chunks from 1"),
        ({"_order": [1.5]}, ValueError, r"_order\[0\] is 1\.5"),
        ({"_order": [1, -1, -1.25]}, ValueError, r"_order\[2\] is -1\.25"),
        ({"_order": [-1, 1]}, ValueError, r"_order\[0\] is a backward pass of chunk 1, which has no forward"),
        ({"_order": [1, -1.5, -1]}, ValueError, r"_order\[1\] is a weight gradient pass .* no backward"),
        ({"_order": [1, 1, -1]}, ValueError, "_order has 2 microbatches, but 1 backward passes of chunk 1"),
        ({"_order": [1, 2, -2, -1]}, ValueError, "_num_layers_per_chunk is None, but _order has 2 chunks"),
        ({"_order": [1, -1], "_num_layers_per_chunk": [2]}, ValueError, r"_num_layers_per_chunk is \[2\]"),
        ({"_order": [1, 1, -1, -1]}, ValueError, "sample_args has 1 samples, but 2 are needed"),
    ],
)
def test_arguments(options, error, message):
    with pytest.raises(error, match=f"^make_graphed_callables: {message}"):
        ng.make_graphed_callables(**{"modules": (square("cpu"),), "sample_args": [(batch(0, "cpu"),)]} | options)


def test_callables_that_a_graph_would_get_wrong(device):
    linear, x = square(device), batch(0, device)
    with pytest.raises(ValueError, match=r"modules\[1\] is listed twice"):
        graph((linear, linear), [(x,)] * 2)
    with pytest.raises(ValueError, match=r"the sample for y requires a gradient, but no output .* allow_unused_input"):
        graph(lambda x, y: 2 * x, (x, x))
    scale = torch.ones(3, 1, device=device, requires_grad=True)
    with pytest.raises(ValueError, match=r"reads a tensor of shape \[3, 1\] that requires a gradient"):
        graph(lambda x: scale * x, (x,))
    with pytest.raises(NotImplementedError, match="writes values that require a gradient into total"):
        graph(lambda x, total: 2 * total.add_(x), (x, x.detach()))
    for reentrant in (False, True):
        with pytest.raises(NotImplementedError, match=r"a checkpoint in <lambda> recomputes aten\.\w*(drop|bern)"):
            graph(lambda x, r=reentrant: ng.checkpoint(torch.nn.Dropout(), x, use_reentrant=r), (x,))
    linear.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"modules\[0\] has hooks"):
        graph((linear,), [(x,)], _order=[1, -1])


def test_a_call_that_is_unlike_the_sample_changes_nothing(device):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = square(device)

        def forward(self, tokens, shifts, power=1, is_first_microbatch=None):
            return self.linear(tokens**power + shifts[0], is_first_microbatch=is_first_microbatch)

    eager, graphed = Block(), Block()
    x, shifts = batch(0, device), [torch.ones(HIDDEN, dtype=DTYPE, device=device)]
    good = {"shifts": shifts, "power": 2}
    graph(graphed, (x,), DELAYED, sample_kwargs=good, cache_quantized_params=True)
    for args, keywords, error, message in [
        ((x[1:],), {}, ValueError, r"tokens has shape \[15, 3, 64\], but the graph was captured with \[16, 3, 64\]"),
        ((x[:1],), {}, ValueError, r"tokens has shape \[1, 3, 64\]"),
        ((x.float(),), {}, ValueError, "tokens is torch.float32 on .* captured with torch.bfloat16"),
        ((x.to("meta"),), {}, ValueError, "tokens is torch.bfloat16 on meta"),
        ((None,), {}, TypeError, "tokens is of type NoneType"),
        ((x, shifts), {}, TypeError, "it has 2 positional arguments, but was captured with 1"),
        ((x,), {"shifts": [shifts[0][1:]]}, ValueError, r"shifts\[0\] has shape \[63\]"),
        ((x,), {"shifts": shifts * 2}, ValueError, "shifts is a list with 2 values"),
        ((x,), {"shifts": [shifts[0].clone().requires_grad_()]}, ValueError, r"shifts\[0\] requires a gradient"),
        ((x,), {"power": 3}, ValueError, "power is 3, but the graph was captured with 2"),
        ((x,), {"power": shifts[0]}, ValueError, r"power is a tensor of shape \[64\]"),
        ((x,), {"mask": x}, TypeError, "mask is a tensor .* captured without it"),
        ((x,), {"is_first_microbatch": None}, ValueError, "is_first_microbatch is None. .* cache_quantized_params"),
    ]:
        with pytest.raises(error, match=f"^Graphed Block: {message}"), quantizing(DELAYED):
            graphed(*args, **good | {"is_first_microbatch": True} | keywords)
    with pytest.raises(TypeError, match="power is missing"):
        graphed(x, shifts=shifts)
    for recipe, message in ((CURRENT, "under Float8CurrentScaling"), (None, "unquantized")):
        with pytest.raises(ValueError, match=f"it is called {message}.* captured under Delayed"), quantizing(recipe):
            graphed(x, **good, is_first_microbatch=True)
    runs = [train(m, lambda x, m=m, **first: m(x, **good, **first), DELAYED, caching=True) for m in (eager, graphed)]
    assert_same(*runs)


def test_forgetting_enabled_does_not_silently_train_unquantized(device):
    linear = ng.make_graphed_callables(square(device), (batch(0, device),), recipe=DELAYED)
    with pytest.raises(ValueError, match="but was captured unquantized"), quantizing(DELAYED):
        linear(batch(0, device))


def _longer_history(linear):
    with quantizing(ng.recipe.DelayedScaling(amax_history_len=5)):
        linear.init_fp8_metadata()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("weight", lambda linear: setattr(linear.weight, "data", linear.weight.data.clone())),
        ("weight", lambda linear: linear.float()),
        ("bias", lambda linear: setattr(linear, "bias", torch.nn.Parameter(linear.bias.data))),
        ("bias", lambda linear: linear.bias.requires_grad_(False)),
        ("weight.main_grad", add_main_grads),
        (r"fp8_meta\['scaling_...'\].amax_history", _longer_history),
    ],
)
def test_a_tensor_that_is_no_longer_where_the_graph_has_it(name, change, device):
    linear = graph(add_main_grads(square(device, fuse_wgrad_accumulation=True)), (batch(0, device),), DELAYED)
    y = linear(batch(0, device))
    change(linear)
    for call in (y.sum().backward, lambda: linear(batch(0, device))):
        with pytest.raises(RuntimeError, match=f"^Graphed Linear: {name} has been replaced"):
            call()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("0.1", lambda model: model[0].__setitem__(1, torch.nn.Tanh())),
        ("1", lambda model: model.append(torch.nn.Tanh())),
        ("0.1", lambda model: model[0].pop(1)),
    ],
)
def test_a_module_that_has_other_children_than_its_graph(name, change, device):
    model = graph(torch.nn.Sequential(torch.nn.Sequential(square(device), torch.nn.ReLU())), (batch(0, device),))
    change(model)
    with pytest.raises(RuntimeError, match=f"^Graphed Sequential: the module {name} has been replaced, added or"):
        model(batch(0, device))


def test_an_argument_that_is_changed_in_place_is_not_passed_twice(device):
    x = torch.zeros(3, device=device)
    graphed = graph(lambda total, term: total.add_(1) * term, (x, x))
    with pytest.raises(ValueError, match="total is changed in place, and shares its memory with term"):
        graphed(x, x)
    assert not x.any()


def test_a_weight_that_changes_between_forward_and_backward(device):
    mlp = graph(build("LayerNormMLP", device, DTYPE), (batch(0, device),))
    y = mlp(batch(0, device))
    mlp.fc2_weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match=r"^Graphed LayerNormMLP: fc2_weight has been changed in place"):
        y.sum().backward()
    assert mlp.fc1_weight.grad is None


def test_a_backward_pass_whose_saved_tensors_are_gone(device):
    x = batch(0, device)
    first, second = graph((square(device), square(device)), [(x,)] * 2)
    earlier, later = first(x), first(x)
    with pytest.raises(RuntimeError, match=r"^Graphed Linear: what its forward pass saved is gone.* pass _order"):
        earlier.sum().backward()
    with pytest.raises(NotImplementedError, match="create_graph is True"):
        torch.autograd.grad(later.sum(), x, create_graph=True)
    later.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="retain_graph_in_backward=True"):
        later.sum().backward()
    with pytest.raises(RuntimeError, match="out of order"):
        first(second(x)).sum().backward()
    y = first(x)
    first.reset()
    with pytest.raises(RuntimeError, match="or reset"):
        y.sum().backward()


def test_a_graph_without_a_backward_pass_is_not_trained_through(device):
    with torch.no_grad():
        linear = graph(square(device), (batch(0, device),))
    with pytest.raises(RuntimeError, match="gradients are on, but it was captured without them"):
        linear(batch(0, device).detach())


class Failing(torch.nn.Module):
    """It calls `fail(tensor)` in its pass of that number, counting forward and backward ones from 0."""

    def __init__(self, device):
        super().__init__()
        self.mlp = add_main_grads(build("LayerNormMLP", device, DTYPE, fuse_wgrad_accumulation=True))
        self.last = square(device, delay_wgrad_compute=True)
        self.passes, self.failing, self.fail = 0, None, None

    def count(self, tensor):
        self.passes += 1
        if self.passes - 1 == self.failing:
            self.fail(tensor)

    def forward(self, x, is_first_microbatch=None):
        hidden = torch.dropout(self.mlp(x, is_first_microbatch), 0.1, True)
        hidden.register_hook(self.count)
        y = self.last(hidden, is_first_microbatch)
        self.count(y)
        return y


def _raise(_):
    raise ZeroDivisionError


def assert_failure_leaves_no_trace(device, failing, fail, error):
    runs = []
    for fails in (False, True):
        torch.manual_seed(1)
        model = Failing(device)
        parameters, options = list(model.parameters()), {"num_warmup_iters": 1, "cache_quantized_params": True}
        if fails:
            model.failing, model.fail = failing, fail
            with pytest.raises(error):
                graph(model, (batch(9, device),), DELAYED, **options)
            assert "forward" not in vars(model)
            assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
        runs.append(train(model, model, DELAYED, caching=True, after=model.last.backward_dw, steps=1))
        graph(model, (batch(9, device),), DELAYED, **options)
        graphed = train(model, model, DELAYED, caching=True, after=model.backward_dw, steps=1)
        runs[-1] |= {f"graphed {name}": value for name, value in graphed.items()}
    assert_same(*runs)
    assert runs[0]["step 0.0: output"].shape == SHAPE


@pytest.mark.parametrize("failing", [0, 1, 3])
def test_an_exception_in_the_warm_up(failing, device):
    assert_failure_leaves_no_trace(device, failing, _raise, ZeroDivisionError)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("failing", [4, 5], ids=["forward", "backward"])
@pytest.mark.parametrize(
    ("fail", "error"), [(_raise, ZeroDivisionError), (lambda t: t.sum().item(), RuntimeError)], ids=["python", "cuda"]
)
def test_an_exception_in_the_capture(failing, fail, error):
    assert_failure_leaves_no_trace("cuda", failing, fail, error)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
