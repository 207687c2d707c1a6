"""Transformer Engine's private names, called as Megatron calls them. tests/clients runs Megatron itself."""

import copy
import io
import sys
import types
import weakref

import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch import distributed, graph
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager as Manager
from transformer_engine.pytorch.fp8 import fp8_autocast, fp8_model_init
from transformer_engine.pytorch.tensor.float8_tensor import Float8CurrentScalingQuantizer, Float8Quantizer
from transformer_engine.pytorch.utils import make_weak_ref
from transformer_engine_torch import DType

DELAYED = recipe.DelayedScaling(amax_history_len=4)
SAFE_GLOBALS = "megatron.core.safe_globals"


def scaling_state(layer):
    states = layer.fp8_meta["scaling_fwd"], layer.fp8_meta["scaling_bwd"]
    return [tensor.tolist() for state in states for tensor in (state.scale, state.amax_history)]


def test_the_manager_answers_for_the_innermost_context():
    def answers():
        return Manager.is_fp8_enabled(), Manager.is_fp8_calibration(), Manager.with_fp8_parameters()

    with pytest.deprecated_call(), fp8_autocast(fp8_recipe=DELAYED):
        assert (answers(), Manager.get_fp8_recipe()) == ((True, False, False), DELAYED)
        with te.autocast(False, True, DELAYED), fp8_model_init():
            assert answers() == (False, True, True)
    assert answers() == (False, False, False)
    assert type(Manager.get_fp8_recipe()).__module__ == "transformer_engine.common.recipe"


class RecomputedByAHook(torch.autograd.Function):
    """Its second run is not in its own backward, but in a hook on its result's gradient."""

    @staticmethod
    def forward(ctx, layer, x, runs):
        with distributed.activation_recompute_forward(True, False):
            assert distributed.is_fp8_activation_recompute_enabled()
            assert not distributed.in_fp8_activation_recompute_phase()
            ctx.runs = runs
            return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.runs.pop()
        y.backward(gradient)
        return None, x.grad, None

    @classmethod
    def run(cls, layer, x):
        def again(_):
            with torch.enable_grad(), te.autocast(recipe=DELAYED), distributed.activation_recompute_forward(True, True):
                assert distributed.in_fp8_activation_recompute_phase()
                leaf = x.detach().requires_grad_()
                runs.append((leaf, layer(leaf)))
            assert torch.equal(runs[-1][1], first)

        y = cls.apply(layer, x, runs := [])
        first = y.detach()
        y.register_hook(again)
        return y


def test_a_declared_recomputation_has_its_first_run_s_scales(device):
    plain = te.Linear(32, 16, device=device)
    recomputed = copy.deepcopy(plain)
    inputs = [size * torch.randn(16, 32, device=device) for size in (1, 9, 50)]
    gradients = []
    for layer, run in ((plain, te.Linear.__call__), (recomputed, RecomputedByAHook.run)):
        leaves, outputs = [x.clone().requires_grad_() for x in inputs], []
        for x in leaves:  # As in a pipeline, the scales move on before the first backward pass.
            with te.autocast(recipe=DELAYED):
                outputs.append(run(layer, x))
        for y in outputs:
            y.square().sum().backward()
        gradients.append([layer.weight.grad, *(x.grad for x in leaves)])

    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert scaling_state(recomputed) == scaling_state(plain)


def test_passes_that_a_caller_captures_suit_every_microbatch_and_leave_no_trace(device):
    layer, x = te.Linear(32, 16, fuse_wgrad_accumulation=True, device=device), torch.ones(16, 32, device=device)
    layer.weight.main_grad = torch.zeros_like(layer.weight)

    def step(is_first_microbatch):
        with te.autocast(recipe=DELAYED):
            y = layer(x, is_first_microbatch)
        y.sum().backward()
        return y

    step(True)
    before, saved = scaling_state(layer), graph.save_fp8_tensors([layer], DELAYED)
    graph.set_capture_start()
    try:
        step(True)
        layer.weight.detach().zero_()
        assert not step(False).any()
    finally:
        graph.set_capture_end()
    assert scaling_state(layer) != before
    graph.restore_fp8_tensors([layer], saved)

    assert scaling_state(layer) == before
    torch.testing.assert_close(layer.weight.main_grad, torch.full_like(layer.weight, 3 * 16), rtol=1e-3, atol=0)


def test_the_scales_of_a_replayed_module_are_updated(device):
    layer = te.Linear(32, 16, device=device)
    with te.autocast(recipe=DELAYED):
        layer.init_fp8_metadata()
        forward, backward = layer.fp8_meta["scaling_fwd"], layer.fp8_meta["scaling_bwd"]
        Manager.add_fp8_tensors_to_global_buffer(layer.fp8_meta)
        forward.amax_history[0, 0] = 4  # As a graph's kernels would.
    backward.amax_history[0, 0] = 2
    Manager.reduce_and_update_fp8_tensors(forward=False)

    assert (forward.scale[0].item(), backward.scale[0].item()) == (448 / 4, 57344 / 2)


@pytest.mark.parametrize("name", ["_data", "_rowwise_data"])
def test_a_layer_reads_the_codes_that_are_assigned_to_its_weight(name, device):
    current = recipe.Float8CurrentScaling()
    with te.quantized_model_init(recipe=current):
        layer = te.Linear(32, 16, bias=False, device=device)
    weight, x = layer.weight, torch.ones(16, 32, device=device)
    assert isinstance(weight._quantizer, Float8CurrentScalingQuantizer)
    assert not isinstance(weight._quantizer, Float8Quantizer)
    with te.autocast(recipe=current):
        layer(x)
        setattr(weight, name, torch.full((16, 32), 2.0, device=device).to(torch.float8_e4m3fn).view(torch.uint8))
        y = layer(x)

    torch.testing.assert_close(y, (32 * 2 * weight._scale_inv).expand(16, 16), rtol=1e-3, atol=0)


def test_a_transpose_is_dropped_and_made_again(device):
    tensor = Float8CurrentScalingQuantizer(DType.kFloat8E4M3, device)(torch.randn(16, 32, device=device))
    tensor._transpose_invalid, tensor._transpose = True, None
    assert (tensor._transpose_invalid, tensor._columnwise_data) == (True, None)
    tensor._create_transpose()
    assert torch.equal(tensor._transpose, tensor._data.T)
    assert not tensor._transpose_invalid
    tensor._reset_caches()
    assert tensor._transpose is None


def test_a_weak_reference_shares_memory_without_holding_it(device):
    owner = torch.zeros(4, 6, device=device)
    weak, other = make_weak_ref((owner[1:, ::2], "other"))
    owner += torch.arange(6, device=device)
    assert (weak.tolist(), other) == ([[0, 2, 4]] * 3, "other")
    storage = weakref.ref(owner.untyped_storage())
    del owner
    assert storage() is None


def test_state_loads_that_was_pickled_through_megatron_s_loader_of_storages(monkeypatch):
    def safe_load_from_bytes(data):
        return torch.load(io.BytesIO(data))

    safe_load_from_bytes.__qualname__, safe_load_from_bytes.__module__ = "safe_load_from_bytes", SAFE_GLOBALS
    for name in ("megatron", "megatron.core", SAFE_GLOBALS):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    module.safe_load_from_bytes = safe_load_from_bytes
    monkeypatch.setattr(torch.storage, "_load_from_bytes", safe_load_from_bytes)
    layer, resumed = te.Linear(32, 16, device="cpu"), te.Linear(32, 16, device="cpu")
    with te.autocast(recipe=DELAYED):
        layer(torch.full((16, 32), 4.0))
    resumed.load_state_dict(state := layer.state_dict())

    assert SAFE_GLOBALS.encode() in state["_extra_state"].numpy().tobytes()
    assert resumed.fp8_meta["scaling_fwd"].scale[0] == 448 / 4


def test_a_checkpoint_s_writer_can_tell_a_quantized_tensor_and_its_parts():
    values = torch.tensor([[448.0, 1], [2, 3]])
    whole = Float8CurrentScalingQuantizer(DType.kFloat8E4M3)(values)
    for tensor, expected in zip((whole, *whole.chunk(2)), (values, *values.chunk(2)), strict=True):
        assert torch.equal(vars(type(tensor))["dequantize"](tensor), expected)


def test_the_offload_context_says_whether_a_layer_is_inside():
    context, _ = te.cpu_offload.get_cpu_offload_context(True, 1, 2, True, False, False)
    with context:
        assert context.inside_context is True
    assert context.inside_context is False


def test_adam_takes_store_param_remainders_where_it_has_no_masters():
    ours, theirs = (torch.nn.Parameter(torch.arange(4.0)) for _ in range(2))
    ours.grad = theirs.grad = torch.randn(4)
    te.optimizers.FusedAdam([ours], store_param_remainders=True).step()
    torch.optim.Adam([theirs]).step()

    torch.testing.assert_close(ours, theirs)


def test_adam_refuses_a_part_of_a_quantized_weight():
    values = torch.tensor([[448.0, 1], [2, 3]])
    whole = Float8CurrentScalingQuantizer(DType.kFloat8E4M3)(values)
    part = whole.view(-1)[:2]
    part.decoupled_grad = torch.ones(2)
    with pytest.raises(NotImplementedError, match="FusedAdam: parameter 0 is a view of a quantized tensor"):
        te.optimizers.FusedAdam([part], master_weights=True, use_decoupled_grad=True).step()
    assert torch.equal(whole.dequantize(), values)
