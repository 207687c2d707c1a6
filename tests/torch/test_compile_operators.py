"""The registered operators by themselves, and under Inductor, which recycles memory and chooses strides."""

import pytest
import torch
from compile_harness import Twins, trained
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from layer_harness import CLIPPING, CURRENT, HIDDEN, SHAPE, build, deterministic, noise, quantizing
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import narrowgauge.torch as ng

OPERATORS = torch.ops.narrowgauge
# Scalar kernels for the CPU spare the C++ compiler most of its headers.
QUICK_INDUCTOR = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}


class Calls:
    """The last arguments of each of our operators, in a graph as Dynamo gives it and as it is lowered."""

    def __init__(self):
        self.arguments = {}

    def note(self, operator, arguments):
        if str(operator).startswith("narrowgauge."):
            self.arguments[str(operator).split(".")[1]] = arguments

    def interpreted(self, graph, inputs):
        note = self.note

        class Noting(torch.fx.Interpreter):
            def call_function(self, target, args, kwargs):
                effectful = target is torch.ops.higher_order.with_effects
                note(*((args[1], args[2:]) if effectful else (target, args)))
                return super().call_function(target, args, kwargs)

        return lambda *tensors: Noting(graph).run(*tensors)

    def lowered(self):
        return aot_autograd(
            fw_compiler=lambda *traced: make_boxed_func(self.interpreted(*traced)),
            partition_fn=min_cut_rematerialization_partition,
        )


def test_opcheck_passes_for_every_operator(device):
    def run(layer, x, state, weight):
        with ng.autocast(recipe=CLIPPING):
            y = checkpoint(layer, x, use_reentrant=False) + layer(x)
        return ng.rearrange(y, True), ng.causal_conv1d_update(x[0], state, weight, tap_order="fir")

    calls, layer = Calls(), build("Linear", device, parameters_split=["a", "b"])
    for backend in (calls.lowered(), calls.interpreted):
        torch.compiler.reset()
        state, weight = noise((SHAPE[1], HIDDEN, 3), 1, device=device), noise((HIDDEN, 4), 2, device=device)
        y, _ = torch.compile(run, backend=backend, fullgraph=True)(layer, trained(SHAPE, 0, device), state, weight)
        y.sum().backward()

    registered = {name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if "narrowgauge::" in name}
    assert calls.arguments.keys() == registered
    for name, arguments in calls.arguments.items():
        if name not in ("run", "run_module"):  # These run beneath autograd.
            arguments = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        outcomes = torch.library.opcheck(getattr(OPERATORS, name).default, arguments)
        assert {*outcomes.values()} == {"SUCCESS"}, name


@pytest.mark.parametrize(("recipe", "capturable"), [(None, True), (CURRENT, True), (CLIPPING, False)])
def test_only_passes_that_have_state_are_kept_out_of_cuda_graphs(recipe, capturable, device):
    calls, layer = Calls(), build("TransformerLayer", device, hidden_dropout=0.1)
    Twins(model=layer, backend=calls.lowered()).step(trained(SHAPE, 0, device), recipe=recipe)
    tags = [getattr(OPERATORS, name).default.tags for name in calls.arguments]
    assert {torch.Tag.cudagraph_unsafe not in each for each in tags} == {capturable}


def test_outputs_that_the_graph_does_not_expect_raise(device):
    calls, x = Calls(), noise((2, 3, 4), 0, device=device)
    torch.compile(lambda x: ng.rearrange(x, True), backend=calls.interpreted)(x)
    outline, tensors, numbers, _ = calls.arguments["run"]
    with pytest.raises(RuntimeError, match=r"rearrange: the graph expects .*\[\[4, 2, 9\]\].*\[\[4, 2, 3\]\]"):
        OPERATORS.run(outline, tensors, numbers, [4, 2, 9])


def between_kernels(model, x):
    """The compiler fuses the operators around each layer, and recomputes their results rather than keep them."""
    with ng.autocast(recipe=CLIPPING):
        x = model[0](x.transpose(0, 1) * 2) + 1
        x = checkpoint(lambda x: model[1](x * 0.5) * 2, x, use_reentrant=False)
    return model[2](x + 1) * 2


def two_layers_and_a_norm(device):
    return torch.nn.ModuleList(build(kind, device) for kind in ("LayerNormMLP", "TransformerLayer", "RMSNorm"))


def test_inductor(device):
    twins = Twins(between_kernels, two_layers_and_a_norm(device), "inductor", dynamic=True, options=QUICK_INDUCTOR)
    for seed, rows in enumerate((16, 16, 9)):
        twins.step(trained((3, rows, HIDDEN), seed, device))
    assert twins.compilations == 1


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("recipe", [CURRENT, CLIPPING], ids=["current", "delayed"])
def test_reduce_overhead(recipe):
    def run(model, x):
        x = model[0](x * 2) + 1
        return model[2](model[1](x * 0.5) + 1) * 2

    twins = Twins(run, two_layers_and_a_norm("cuda"), "inductor", mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for seed in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        twins.step(trained(SHAPE, seed, "cuda"), recipe=recipe)
        for model in (twins.model, twins.twin):
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 1e-3 * parameter.grad
            model.zero_grad()
    with torch.no_grad(), deterministic(), quantizing(recipe):
        for seed in range(4):
            x = noise(SHAPE, seed, device="cuda")
            assert torch.equal(twins.compiled(twins.model, x), run(twins.twin, x))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
