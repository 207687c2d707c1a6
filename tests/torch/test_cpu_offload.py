"""Offload frees the device's memory, changes no bit, and leaves alone what a module holds."""

import contextlib
import functools
import gc
import weakref

import pytest
import torch
from layer_harness import BATCH, HEADS, HIDDEN, LENGTH, SHAPE, assert_same_bits, build, deterministic, noise, quantizing
from memory_harness import DELAYED, RECIPES, experts, hyena, plainly, stack, train, transformer

import narrowgauge.torch as ng
from narrowgauge.torch import _offloaded, cpu_offload


@pytest.fixture
def copies(monkeypatch):
    """The address and the size of each storage that is sent to the host. It travels in several pieces."""
    sent, send = [], _offloaded._Range.__init__

    def noting(self, link, storage, begin, end):
        sent.append((storage.data_ptr(), end - begin))
        send(self, link, storage, begin, end)

    monkeypatch.setattr(_offloaded._Range, "__init__", noting)
    monkeypatch.setattr(_offloaded, "_PIECE_BYTES", 8192)
    return sent


def offloading(offloaded, total, through=lambda layer, x, **keywords: layer(x, **keywords), **options):
    context, synchronize = ng.get_cpu_offload_context(True, offloaded, total, **options)

    def run(layers, x, **keywords):
        for layer in layers:
            with context:
                x = through(layer, x, **keywords)
            x = synchronize(x)
        return x

    return run


def sent_away(function, *arguments):
    """Calls it as a layer that is offloaded and released."""
    context, synchronize, controller = ng.get_cpu_offload_context(True, manual_synchronization=True)
    with context:
        result = function(*arguments)
    controller.start_offload_layer(0)
    controller.release_activation_forward_gpu_memory(0)
    return synchronize(result)


def activation(shape, device, dtype=torch.float32):
    return noise(shape, 1, dtype, device).requires_grad_().clone()


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_and_kind_of_layer(recipe, device, copies):
    model = stack(transformer(device), hyena(device), experts(device), transformer(device))
    options = {"caches": True, "order": "forwards first"}
    run = offloading(3, 4, retain_pinned_cpu_buffers=True)
    assert_same_bits(train(model, RECIPES[recipe], run, **options), train(model, RECIPES[recipe], **options))
    assert len(copies) >= 4 * 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_input_is_offloaded(reentrant, device, copies):
    model = stack(*[transformer(device) for _ in range(3)])
    run = offloading(2, 3, functools.partial(ng.checkpoint, use_reentrant=reentrant), double_buffering=True)
    assert_same_bits(train(model, DELAYED, run), train(model, DELAYED))
    assert [size for _, size in copies] == [2 * LENGTH * BATCH * HIDDEN] * 4  # The first layer's is a leaf.


@pytest.mark.parametrize("early", [False, True])
def test_when_layers_leave_and_return(early, device):
    """Of five layers, three stay. Each saves a tensor that nothing else holds."""
    context, synchronize = ng.get_cpu_offload_context(True, 2, 5, double_buffering=early)
    x, storages, held, back = activation((2048,), device), [], [], []
    for _ in range(5):
        with context:
            x = x * 2
            storages.append(weakref.ref(x.untyped_storage()))
            x = x.sin()
        x = synchronize(x)
        held.append([index for index, storage in enumerate(storages) if storage() is not None])
        layers = [context._layers.get(index) for index in range(2)]
        x.grad_fn.register_prehook(lambda _: back.append(is_back()))

    def is_back():
        return [i for i, layer in enumerate(layers) if any(s.range._reloaded is not None for s in layer._living())]

    x.sum().backward()
    assert held == [[0], [0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4]]
    assert back == ([[1], [0, 1], [0, 1], [0, 1], [0]] if early else [[], [1], [0, 1], [0, 1], [0]])


LAYOUTS = ["3hd", "h3d", "hd_2hd", "hd_h2d", "hd_hd_hd"]


@pytest.mark.parametrize("qkv_format", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_attention_layout_travels_once(layout, qkv_format, device, copies):
    tokens = {"sbhd": (LENGTH, BATCH), "bshd": (BATCH, LENGTH), "thd": (LENGTH * BATCH,)}[qkv_format]
    packed = qkv_format == "thd"
    module = ng.DotProductAttention(HEADS, 16, qkv_format=qkv_format, attn_mask_type="padding" if packed else "causal")
    offsets = {"cu_seqlens_q": torch.tensor([0, 10, 48], dtype=torch.int32, device=device)} if packed else {}

    def attend(x):
        heads = []
        for part in layout.split("_"):
            count = 3 if "3" in part else 2 if "2" in part else 1
            axis = -2 if part[1].isdigit() else -3
            heads += torch.stack(x[len(heads) : len(heads) + count].unbind(), axis).unbind(axis)
        return module(*heads, **offsets)

    x, gradients = noise((3, *tokens, HEADS, 16), 1, torch.bfloat16, device).requires_grad_(), []
    with deterministic():
        for out in (sent_away(attend, x), attend(x)):
            gradients += torch.autograd.grad(out.square().sum(), x)
    assert torch.equal(*gradients)
    assert sum(size for _, size in copies) == x.nbytes + out.nbytes


@pytest.mark.parametrize("layout", ["sliced", "unaligned", "expanded"])
def test_a_view_comes_back_with_its_strides_and_alignment(layout, device, copies):
    module, gradients = build("LayerNormLinear", device), []
    for run in (sent_away, lambda function, x: function(x)):
        wide = activation((LENGTH, BATCH, HIDDEN + 16), device)
        views = {"sliced": wide[..., 3 : HIDDEN + 3], "expanded": wide[:, :1, :HIDDEN].expand(SHAPE)}
        x = views.get(layout, wide.flatten()[1 : 1 + LENGTH * BATCH * HIDDEN].view(SHAPE))
        gradients += torch.autograd.grad(run(module, x).square().sum(), wide)
    assert torch.equal(*gradients)
    assert copies


@pytest.mark.parametrize(
    "quantizer",
    [lambda: ng.Float8CurrentScalingQuantizer(torch.float8_e4m3fn), lambda: ng.MXFP8Quantizer(torch.float8_e4m3fn)],
)
def test_a_quantized_tensor_travels_as_codes(quantizer, device, copies):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(quantized := quantizer().quantize(x))
            expected.append((type(quantized), quantized.dequantize()))
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            (quantized,) = ctx.saved_tensors
            assert type(quantized) is expected[0][0]
            return quantized.dequantize()

    x, expected = activation((128, 64), device), []
    assert torch.equal(torch.autograd.grad(sent_away(Scale.apply, x).sum(), x)[0], expected[0][1])
    assert {size for _, size in copies} == {x.numel()}


@pytest.mark.parametrize("weights", ["plain", "frozen", "cached", "quantized"])
def test_what_a_module_holds_stays(weights, device, copies):
    """With a distributed optimizer, the weights are views of one buffer, and their gradients go to another."""
    with ng.quantized_model_init(weights == "quantized", recipe=DELAYED):
        module = ng.GroupedLinear(2, 128, 128, fuse_wgrad_accumulation=True, device=device)
    module.requires_grad_(weights != "frozen")
    buffer, main_grads = noise((2, 128, 128), 2, device=device), torch.zeros(2, 128, 128, device=device)
    for index, weight in enumerate((module.weight0, module.weight1)):
        weight.main_grad = main_grads[index]
        if weights != "quantized":
            weight.data = buffer[index]
    recipe = ng.recipe.DelayedScaling(amax_history_len=1024)
    for first in (True, False) if weights == "cached" else (None,):
        with quantizing(recipe):
            y = sent_away(module, activation((48, 128), device), [20, 28], first)
        assert len(copies) == (0 if weights == "frozen" else 1)  # The input's codes, for the weights' gradients.
        y.sum().backward()
        copies.clear()
    assert main_grads.any() == (weights != "frozen")


def test_a_mark_holds_for_every_view(device, copies):
    x, other = activation((4096,), device), activation((4096,), device)
    ng.mark_not_offload(x[:1], None)
    sent_away(lambda: x[1:].sin().sum() + other.sin().sum())
    assert copies == [(other.data_ptr(), other.nbytes)]


def test_manual_synchronization_in_the_order_of_a_pipeline(device, copies):
    stream = torch.cuda.Stream() if torch.device(device).type == "cuda" else None
    context, synchronize, controller = ng.get_cpu_offload_context(
        True, model_layers=3, manual_synchronization=True, offload_stream=stream
    )
    for step in range(2):
        inputs = [noise((2048,), 3 * step + index, device=device).requires_grad_() for index in range(3)]
        outputs = []
        for index, x in enumerate(inputs):
            with context:
                assert cpu_offload.is_cpu_offload_enabled()
                y = (2 * x).sin()
            outputs.append(synchronize(y))
            if index < 2:
                controller.start_offload_layer(index)
                controller.release_activation_forward_gpu_memory(index)
        controller.start_reload_layer(0)  # And the second is left to backward.
        for x, y in zip(inputs, outputs, strict=True):
            y.sum().backward()
            assert torch.equal(x.grad, 2 * (2 * x).cos())
    assert len(copies) == 4


@pytest.mark.parametrize("retains", [False, True])
def test_retained_buffers_serve_the_next_step(retains, device, monkeypatch):
    taken, take = [], _offloaded.Link.take
    monkeypatch.setattr(_offloaded.Link, "take", lambda *arguments: taken.append(take(*arguments)) or taken[-1])
    run = offloading(1, 2, retain_pinned_cpu_buffers=retains)
    for size in (2048, 2000):
        run([torch.sin, torch.sin], activation((size,), device)).sum().backward()
    assert (taken[0] is taken[1]) == retains
    assert taken[0].is_pinned() == (torch.device(device).type == "cuda")


@pytest.mark.parametrize("moved", [False, True])
def test_a_saved_tensor_that_is_changed_in_place_is_an_error(moved, device):
    def change(x):
        y = x.sin()
        x.detach().zero_()
        return y

    y = sent_away(change, activation((2048 if moved else 2,), device))
    with pytest.raises(RuntimeError, match="was saved for backward, and then changed in place"):
        y.sum().backward()


def test_an_exception_or_an_evaluation_leaves_the_schedule_as_new(device, copies):
    model, run = stack(*[build("LayerNormMLP", device) for _ in range(3)]), offloading(1, 3)
    with pytest.raises(ZeroDivisionError):
        run([torch.sin, lambda x: 1 / 0], activation((2,), device))
    with torch.no_grad():
        run(model, activation(SHAPE, device))
    assert not copies
    assert not (cpu_offload.is_cpu_offload_enabled())
    x = activation(SHAPE, device)
    run(model, x)
    assert x.data_ptr() in dict(copies)


@pytest.mark.parametrize("manual", [False, True])
def test_switched_off(manual):
    context, synchronize, *rest = ng.get_cpu_offload_context(False, 5, 1, manual_synchronization=manual)
    with context:
        assert not cpu_offload.is_cpu_offload_enabled()
    assert (synchronize(context), rest) == (context, [None] * manual)
    with pytest.warns(FutureWarning, match="weights stay on the device"):
        context, _ = ng.get_cpu_offload_context(True, 1, 2, False, True, False)
    assert isinstance(context, contextlib.nullcontext)


def test_misuse():
    for arguments, error, message in (
        ((2, 2), ValueError, "num_layers is 2 and model_layers is 2"),
        ((None, 2), ValueError, "num_layers is None"),
        ((0, 0), ValueError, "model_layers is 0"),
        ((1, 2, False), ValueError, "offload_activations is False"),
        ((1, 2, True, False, False, False, False, 0), TypeError, "offload_stream is 0"),
    ):
        with pytest.raises(error, match=f"^get_cpu_offload_context: {message}"):
            ng.get_cpu_offload_context(True, *arguments)
    with pytest.raises(TypeError, match=r"^mark_not_offload: an argument is of type list"):
        ng.mark_not_offload([])
    context, synchronize, controller = ng.get_cpu_offload_context(True, manual_synchronization=True)
    with pytest.raises(ValueError, match=r"^start_offload_layer: layer_id is 0, but the layers that have run are \[\]"):
        controller.start_offload_layer(0)
    with context:
        with pytest.raises(RuntimeError, match="entered inside another"), context:
            pass
        with pytest.raises(RuntimeError, match="called inside its context"):
            synchronize(None)
    with pytest.raises(RuntimeError, match=r"^start_reload_layer: layer_id is 0, which is not offloaded"):
        controller.start_reload_layer(0)
    with pytest.raises(RuntimeError, match="entered inside a checkpointed function"):
        ng.checkpoint(context(torch.sin), torch.ones(1, requires_grad=True))


@pytest.mark.gpu
@pytest.mark.parametrize("retains", [False, True])
def test_copies_that_are_slower_than_the_layers(retains):
    """Each layer saves 256 MiB, so a missing wait reads or overwrites memory that is still being copied."""
    layers = [lambda x: (x * 1.5).sin()] * 6
    x, run = (
        torch.randn(1 << 26, device="cuda", requires_grad=True),
        offloading(4, 6, retain_pinned_cpu_buffers=retains),
    )
    (expected,) = torch.autograd.grad(plainly(layers, x).sum(), x)
    for _ in range(2):
        gc.collect()  # Or an earlier test's tensors may go during the run.
        before = torch.cuda.memory_allocated()
        y = run(layers, x)
        assert torch.cuda.memory_allocated() - before == 3 * x.nbytes
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected)
        del y


@pytest.mark.gpu
@pytest.mark.parametrize("recomputes", [False, True])
def test_a_captured_step_offloads_at_every_replay(recomputes):
    model = stack(*[build("LayerNormMLP", "cuda", torch.bfloat16) for _ in range(3)])
    run = offloading(2, 3, *[ng.checkpoint] * recomputes, retain_pinned_cpu_buffers=True)
    x = noise(SHAPE, 1, torch.bfloat16, "cuda").requires_grad_()

    def step(run):
        x.grad = None
        model.zero_grad()
        with quantizing(RECIPES["current"]):
            y = run(model, x)
        y.square().sum().backward()
        return x.grad

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(run)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(run)
    for seed in (2, 3):
        x.data.copy_(noise(SHAPE, seed))
        graph.replay()
        assert torch.equal(captured, step(plainly))
