"""A graphed callable gives the bits of an eager one, and its capture leaves no trace."""

import copy
import functools
import pickle

import pytest
import torch
from graph_harness import (
    DROPOUT,
    DTYPE,
    RECIPES,
    add_main_grads,
    assert_same,
    assert_trains_alike,
    batch,
    descend,
    gradients_of,
    graph,
    square,
    state_of,
    train,
)
from layer_harness import (
    BATCH,
    CURRENT,
    DELAYED,
    FFN,
    HEAD_SIZE,
    HIDDEN,
    LENGTH,
    LLAMA,
    SHAPE,
    build,
    noise,
    quantizing,
    relative_error,
)

import narrowgauge.torch as ng
from narrowgauge.recipe import CustomRecipe, DelayedScaling

caching = pytest.mark.parametrize("caching", [False, True], ids=["uncached", "cached"])
ROWS = LENGTH * BATCH


@pytest.mark.parametrize("kind", ["Linear", "LayerNormLinear", "LayerNormMLP", "MultiheadAttention"])
def test_each_module(kind, device):
    assert_trains_alike(lambda: build(kind, device, DTYPE), DELAYED, caching=True)


@caching
@pytest.mark.parametrize("kind", ["short", "medium", "long"])
def test_a_hyena_layer(kind, caching, device):
    def make():
        return ng.HyenaLayer(HIDDEN, FFN, kind, params_dtype=DTYPE, device=device)

    assert_trains_alike(make, DELAYED, caching=caching, steps=2)


@pytest.mark.parametrize(
    ("recipe", "kind", "listed"),
    [(name, "GroupedLinear", False) for name in RECIPES]
    + [("delayed", "GroupedLinear", True), ("delayed", "GroupedMLP", False)],
)
def test_experts(recipe, kind, listed, device):
    def make():
        return getattr(ng, kind)(3, HIDDEN, FFN, params_dtype=DTYPE, device=device)

    counts = [16, 0, ROWS - 16]
    keywords = {"m_splits": counts if listed else torch.tensor(counts, device=device)}
    assert_trains_alike(make, RECIPES[recipe], caching=True, keywords=keywords, shape=(ROWS, HIDDEN), steps=2)


def test_an_expert_that_is_idle_in_the_sample_learns_from_later_rows(device):
    """Scales that stayed as the capture left them would shrink its gradients."""
    runs = []
    for graphed in (False, True):
        torch.manual_seed(1)
        experts = ng.GroupedLinear(3, HIDDEN, FFN, params_dtype=DTYPE, device=device)
        counts = iter(torch.tensor([[8 * i, 8, ROWS - 8 * i - 8] for i in range(5)], device=device))
        sample = batch(9, device, (ROWS, HIDDEN)), next(counts)
        if graphed:
            graph(experts, sample, DELAYED)
        run = functools.partial(lambda x, experts, counts: experts(x, next(counts)), experts=experts, counts=counts)
        runs.append(train(experts, run, DELAYED, shape=(ROWS, HIDDEN), steps=2))
    assert_same(*runs)


def _python_quantizers(role):
    class Halves(ng.Quantizer):
        def quantize_impl(self, tensor):
            return (tensor * 32).round() / 32 if role != "linear_grad_output" else tensor.half().to(tensor.dtype)

    return Halves()


@caching
@pytest.mark.parametrize(
    "recipe",
    [
        DelayedScaling(amax_history_len=4, fp8_dpa=True),
        DelayedScaling(amax_history_len=4, amax_compute_algo=lambda history: history.sum(0)),
        CustomRecipe(_python_quantizers),
    ],
    ids=["attention", "callback", "custom"],
)
def test_other_recipes(recipe, caching, device):
    assert_trains_alike(lambda: build("MultiheadAttention", device, DTYPE), recipe, caching=caching, steps=2)


@pytest.mark.parametrize("recipe", ["delayed", "block"])
def test_weights_that_are_kept_quantized(recipe, device):
    def make():
        with ng.quantized_model_init(recipe=RECIPES[recipe]):
            return ng.LayerNormMLP(HIDDEN, FFN, params_dtype=DTYPE, device=device)

    assert_trains_alike(make, RECIPES[recipe], caching=True, steps=2)


def test_keywords_with_a_length_that_is_no_multiple_of_128(device):
    """Some versions of cuDNN cannot have this backward pass in a graph."""
    angles = ng.RotaryPositionEmbedding(HEAD_SIZE).to(device)(LENGTH)
    keywords = {"rotary_pos_emb": (angles, angles), "self_attn_mask_type": "no_mask", "window_size": (-1, -1)}
    make = functools.partial(build, "TransformerLayer", device, DTYPE, **LLAMA)
    assert_trains_alike(make, DELAYED, keywords=keywords, shape=(BATCH, LENGTH, HIDDEN), steps=2)


def test_new_values_of_a_keyword_are_read(device):
    eager, graphed = (build("MultiheadAttention", device, DTYPE, attn_mask_type="arbitrary") for _ in range(2))
    masks = [(noise((BATCH, 1, LENGTH, LENGTH), seed, device=device) > 1).triu(1) for seed in range(3)]
    graph(graphed, (batch(0, device),), sample_kwargs={"attention_mask": masks[0]})
    for mask in masks[::-1]:
        x = batch(1, device)
        assert torch.equal(graphed(x, attention_mask=mask, rotary_pos_emb=None), eager(x, attention_mask=mask))


@pytest.mark.parametrize("clears", ["never", "to None", "to zero"])
def test_gradients_of_microbatches_add_up(clears, device):
    """If `.grad` stayed the graph's own buffer, the sum would be twice the second."""
    linear = build("Linear", device, in_features=32, out_features=32)
    inputs, upstream = ([noise((8, 32), seed + i, device=device) for i in range(2)] for seed in (0, 2))
    ng.make_graphed_callables(linear, (inputs[0],))
    exact = sum(g.double().T @ x.double() for x, g in zip(inputs, upstream, strict=True))
    for step in range(1, 4):
        for x, g in zip(inputs, upstream, strict=True):
            linear(x).backward(g)
        assert relative_error(linear.weight.grad, exact * (step if clears == "never" else 1)) < 1e-6
        assert relative_error(linear.bias.grad, sum(upstream).sum(0) * (step if clears == "never" else 1)) < 1e-6
        if clears != "never":
            linear.zero_grad(set_to_none=clears == "to None")


@caching
@pytest.mark.parametrize("fuses", [False, True], ids=["grad", "main_grad"])
@pytest.mark.parametrize("delays", [False, True], ids=["at once", "delayed"])
def test_weight_gradients(caching, fuses, delays, device):
    def make():
        mlp = build("LayerNormMLP", device, DTYPE, fuse_wgrad_accumulation=fuses, delay_wgrad_compute=delays)
        return add_main_grads(mlp) if fuses else mlp

    assert_trains_alike(make, DELAYED, caching=caching, pays=delays, steps=2)


def test_a_first_microbatch_overwrites_main_grad_without_caching_too(device):
    eager, graphed = (add_main_grads(square(device, fuse_wgrad_accumulation=True)) for _ in range(2))
    graph(graphed, (batch(9, device),))
    assert_same(train(graphed, graphed, None, caching=True), train(eager, eager, None, caching=True))


def test_delayed_gradients_wait_through_later_replays_and_a_reset(device):
    runs = []
    for graphed in (False, True):
        linear = square(device, delay_wgrad_compute=True)
        if graphed:
            graph(linear, (batch(9, device),))
        for seed in range(3):
            linear(batch(seed, device)).backward(noise(SHAPE, seed, DTYPE, device))
        assert linear.weight.grad is None
        runs.append(seen := {})
        for seed in range(4):
            if graphed and seed == 2:
                linear.reset()
            linear.backward_dw()
            seen[seed] = linear.weight.grad.clone()
    assert_same(*runs)


@pytest.mark.parametrize("zeros", [False, True])
def test_megatron_is_told_of_main_grad_by_each_replay_and_not_by_the_capture(zeros, device):
    linear = add_main_grads(square(device, fuse_wgrad_accumulation=True))
    weight, hooked = linear.weight, []
    weight.grad_added_to_main_grad, weight.zero_out_wgrad = False, zeros
    weight.register_post_accumulate_grad_hook(lambda _: hooked.append(weight.grad_added_to_main_grad))
    graph(linear, (batch(0, device),))
    assert not weight.grad_added_to_main_grad
    for _ in range(2):
        weight.grad_added_to_main_grad, weight.grad = False, None
        linear(batch(1, device)).sum().backward()
        assert weight.grad.shape == weight.shape
        assert not (zeros and weight.grad.any())
    assert hooked == [True, True]


def test_a_capture_in_the_middle_of_a_step_leaves_no_trace(device):
    """By then there are scales, gradients, a cache, an owed gradient and a live autograd graph."""
    runs = []
    for graphed in (False, True):
        torch.manual_seed(1)
        layer = build("LayerNormMLP", device, DTYPE, fuse_wgrad_accumulation=True, delay_wgrad_compute=True)
        add_main_grads(layer)
        with quantizing(DELAYED):
            layer(batch(0, device), is_first_microbatch=True).sum().backward()
            pending = layer(batch(1, device), is_first_microbatch=False)
            if graphed:
                graph(layer, (batch(2, device),), DELAYED, cache_quantized_params=True)
        pending.sum().backward()
        for _ in range(2):
            ng.LayerNormMLP.backward_dw(layer)
        with quantizing(DELAYED):
            y = layer(batch(3, device), is_first_microbatch=False)
        runs.append({"y": y, "random": torch.rand(1, device=device)} | gradients_of(layer) | state_of(layer))
    assert_same(*runs)


def test_a_cache_follows_eager_passes_and_loading(device):
    runs = []
    for graphed in (False, True):
        linear, seen = square(device), {}
        if graphed:
            graph(linear, (batch(9, device),), DELAYED, cache_quantized_params=True)
        for index, event in enumerate(["nothing", "stale", "eager", "stale", "load", "first"]):
            with torch.no_grad():
                linear.weight *= 1.5
            if event == "load":
                linear.load_state_dict(linear.state_dict())
            linear.train(event != "eager")
            with quantizing(DELAYED):
                seen[index] = linear(batch(index, device), is_first_microbatch=event in ("eager", "first"))
        runs.append(seen | state_of(linear))
    assert_same(*runs)


def test_caching_reaches_modules_that_are_not_passed_the_keyword(device):
    eager, graphed = (torch.nn.Sequential(square(device), square(device)) for _ in range(2))
    graph(graphed, (batch(9, device),), DELAYED, cache_quantized_params=True)
    expected = train(eager, lambda x, **first: eager[1](eager[0](x, **first), **first), DELAYED, caching=True)
    assert_same(train(graphed, graphed, DELAYED, caching=True), expected)


def test_a_weight_that_is_computed_is_never_stale(device):
    eager, graphed = (torch.nn.utils.parametrizations.weight_norm(square(device).float()) for _ in range(2))
    graph(graphed, (batch(9, device, dtype=torch.float32),), CURRENT, cache_quantized_params=True)
    assert_same(*(train(each, each, CURRENT, caching=True, dtype=torch.float32) for each in (graphed, eager)))


def test_pytorchs_modules_buffers_and_tied_weights(device):
    def make():
        first, last = square(device), square(device)
        last.weight = first.weight
        norm = torch.nn.BatchNorm1d(BATCH, device=device)
        models.append(torch.nn.Sequential(first, torch.nn.Dropout(0.2), norm, last, torch.nn.Tanh()))
        return models[-1]

    models = []
    assert_trains_alike(make, DELAYED)
    assert_same(*(dict(model.named_buffers()) for model in models))


def test_a_chain_of_fusible_operations(device):
    def make():
        options = {"device": device, "dtype": DTYPE}
        first, last = ng.ops.Linear(HIDDEN, 2 * FFN, **options), ng.ops.Linear(FFN, HIDDEN, **options)
        return ng.ops.Sequential(ng.ops.RMSNorm(HIDDEN, **options), first, ng.ops.SwiGLU(), last, ng.ops.Dropout(0.1))

    assert_trains_alike(make, DELAYED, steps=2)


def test_a_trackers_stream_moves_as_in_eager_mode(device):
    def make():
        trackers.append(tracker := ng.distributed.CudaRNGStatesTracker(device))
        tracker.add("model-parallel-rng", 5)
        options = {"attention_dropout": 0.2, "get_rng_state_tracker": lambda: tracker}
        return build("MultiheadAttention", device, DTYPE, **options)

    trackers = []
    assert_trains_alike(make, None, steps=2)
    assert_same(*(tracker.get_states() for tracker in trackers))


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint_it_warns_and_runs_eagerly(reentrant, device):
    eager, graphed = (build("LayerNormMLP", device, DTYPE) for _ in range(2))
    graph(graphed, (batch(9, device),), DELAYED)
    with pytest.warns(UserWarning, match="Graphed LayerNormMLP: it is called inside a checkpoint"):
        actual = train(graphed, functools.partial(ng.checkpoint, graphed, use_reentrant=reentrant), DELAYED, steps=2)
    assert_same(actual, train(eager, eager, DELAYED, steps=2))


def test_a_parent_calls_a_graphed_child(device):
    """It names every option of the attention, most of them at their defaults."""
    eager, layer = (build("TransformerLayer", device, DTYPE) for _ in range(2))
    eager.self_attention.register_forward_hook(lambda *_: None)  # It too calls its children one by one.
    keywords = {"attn_mask_type": "causal", "window_size": (-1, -1)}
    graph(layer.self_attention, (batch(9, device),), DELAYED, sample_kwargs=keywords, cache_quantized_params=True)
    assert_same(*(train(each, each, DELAYED, caching=True, steps=2) for each in (layer, eager)))


def test_several_callables_each_with_or_without_quantization(device):
    runs = []
    for graphed in (False, True):
        torch.manual_seed(1)
        layers = torch.nn.ModuleList(build("TransformerLayer", device, DTYPE, **DROPOUT) for _ in range(2))
        calls = [layers[0], functools.partial(layers[1], self_attn_mask_type="no_mask")]
        if graphed:
            calls = graph(tuple(calls), [(batch(9, device),)] * 2, DELAYED, enabled=(True, False))
        else:
            calls[1] = ng.autocast(enabled=False)(calls[1])
        runs.append(train(layers, lambda x, calls=calls: calls[1](calls[0](x)), DELAYED, steps=2))
    assert_same(*runs)


@pytest.mark.parametrize("inside", [False, True], ids=["captured", "its own"])
def test_outside_any_autocast_a_call_is_a_region_of_its_own(inside, device):
    eager, linear = square(device), square(device)

    def with_context(x):
        with quantizing(DELAYED):
            return linear(x)

    graphed = graph(with_context, (batch(9, device),)) if inside else graph(linear, (batch(9, device),), DELAYED)
    runs = [{}, {}]
    for seed in range(3):
        with quantizing(DELAYED):
            expected = eager(batch(seed, device))
        for seen, y, module in zip(runs, (graphed(batch(seed, device)), expected), (linear, eager), strict=True):
            y.sum().backward()
            seen |= {(seed, name): value for name, value in ({"y": y} | state_of(module)).items()}
    assert_same(*runs)
    assert torch.equal(linear.weight.grad, eager.weight.grad)


def test_calibration(device):
    eager, graphed = square(device), square(device)
    with torch.no_grad():
        ng.make_graphed_callables(graphed, (batch(9, device),), calibrating=True, recipe=DELAYED)
        for linear in (eager, graphed):
            with ng.autocast(enabled=False, calibrating=True, recipe=DELAYED):
                linear(batch(1, device))
    assert state_of(graphed)["fwd h"][0, 0] == batch(1, "cpu").abs().max()
    assert_same(state_of(graphed), state_of(eager))


@caching
def test_under_pytorchs_autocast(caching, device):
    class Mixed(torch.nn.Sequential):
        def forward(self, x, **microbatch):
            return self[1](self[0](x, **microbatch))

    def make():
        return Mixed(square(device).float(), torch.nn.Linear(HIDDEN, HIDDEN, device=device))

    runs = []
    for graphed in (False, True):
        torch.manual_seed(1)
        model, converting = make(), torch.autocast(device, DTYPE)
        if graphed:
            converting(graph)(model, (batch(9, device),), DELAYED, cache_quantized_params=caching)
        runs.append(train(model, converting(model), DELAYED, caching=caching, steps=2))
    assert_same(*runs)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("captured_inside", [False, True])
def test_without_gradients(context, captured_inside, device):
    eager, graphed = (build("LayerNormMLP", device, DTYPE).eval() for _ in range(2))
    with context() if captured_inside else torch.enable_grad():
        graph(graphed, (batch(9, device),), DELAYED)
    with context(), quantizing(DELAYED):
        runs = [{seed: mlp(batch(seed, device)) for seed in range(3)} | state_of(mlp) for mlp in (eager, graphed)]
    assert_same(*runs)
    assert not runs[1][0].requires_grad


def test_results_of_any_shape_and_arguments_that_change(device):
    linear = square(device, return_bias=True)

    def function(x, unused, totals):
        y, bias = linear(x)
        totals["sum"] += x.detach().sum()
        return {"y": y + bias, "bias": bias, "x": x, "rest": (y.argmax(-1), None, 3)}

    def arguments(seed):
        return batch(seed, device), batch(0, device), {"sum": torch.ones((), device=device)}

    sample = arguments(9)
    graphed = graph(function, sample, allow_unused_input=True)
    runs = []
    for call in (function, graphed):
        linear.zero_grad()
        x, unused, totals = arguments(1)
        result = call(x, unused, totals)
        indices, *constants = result.pop("rest")
        sum(value.sum() for value in result.values()).backward()
        assert (constants, unused.grad, indices.requires_grad) == ([None, 3], None, False)
        runs.append(result | totals | gradients_of(linear) | {"indices": indices, "x.grad": x.grad})
    assert_same(*runs)
    assert sample[2]["sum"] == 1
    assert torch.equal(sample[0], batch(9, device))
    assert sample[0].grad is None


def test_a_residual_that_is_added_to_in_place_keeps_its_gradient(device):
    add = graph(ng.ops.AddExtraInput(in_place=True), (batch(8, device), batch(9, device)))
    x, source = batch(1, device), batch(2, device)
    residual = 2 * source
    add(x, residual).sum().backward()
    assert torch.equal(residual, x + 2 * source)
    assert (x.grad.unique().tolist(), source.grad.unique().tolist()) == ([1], [2])


def test_changing_a_result_in_place_does_not_reach_the_backward_pass(device):
    graphed = graph(torch.exp, (batch(9, device),))
    x = batch(1, device)
    graphed(x).mul_(2).sum().backward()
    assert torch.equal(x.grad, 2 * x.detach().exp())


def test_a_retained_graph_runs_backward_again(device):
    eager, graphed = (build("LayerNormMLP", device, DTYPE) for _ in range(2))
    graph(graphed, (batch(9, device),), retain_graph_in_backward=True)
    runs = []
    for mlp in (eager, graphed):
        y = mlp(x := batch(1, device))
        leaves, upstream = [x, *mlp.parameters()], [noise(SHAPE, seed, DTYPE, device) for seed in range(2)]
        runs.append(dict(enumerate(t for g in upstream for t in torch.autograd.grad(y, leaves, g, retain_graph=True))))
    assert_same(*runs)


def test_the_largest_logits_are_tracked_by_replays_alone(device):
    eager, graphed = (build("MultiheadAttention", device, DTYPE) for _ in range(2))
    tracked = [ng.track_max_logit(each) for each in (eager, graphed)]
    graph(graphed, (batch(2, device),))
    assert tracked[1].isneginf().all()
    for each in (eager, graphed):
        each(batch(0, device))
    assert torch.equal(*tracked)


def test_other_modes_copies_and_a_reset_run_eagerly(device):
    eager, linear = square(device), square(device)
    assert graph(linear, (batch(9, device),)) is linear
    x = batch(1, device, (5, HIDDEN))  # No graph has this shape.
    for other in (copy.deepcopy(linear), pickle.loads(pickle.dumps(linear))):
        other.weight.data *= 2
        assert torch.equal(other(x), torch.func.functional_call(eager, {"weight": 2 * eager.weight}, x))
    assert torch.equal(linear.eval()(x), eager(x))
    with pytest.raises(ValueError, match="has shape"):
        linear.train()(x)
    assert torch.equal(graph(linear, (x,))(x), eager(x))
    linear.reset()
    assert not {"forward", "backward_dw", "reset"} & vars(linear).keys()
    assert torch.equal(linear(batch(1, device)), eager(batch(1, device)))


def test_a_childs_mode_counts_too(device):
    eager, model = (torch.nn.Sequential(square(device), ng.ops.Sequential(ng.ops.Dropout(0.5))) for _ in range(2))
    graph(model, (batch(9, device),))
    model[1].eval()
    assert torch.equal(model(batch(1, device)), eager.eval()(batch(1, device)))


def inspected(call, x, **keywords):
    with ng.debug.inspect():
        return call(x, **keywords)


@pytest.mark.filterwarnings("ignore:.*inside a checkpoint")
@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("around", [inspected, ng.checkpoint, functools.partial(ng.checkpoint, use_reentrant=False)])
def test_an_eager_call_in_place_of_a_replay_has_its_recipe_and_microbatch(around, caching, device):
    """There is no `autocast`, and `Sequential` takes no keyword. Some calls are replays, which share the cache."""
    runs = []
    for interrupted in ((), (1, 2, 4, 5)):
        model = add_main_grads(torch.nn.Sequential(square(device, fuse_wgrad_accumulation=True)))
        graph(model, (batch(9, device),), DELAYED, cache_quantized_params=caching)
        runs.append(seen := {})
        for index in range(6):
            call = functools.partial(around, model) if index in interrupted else model
            y = call(batch(index, device), is_first_microbatch=index % 2 == 0)
            y.backward(y.detach())
            results = {"output": y.detach()} | gradients_of(model) | state_of(model)
            seen |= {(index, name): value.clone() for name, value in results.items()}
            if index % 2:
                descend(model)
    assert_same(*runs)


def test_an_eager_call_in_place_of_a_replay_has_its_dtype(device):
    linear, x = square(device).float(), batch(1, device, dtype=torch.float32)
    with torch.autocast(device, DTYPE):
        expected = linear(x)
        graph(linear, (x,))
    torch.testing.assert_close((linear(x), inspected(linear, x)), (expected, expected), rtol=0, atol=0)


def test_a_callable_that_is_left_unquantized_stays_so_under_a_debugger(device):
    first, second, x = square(device), square(device), batch(1, device)
    graph((first, second), [(batch(9, device),)] * 2, DELAYED, enabled=(True, False))
    with quantizing(DELAYED):
        y = inspected(second, x)
    assert torch.equal(y, square(device)(x))


def test_a_first_microbatch_overwrites_main_grad_after_a_reset(device):
    eager, linear = (add_main_grads(square(device, fuse_wgrad_accumulation=True)) for _ in range(2))
    call = graph(lambda x: linear(x), (batch(9, device),), DELAYED, cache_quantized_params=True)
    call.reset()
    assert_same(train(linear, call, DELAYED, caching=True), train(eager, eager, DELAYED, caching=True))


def test_a_debugger_sees_every_call_and_nothing_of_the_capture(device):
    runs, reports = [], []
    for graphed in (False, True):
        mlp = build("LayerNormMLP", device, DTYPE, delay_wgrad_compute=True)
        with ng.debug.inspect(mlp) as inspector, ng.debug.disable_quantization(mlp):
            if graphed:
                graph(mlp, (batch(8, device),), DELAYED)
            inside = train(mlp, mlp, DELAYED, after=mlp.backward_dw, steps=1)
        reports.append(str(inspector.report()))
        runs.append({("inside", name): value for name, value in inside.items()})
        runs[-1] |= train(mlp, mlp, DELAYED, after=mlp.backward_dw, steps=1)
    assert_same(*runs)
    assert reports[0] == reports[1]
    assert "fc1" in reports[0]


def test_an_export_holds_the_modules_own_pass_and_the_compiler_leaves_the_replay_alone(device):
    eager, x = square(device), batch(1, device)
    linear = graph(square(device), (batch(9, device),))
    assert torch.equal(torch.export.export(linear, (x,)).module()(x), eager(x))
    compiled = torch.compile(lambda x: 2 * linear(x), backend="eager")
    assert torch.equal(compiled(x), 2 * eager(x))
    with pytest.raises(ValueError, match="the graph was captured with"):
        compiled(x[1:])


def test_the_older_names(device):
    eager, graphed = square(device), square(device)
    older = {"fp8_enabled": True, "fp8_calibrating": False, "fp8_recipe": DELAYED, "fp8_weight_caching": True}
    with pytest.warns(DeprecationWarning, match="fp8_.* is now called"):
        ng.make_graphed_callables(graphed, (batch(9, device),), 0, **older)
    assert_same(*(train(each, each, DELAYED, caching=True) for each in (graphed, eager)))


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_replay_runs_none_of_the_callables_code_and_copies_no_result_that_is_let_go():
    linear, calls = square("cuda"), []

    def counted(x):
        calls.append(1)
        return linear(x)

    graphed = graph(counted, (batch(9, "cuda"),))
    calls.clear()
    upstream, allocations = noise(SHAPE, 0, DTYPE, "cuda"), []
    for x in [batch(seed, "cuda") for seed in range(3)]:
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        graphed(x).backward(upstream)
        allocations.append(torch.cuda.memory_stats()["allocation.all.allocated"] - before)
        linear.zero_grad()
        x.grad = None
    assert not calls
    assert allocations == [0, 0, 0]
