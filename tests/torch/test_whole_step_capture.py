"""A training step, its optimizer included, under plain `torch.cuda.graph`."""

import gc
import os
import subprocess
import sys

import pytest
import torch
from graph_harness import DROPOUT, DTYPE, RECIPES, assert_same, batch, graph, square, state_of
from layer_harness import BATCH, DELAYED, FFN, HIDDEN, LENGTH, SHAPE, build, deterministic, quantizing

import narrowgauge.torch as ng

pytestmark = [pytest.mark.gpu, pytest.mark.unsanitized]

ROWS = LENGTH * BATCH


def assert_steps_alike(make, recipe, shape=SHAPE, run=lambda model, x, **first: model(x, **first), before=None):
    """Each step has two microbatches that share the cached weights, and a rate of its own."""
    runs = []
    for captured in (False, True):
        torch.manual_seed(1)
        model, inputs = make(), [torch.empty(shape, dtype=DTYPE, device="cuda") for _ in range(2)]
        optimizer = ng.optimizers.FusedAdam(model.parameters(), capturable=True, master_weights=True)

        def step(model=model, inputs=inputs, optimizer=optimizer):
            optimizer.zero_grad()
            losses = []
            for index, x in enumerate(inputs):
                with quantizing(recipe):
                    loss = run(model, x, is_first_microbatch=index == 0).float().square().mean()
                loss.backward()
                losses.append(loss.detach())
            optimizer.step()
            return torch.stack(losses)

        runs.append(seen := {})
        whole = torch.cuda.CUDAGraph()
        for index in range(4):
            for microbatch, x in enumerate(inputs):
                x.copy_(batch(2 * index + microbatch, "cuda", shape).detach())
            if before:
                before(index)
            with deterministic():
                if captured and index == 1:
                    with torch.cuda.graph(whole):
                        losses = step()
                if captured and index >= 1:
                    whole.replay()
                else:
                    losses = step()
            optimizer.param_groups[0]["lr"].mul_(0.9)
            values = {"losses": losses} | dict(model.named_parameters()) | state_of(model)
            seen |= {(index, name): value.detach().clone() for name, value in values.items()}
    assert_same(*runs)
    assert not torch.equal(seen[2, "losses"], seen[3, "losses"])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_transformer_layer(recipe):
    assert_steps_alike(lambda: build("TransformerLayer", "cuda", DTYPE, **DROPOUT), RECIPES[recipe])


@pytest.mark.parametrize(
    ("recipe", "kind"), [*((name, "long") for name in RECIPES), ("delayed", "short"), ("delayed", "medium")]
)
def test_a_hyena_layer(recipe, kind):
    assert_steps_alike(lambda: ng.HyenaLayer(HIDDEN, FFN, kind, params_dtype=DTYPE), RECIPES[recipe])


@pytest.mark.parametrize("recipe", RECIPES)
def test_experts_whose_rows_change(recipe):
    counts = torch.zeros(3, dtype=torch.int64, device="cuda")
    assert_steps_alike(
        lambda: ng.GroupedLinear(3, HIDDEN, FFN, params_dtype=DTYPE),
        RECIPES[recipe],
        (ROWS, HIDDEN),
        lambda model, x, **first: model(x, counts, **first),
        lambda step: counts.copy_(torch.tensor([8 * step, 8, ROWS - 8 * step - 8])),
    )


def test_weights_that_are_kept_quantized():
    def make():
        with ng.quantized_model_init(recipe=DELAYED):
            return ng.LayerNormMLP(HIDDEN, FFN, params_dtype=DTYPE)

    assert_steps_alike(make, DELAYED)


def test_a_checkpoint():
    def run(model, x, **first):
        return ng.checkpoint(model, x, use_reentrant=False, **first)

    assert_steps_alike(lambda: build("TransformerLayer", "cuda", DTYPE, **DROPOUT), DELAYED, run=run)


def test_collecting_a_graphed_module_does_not_end_a_capture():
    linear, x = graph(square("cuda"), (batch(0, "cuda"),)), torch.ones(1, device="cuda")
    with torch.cuda.graph(whole := torch.cuda.CUDAGraph()):
        del linear
        gc.collect()
        y = x + 1
    whole.replay()
    assert y == 2


def test_a_module_that_has_graphs_of_its_own():
    def make():
        sample = batch(9, "cuda").detach()
        return graph(build("LayerNormMLP", "cuda", DTYPE), (sample,), DELAYED, cache_quantized_params=True)

    assert_steps_alike(make, DELAYED)


def test_in_a_process_without_jax():
    """Only there is a capture strict about autograd's thread too: see conftest.py."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    for name in RECIPES:
        test_a_transformer_layer(name)
        test_a_hyena_layer(name, "long")
        test_experts_whose_rows_change(name)
