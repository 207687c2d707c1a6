"""Recompute, offload and CUDA graphs, alone and combined, change no bit of a training run under any recipe.

Compiled runs agree within rounding.
"""

import functools
import itertools

import pytest
import torch
from graph_harness import DROPOUT, DTYPE, RECIPES, assert_same, batch, graph, train
from layer_harness import FFN, HIDDEN, assert_within, build

import narrowgauge.torch as ng

OPTIONS = "recompute", "offload", "graphs"
COMBINATIONS = ["+".join(chosen) for count in (1, 2, 3) for chosen in itertools.combinations(OPTIONS, count)]


class Checkpointed(torch.nn.Module):
    def __init__(self, layer, reentrant):
        super().__init__()
        self.layer, self.reentrant = layer, reentrant

    def forward(self, x, **microbatch):
        if self.reentrant is None:
            return self.layer(x, **microbatch)
        return ng.checkpoint(self.layer, x, use_reentrant=self.reentrant, **microbatch)


class Model(torch.nn.Module):
    """A Transformer layer with dropout, and a Hyena layer. Recomputing them takes both kinds of checkpoint."""

    def __init__(self, device, recompute, offload):
        super().__init__()
        layers = (
            build("TransformerLayer", device, DTYPE, **DROPOUT),
            ng.HyenaLayer(HIDDEN, FFN, "short", input_format="sbhd", params_dtype=DTYPE, device=device),
        )
        kinds = (False, True) if recompute else (None, None)
        self.layers = torch.nn.ModuleList(map(Checkpointed, layers, kinds))
        self.offloading, self.synchronize = ng.get_cpu_offload_context(offload, 1, len(layers))

    def forward(self, x, **microbatch):
        x = 2 * x  # A leaf is not offloaded.
        for layer in self.layers:
            with self.offloading:
                x = layer(x, **microbatch)
            x = self.synchronize(x)
        return x


def run(device, recipe, caching, options="", by_layer=False):
    torch.manual_seed(1)
    model = Model(device, "recompute" in options, "offload" in options)
    if "compile" in options:
        torch.compiler.reset()
        for layer in model.layers:
            layer.compile(fullgraph=True, backend="inductor" if "inductor" in options else "aot_eager")
    if "graphs" in options:
        callables = tuple(model.layers) if by_layer else (model,)
        samples = [(batch(9, device),)] * len(callables)
        graph(callables, samples, RECIPES[recipe], num_warmup_iters=1, cache_quantized_params=caching)
    seen = train(model, model, RECIPES[recipe], caching=caching, steps=3 if device == "cuda" else 2)
    return seen | {"the next random number": torch.rand(1, device=device)}


plain_run = functools.cache(run)
each_caching = pytest.mark.parametrize("caching", [False, True], ids=["uncached", "cached"])


@pytest.mark.parametrize("options", COMBINATIONS)
@each_caching
@pytest.mark.parametrize("recipe", RECIPES)
def test_losses_gradients_and_scales_have_the_same_bits(device, recipe, caching, options):
    assert_same(run(device, recipe, caching, options), plain_run(device, recipe, caching))


@each_caching
@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_so_they_do_with_graphs_for_each_layer(device, recipe, caching):
    assert_same(run(device, recipe, caching, "+".join(OPTIONS), by_layer=True), plain_run(device, recipe, caching))


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_selective_recompute_in_a_graph_changes_no_bit(device, recipe):
    runs = []
    for selective in (False, True):
        torch.manual_seed(1)
        layer = build("TransformerLayer", device, DTYPE, checkpoint_mlp=selective, **DROPOUT)
        call = functools.partial(layer, checkpoint_core_attention=selective)
        if selective:
            call = graph(call, (batch(9, device),), RECIPES[recipe], cache_quantized_params=True)
        runs.append(train(layer, call, RECIPES[recipe], caching=True, steps=2))
    assert_same(*runs)


def on_gpu(*values):
    return pytest.param("cuda", *values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("where", "recipe", "caching", "options"),
    [
        ("cpu", "nvfp4", False, "compile"),
        ("cpu", "delayed", True, "compile+recompute+offload+graphs"),
        *(on_gpu(recipe, True, "compile") for recipe in RECIPES),
        *(on_gpu("delayed", False, f"compile+{option}") for option in OPTIONS),
        on_gpu("delayed", True, "compile+inductor+recompute+offload+graphs"),
    ],
)
def test_compiled_runs_agree_within_rounding(where, recipe, caching, options):
    """The bound is one rounding to BF16."""
    assert_within(run(where, recipe, caching, options), plain_run(where, recipe, caching), 2**-8)
