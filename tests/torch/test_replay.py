"""A pass whose addresses recur is replayed as a CUDA graph, which must never change a result."""

import copy
import threading

import pytest
import torch

import narrowgauge.torch as ng
from narrowgauge.torch._plans import Plan

pytestmark = pytest.mark.gpu


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def captures(monkeypatch):
    """Whether each attempt to capture a graph worked."""
    outcomes, record = [], Plan.record
    monkeypatch.setattr(Plan, "record", lambda plan, slots: outcomes.append(record(plan, slots)))
    return outcomes


def step(layer, x, recipe):
    layer.zero_grad()
    with ng.autocast(enabled=recipe is not None, recipe=recipe):
        out = layer(x)
    out.backward(out.detach())
    return [out.detach(), *(parameter.grad for parameter in layer.parameters())]


def train(layer, batches, recipe, held):
    """Each step's results. Tensors that stay in `held` keep later steps from reusing their addresses."""
    torch.manual_seed(1)
    results = []
    for batch in batches:
        tensors = step(layer, batch.cuda(), recipe)
        results.append([tensor.cpu() for tensor in tensors])
        if held is not None:
            held.append(tensors)
        del tensors
    return results


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("recipe", [None, ng.recipe.DelayedScaling(), ng.recipe.Float8CurrentScaling()])
def test_replayed_steps_equal_plain_ones(recipe, captures):
    layer = ng.TransformerLayer(128, 256, 2, params_dtype=torch.bfloat16, device="cuda")  # With dropout.
    batches = [torch.randn(128, 2, 128, dtype=torch.bfloat16) * (1 + index) for index in range(48)]
    plain = train(copy.deepcopy(layer), batches, recipe, held=[])
    assert not captures
    replayed = train(layer, batches, recipe, held=None)
    assert len(captures) >= 2
    assert all(captures)
    torch.testing.assert_close(replayed, plain, rtol=0, atol=0)


def test_a_warm_pass_goes_into_the_callers_graph():
    layer = ng.LayerNormMLP(128, 256, params_dtype=torch.bfloat16, device="cuda")
    x = torch.randn(64, 128, dtype=torch.bfloat16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), ng.autocast(recipe=ng.recipe.Float8CurrentScaling()):
        for _ in range(8):
            layer(x)
        with torch.cuda.graph(graph):
            captured = layer(x)
        x.normal_()
        graph.replay()
        assert torch.equal(captured, layer(x))


def test_another_thread_can_synchronize_meanwhile(captures):
    layer = ng.LayerNormMLP(128, 256, params_dtype=torch.bfloat16, device="cuda")
    inputs = torch.randn(200, 64, 128, dtype=torch.bfloat16, device="cuda")
    done, failures = threading.Event(), []

    def synchronize():
        while not done.wait(1e-4):
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                failures.append(error)

    thread = threading.Thread(target=synchronize)
    thread.start()
    try:
        with torch.no_grad():
            for x in inputs:
                for _ in range(6):
                    layer(x)
    finally:
        done.set()
        thread.join()
    assert len(captures) >= len(inputs)
    assert not failures
