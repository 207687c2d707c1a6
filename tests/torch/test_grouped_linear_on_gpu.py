"""What only a GPU shows of GroupedLinear: its launches, and that the host never waits."""

import pytest
import torch
from experts_harness import COUNTS, RECIPES, experts, tokens
from layer_harness import CURRENT, assert_same_bits, noise, quantizing, step

import narrowgauge.torch as ng
from narrowgauge.cli.bench.timing import kernel_times

pytestmark = pytest.mark.gpu


def passes(module, x, counts, recipe, gradient):
    with quantizing(recipe):
        y = module(x, counts)
    return y, *torch.autograd.grad(y, [x, *module.parameters()], gradient)


@pytest.mark.unsanitized
@pytest.mark.parametrize("kept_quantized", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_launches_do_not_grow_with_the_experts(recipe, kept_quantized):
    def launches(count):
        with ng.quantized_model_init(kept_quantized, RECIPES[recipe]):
            module = ng.GroupedLinear(count, 160, 144, params_dtype=torch.bfloat16, device="cuda")
        counts = [256 // count] * count
        x, gradient = tokens(module, counts).requires_grad_(), noise((256, 144), 2, torch.bfloat16, "cuda")
        passes(module, x, counts, RECIPES[recipe], gradient)
        return sum(
            kernel[1] for kernel in kernel_times(lambda: passes(module, x, counts, RECIPES[recipe], gradient), 1)
        )

    assert 3 <= launches(2) == launches(64)


@pytest.mark.unsanitized
@pytest.mark.parametrize("on_device", [False, True])
def test_the_host_does_not_wait(on_device):
    module = experts("cuda")
    x, counts = tokens(module).requires_grad_(), torch.tensor(COUNTS, device="cuda") if on_device else COUNTS
    gradient = torch.ones_like(module(x, counts))
    for _ in range(8):  # Past the first plans, allocations and graphs.
        passes(module, x, counts, CURRENT, gradient)
    torch.cuda._sleep(1 << 29)
    slept = torch.cuda.current_stream().record_event()
    passes(module, x, counts, CURRENT, gradient)
    assert not slept.query()


@pytest.mark.unsanitized
@pytest.mark.parametrize("on_device", [False, True])
def test_in_a_cuda_graph(on_device):
    """A graph follows a tensor of counts, and keeps a list's."""
    module, later = experts("cuda"), COUNTS[::-1] if on_device else COUNTS
    x, counts = tokens(module).requires_grad_(), torch.tensor(COUNTS, device="cuda") if on_device else COUNTS
    gradient = noise((len(x), module.out_features), 2, torch.bfloat16, "cuda")
    expected = [result.detach() for result in passes(module, x, later, CURRENT, gradient)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = passes(module, x, counts, CURRENT, gradient)
    if on_device:
        counts.copy_(torch.tensor(later))
    graph.replay()
    assert_same_bits(dict(enumerate(results)), dict(enumerate(expected)))


@pytest.mark.parametrize(
    ("given", "taken"),
    [([5, 0, 129, 100, 0], [5, 0, 129, 100, 0]), ([5, -7, 129, 2**40, 42], [5, 0, 129, 170, 0])],
    ids=["too-few", "out-of-range"],
)
def test_device_counts_that_do_not_add_up(given, taken):
    module = experts("cuda")
    x, rows = tokens(module), sum(taken)
    gradient = noise((len(x), module.out_features), 2)
    actual = step(module, x, CURRENT, gradient=gradient, m_splits=torch.tensor(given, device="cuda"))
    for name in ("output 0", "input"):
        assert not actual[name][rows:].any()
        actual[name] = actual[name][:rows]
    assert_same_bits(actual, step(module, x[:rows], CURRENT, gradient=gradient[:rows], m_splits=taken))
