"""Graphs that follow a pipeline's order, with several microbatches under way and their memory shared."""

from collections import Counter

import pytest
import torch
from graph_harness import DTYPE, add_main_grads, assert_same, batch, descend, gradients_of, graph, square, state_of
from layer_harness import DELAYED, HIDDEN, SHAPE, build, deterministic, noise, quantizing

import narrowgauge.torch as ng

ONE_BY_ONE = [1, 1, -1, 1, -1, -1]
INTERLEAVED = [1, 1, 2, 2, 1, -2, 2, -2, -1, -1, -2, -1]
# Weight gradients come as late as another chunk's forward pass, and some never have a place.
DELAYING = [1, 2, 1, -2, 2, -2.5, -1, -2, 1, -1.5, 2, -1, -2.5, -2, -1, -1.5]


def pipeline(order, sizes, layers, calls, pay):
    """Two steps of one rank. Each pass of a chunk gets a new input or gradient, as if from another rank."""
    device, microbatches, seen = next(layers.parameters()).device, order.count(1), {}

    def of(chunk, microbatch):
        first = sum(sizes[: chunk - 1]) * microbatches + microbatch * sizes[chunk - 1]
        return calls[first : first + sizes[chunk - 1]]

    unplaced = [-chunk - 0.5 for chunk in range(1, len(sizes) + 1) for _ in range(microbatches)]
    for entry in order:
        if entry in unplaced:
            unplaced.remove(entry)
    for step in range(2):
        done, passes = Counter(), {}
        for index, entry in enumerate(order + unplaced):
            chunk, microbatch = int(abs(entry)), done[entry]
            done[entry] += 1
            if entry > 0:
                y = x = batch(100 * step + index, device)
                with quantizing(DELAYED):
                    for call in of(chunk, microbatch):
                        y = call(y, is_first_microbatch=microbatch == 0)
                passes[chunk, microbatch] = x, y
            elif entry == -chunk:
                x, y = passes[chunk, microbatch]
                y.backward(noise(SHAPE, index, DTYPE, device))
                seen |= {(step, index, "y"): y.detach(), (step, index, "x.grad"): x.grad}
            elif pay:
                for call in reversed(of(chunk, microbatch)):
                    call.backward_dw()
        seen |= {(step, name): value for name, value in (gradients_of(layers) | state_of(layers)).items()}
        descend(layers)
    return seen


def assert_pipelines_alike(make, order, sizes, listed, pay=False, **options):
    runs = []
    for graphed in (False, True):
        torch.manual_seed(1)
        layers = torch.nn.ModuleList(make() for _ in range(sum(sizes)))
        for index, layer in enumerate(layers):  # They would otherwise be equal.
            next(layer.parameters()).data *= 1 + index / 4
        chunks = [layers[sum(sizes[:chunk]) :][:size] for chunk, size in enumerate(sizes)]
        calls = [layer for chunk in chunks for _ in range(order.count(1)) for layer in chunk]
        if graphed:
            samples = [(batch(9, next(layers.parameters()).device),)] * len(calls)
            options |= {"_order": order, "_num_layers_per_chunk": listed, "cache_quantized_params": True}
            calls = graph(tuple(layers), samples, DELAYED, num_warmup_iters=1, **options)
            assert not any("forward" in vars(layer) for layer in layers)
        with deterministic():
            runs.append(pipeline(order, sizes, layers, calls, pay))
    assert_same(*runs)


reusing = pytest.mark.parametrize("reuses", [False, True], ids=["lent", "reused"])


@reusing
@pytest.mark.parametrize(
    ("order", "sizes", "listed"),
    [(ONE_BY_ONE, [2], None), (INTERLEAVED, [2, 2], 2), (INTERLEAVED, [1, 2], [1, 2]), (INTERLEAVED, [0, 1], [0, 1])],
    ids=["1F1B", "even", "uneven", "empty"],
)
def test_an_order_gives_the_bits_of_eager_mode(order, sizes, listed, reuses, device):
    def make():
        return build("LayerNormMLP", device, DTYPE)

    assert_pipelines_alike(make, order, sizes, listed, _reuse_graph_input_output_buffers=reuses)


def test_layers_with_dropout(device):
    def make():
        return build("TransformerLayer", device, DTYPE, hidden_dropout=0.1, attention_dropout=0.1)

    assert_pipelines_alike(make, INTERLEAVED, [1, 1], None, _reuse_graph_input_output_buffers=True)


@reusing
@pytest.mark.parametrize("fuses", [False, True], ids=["grad", "main_grad"])
def test_delayed_weight_gradients_of_chunks_of_layers(fuses, reuses, device):
    """Each must read what its own microbatch left, however many other graphs have run since."""

    def make():
        mlp = build("LayerNormMLP", device, DTYPE, delay_wgrad_compute=True, fuse_wgrad_accumulation=fuses)
        return add_main_grads(mlp) if fuses else mlp

    assert_pipelines_alike(make, DELAYING, [2, 1], [2, 1], pay=True, _reuse_graph_input_output_buffers=reuses)


def test_with_an_order_a_module_is_called_as_a_whole(device):
    """Megatron's layers choose in `__call__` between being captured and replaying."""

    class Layer(ng.Linear):
        def __call__(self, x):
            return 2 * self.forward(x, is_first_microbatch=False), None

    layer = Layer(HIDDEN, HIDDEN, params_dtype=DTYPE, device=device)
    (graphed,) = graph((layer,), [(batch(9, device),)], DELAYED, _order=[1, -1])
    for seed in range(2):  # Nothing is cached unless that is asked for, whatever the module says.
        layer.weight.data.neg_()
        with torch.no_grad(), quantizing(DELAYED):
            actual = graphed(batch(seed, device), is_first_microbatch=True)
            assert torch.equal(actual[0], 2 * layer.forward(batch(seed, device)))
        assert actual[1] is None


def test_two_captures_in_one_pool_serve_one_after_the_other_and_not_together(device):
    pool = torch.cuda.graph_pool_handle() if device == "cuda" else (0, 1 << 40)
    eager, first, second = (square(device) for _ in range(3))
    for linear in (first, second):
        graph(linear, (batch(9, device),), pool=pool)
    outputs = []
    for linear in (eager, second, first):
        outputs.append(linear(batch(1, device)))
        outputs[-1].sum().backward()
    for linear, y in zip((second, first), outputs[1:], strict=True):
        assert_same({"y": y} | gradients_of(linear), {"y": outputs[0]} | gradients_of(eager))
    with pytest.raises(RuntimeError, match="replayed out of order"):
        second(first(batch(1, device))).sum().backward()


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_with_reuse_more_microbatches_take_no_more_memory_and_reset_frees_it():
    def reserved():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    def taken(microbatches, reuses):
        before = reserved()
        options = {"_order": [1, -1] * microbatches, "_reuse_graph_input_output_buffers": reuses}
        calls = ng.make_graphed_callables((linear,), [(x,)] * microbatches, **options)
        calls[0](x).sum().backward()
        linear.zero_grad()
        x.grad = None
        held = reserved() - before
        for call in calls:
            call.reset()
        assert reserved() - before < x.nbytes
        return held

    linear, x = square("cuda"), torch.randn(1 << 18, HIDDEN, dtype=DTYPE, device="cuda", requires_grad=True)
    linear(x).sum().backward()
    linear.zero_grad()
    x.grad = None
    assert taken(8, True) < taken(2, True) + 2 * x.nbytes < taken(8, False) - 8 * x.nbytes
