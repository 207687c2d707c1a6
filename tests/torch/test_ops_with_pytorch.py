"""A Sequential under recomputation, CUDA graphs and the compiler."""

import functools

import graph_harness
import pytest
import torch
import torch.utils.checkpoint
from compile_harness import Twins, trained
from layer_harness import FFN, HIDDEN, assert_same_bits
from memory_harness import RECIPES, train
from ops_harness import Gain, Swap, sequential

import narrowgauge.torch as ng
from narrowgauge.torch import ops


def everything(device, dropout=0.1):
    """Three runs, the last of which does nothing outside autocast. It has two extra inputs and an extra output."""
    return sequential(
        *(ops.MakeExtraOutput(), ops.RMSNorm(HIDDEN), ops.Linear(HIDDEN, 2 * FFN), ops.Reshape((-1, 2 * FFN))),
        *(ops.SwiGLU(cache_quantized_input=True), ops.Dropout(dropout), ops.Linear(FFN, HIDDEN)),
        *(ops.Reshape((-1, 3, HIDDEN)), ops.AddExtraInput(), torch.nn.Tanh(), ops.ConstantScale(2)),
        *(ops.AddExtraInput(), torch.nn.Tanh(), ops.Quantize(True, True)),
        device=device,
        dtype=torch.bfloat16,
    )


def through(call):
    def run(model, x):
        other = x.detach().flip(0).requires_grad_()
        y, passed_on = call(model, x, x, other)
        return y + passed_on

    return run


directly = through(lambda model, *tensors: model(*tensors))
CHECKPOINTS = {
    "ours": ng.checkpoint,
    "reentrant": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
    "by hooks": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
}


@pytest.mark.parametrize("recipe", ["plain", "delayed", "nvfp4"])
@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_recomputation_changes_no_bit(recipe, checkpoint, device):
    model = everything(device)
    expected = train(model, RECIPES[recipe], directly)
    assert_same_bits(train(model, RECIPES[recipe], through(CHECKPOINTS[checkpoint])), expected)


@pytest.mark.parametrize(
    ("recipe", "caching"), [("plain", False), ("delayed", False), ("current", True), ("nvfp4", False)]
)
def test_graphs_change_no_bit(recipe, caching, device):
    """The samples are one tensor three times, which the later arguments are not."""
    results = []
    for graphed in (False, True):
        torch.manual_seed(1)
        model = everything(device)
        if graphed:
            samples = (graph_harness.batch(99, device),) * 3
            graph_harness.graph(model, samples, RECIPES[recipe], cache_quantized_params=caching)

        def run(x, model=model, keeps=graphed, **microbatch):
            y, passed_on = model(x, x.flip(1), x.flip(0), **microbatch if keeps else {})
            return y + passed_on

        results.append(graph_harness.train(model, run, RECIPES[recipe], caching=caching, steps=2))
    graph_harness.assert_same(*results)


def test_every_kind_of_piece_compiles_into_one_graph(device):
    def run(model, x, other):
        with ng.autocast(recipe=RECIPES["current"]):
            return model(x, x, 2 * other, other)

    model = sequential(
        *(ops.Linear(16, 16), ops.AddExtraInput(), ops.Reshape((-1, 8)), ops.AddExtraInput(in_place=True)),
        *(Gain(), ops.Quantize(True, True), Swap(), ops.MakeExtraOutput(), ops.SwiGLU(cache_quantized_input=True)),
        device=device,
    )
    twins = Twins(run, model, bound=1e-6)
    for seed in range(2):
        twins.step(trained((4, 16), seed, device), trained((8, 8), 9, device))
    assert twins.compilations == 1
