"""The layers of `transformer_engine.pytorch`: their names, what they overlook, and that they stay thin."""

import copy
import functools
import importlib
import inspect
import logging
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from transformer_engine.common.recipe import CustomRecipe, DelayedScaling, Float8CurrentScaling, NVFP4BlockScaling
from transformer_engine.pytorch import _variables, jit
from transformer_engine.pytorch.module.base import TransformerEngineBaseModule, get_dummy_wgrad

import narrowgauge.torch as ng
from support.passes import Pass, record_passes

RECIPE = DelayedScaling(amax_history_len=4)
PATHS = {
    "Linear": "module.linear",
    "LayerNormLinear": "module.layernorm_linear",
    "LayerNormMLP": "module.layernorm_mlp",
    "GroupedLinear": "module.grouped_linear",
    "LayerNorm": "module.layernorm",
    "RMSNorm": "module.rmsnorm",
    "Fp8Padding": "module.fp8_padding",
    "Fp8Unpadding": "module.fp8_unpadding",
    "DotProductAttention": "attention.dot_product_attention.dot_product_attention",
    "MultiheadAttention": "attention.multi_head_attention",
    "RotaryPositionEmbedding": "attention.rope",
    "TransformerLayer": "transformer",
}

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def layer_of(front, device, **options):
    torch.manual_seed(1)
    return front.TransformerLayer(32, 64, 2, hidden_dropout=0, attention_dropout=0, device=device, **options)


def gradients_of(layer, y):
    y.square().sum().backward()
    gradients = [parameter.grad.clone() for parameter in layer.parameters()]
    layer.zero_grad()
    return y.detach().clone(), gradients


def attend(q, k, v, visible=None):
    """[sequence, batch, heads, size] in float64."""
    heads = (each.double().permute(1, 2, 0, 3) for each in (q, k, v))
    return F.scaled_dot_product_attention(*heads, visible).permute(2, 0, 1, 3).flatten(2).float()


@pytest.fixture
def heads(device):
    return torch.randn(3, 6, 2, 2, 16, device=device).unbind()


@pytest.mark.parametrize("name", PATHS)
def test_a_layer_is_ours_under_transformer_engines_path(name):
    kind, path = getattr(te, name), f"transformer_engine.pytorch.{PATHS[name]}"
    assert (kind.__name__, kind.__module__) == (name, path)
    assert getattr(importlib.import_module(path), name) is kind
    assert kind.forward is getattr(ng, name).forward
    assert inspect.signature(kind) == inspect.signature(getattr(ng, name))


def test_errors_name_the_layer():
    with pytest.raises(ValueError, match=r"^RMSNorm: eps is -1"):
        te.RMSNorm(8, eps=-1)
    with pytest.raises(ValueError, match=r"^GroupedLinear: in_features is -1"):
        te.GroupedLinear(2, -1, 8)
    with pytest.raises(ImportError, match=r"narrowgauge .* does not offer .*module\.base\.get_workspace"):
        from transformer_engine.pytorch.module.base import get_workspace  # noqa: F401


@pytest.mark.parametrize(
    "options",
    [
        {"qk_norm_type": "RMSNorm"},
        {"layer_type": "decoder", "output_layernorm": True, "qk_norm_type": "L2Normalization"},
    ],
)
def test_a_transformer_layer_is_one_pass_with_our_results(options, device):
    x = torch.randn(8, 2, 32, device=device)
    context = {"encoder_output": x.flip(0)} if "layer_type" in options else {}
    results = []
    for front in (ng, te):
        layer = layer_of(front, device, **options)
        with record_passes() as passes:
            with front.autocast(recipe=RECIPE):
                y = layer(x, **context)
            results.append(gradients_of(layer, y))
        ran = [each for each in passes if each.op != "DelayedScaling"]
        assert ran == [Pass("TransformerLayer", False, "delayed"), Pass("TransformerLayer", True, None)]
    assert all(type(each).__module__.startswith("transformer_engine.pytorch.") for each in layer.modules())
    assert_close(*results)


def test_a_clients_subclass_is_called_and_not_fused(device):
    class Doubling(te.Linear):
        def forward(self, inp):
            return 2 * super().forward(inp)

    attention = te.MultiheadAttention(32, 2, attention_dropout=0, device=device)
    x = torch.randn(8, 2, 32, device=device)
    plain = attention(x)
    attention.proj.__class__ = Doubling
    assert_close(attention(x), 2 * plain)


def test_a_transformer_layer_compiles_whole(device, monkeypatch):
    monkeypatch.setenv("NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES", "1")  # It reaches a recipe that the graph builds.
    layer, x = layer_of(te, device), torch.randn(8, 2, 32, device=device)
    unread = torch.ones(2, 1, 8, 8, dtype=torch.bool, device=device)

    def run(x):
        with te.fp8_autocast(fp8_recipe=Float8CurrentScaling(interval=1)):
            return layer(x, unread)

    with pytest.warns(DeprecationWarning, match="fp8_autocast"):
        expected = gradients_of(layer, run(x))
    assert_close(gradients_of(layer, torch.compile(run, fullgraph=True, backend="eager")(x)), expected)


def test_a_transformer_layer_is_graphed(device):
    layer, x = layer_of(te, device), torch.randn(8, 2, 32, device=device)
    recipe = Float8CurrentScaling()
    with pytest.warns(DeprecationWarning, match="fp8_"):
        graphed = te.make_graphed_callables(copy.deepcopy(layer), (x * 0.5,), fp8_enabled=True, fp8_recipe=recipe)
    with te.autocast(recipe=recipe):
        expected, y = layer(x), graphed(x)
    assert_close(gradients_of(graphed, y), gradients_of(layer, expected))


def test_a_layer_is_copied_and_pickled(device):
    layer, x = layer_of(te, device), torch.randn(8, 2, 32, device=device)
    with te.autocast(recipe=RECIPE):
        layer(x)
    layers = layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    with te.autocast(recipe=RECIPE):
        expected, *copies = (each(x) for each in layers)
    assert all(torch.equal(each, expected) for each in copies)


@pytest.mark.parametrize("mask_type", ["causal", "no_mask"])
def test_a_mask_that_its_type_does_not_take_is_overlooked(mask_type, heads, device):
    everything = torch.ones(2, 1, 6, 6, dtype=torch.bool, device=device)
    y = te.DotProductAttention(2, 16)(*heads, everything, attn_mask_type=mask_type, num_splits=1)
    assert_close(y, attend(*heads, everything.tril() if mask_type == "causal" else None))


def test_an_arbitrary_mask_is_read(heads, device):
    hidden = torch.eye(6, dtype=torch.bool, device=device).expand(2, 1, 6, 6)
    y = te.DotProductAttention(2, 16, attn_mask_type="arbitrary")(*heads, hidden)
    assert_close(y, attend(*heads, ~hidden))


def test_offsets_win_over_a_padding_mask_and_lengths_may_be_tensors(heads, device):
    offsets = torch.tensor([0, 6, 10], dtype=torch.int32, device=device)
    wrong = torch.ones(2, 1, 1, 6, dtype=torch.bool, device=device)
    longest = offsets.diff().max()
    y = te.DotProductAttention(2, 16, attn_mask_type="padding")(
        *heads, wrong, cu_seqlens_q=offsets, cu_seqlens_kv=offsets, max_seqlen_q=longest, max_seqlen_kv=longest
    )
    visible = torch.arange(6, device=device) < offsets.diff().view(2, 1, 1, 1)
    assert_close(y[:4], attend(*heads, visible)[:4])


def test_cross_attention_keeps_its_mask_beside_the_queries_offsets(device):
    layer = layer_of(te, device, layer_type="decoder", enc_dec_attn_mask_type="padding", layer_number=1).eval()
    x, encoded = torch.randn(2, 6, 2, 32, device=device)
    padding = (torch.arange(6, device=device) >= 4).expand(2, 1, 1, 6)
    cache = te.InferenceParams(2, 8, 2, 16, torch.float32, device=device)
    cache.pre_step({0: 6, 1: 6})
    with torch.no_grad():
        y = layer(x, encoder_output=encoded, enc_dec_attn_mask=(None, padding), inference_params=cache)
        assert_close(y, layer(x, encoder_output=encoded[:4], enc_dec_attn_mask_type="no_mask"))


def test_the_causal_default_window_is_none_under_other_types(heads):
    y = te.DotProductAttention(2, 16, attn_mask_type="no_mask", window_size=(-1, 0))(*heads)
    assert_close(y, attend(*heads))


def test_the_deprecated_contexts_warn_at_their_caller_and_work(device):
    with pytest.warns(DeprecationWarning, match="Use quantized_model_init") as first, te.fp8_model_init(True, RECIPE):
        linear = te.Linear(16, 16, device=device)
    with pytest.warns(DeprecationWarning, match="Use autocast") as second, te.fp8_autocast(True, False, RECIPE):
        linear(torch.ones(4, 16, device=device))
    assert first[0].filename == second[0].filename == __file__
    assert isinstance(linear.weight, te.Float8Tensor)
    assert linear.primary_weights_in_fp8
    assert not te.Linear(16, 16).primary_weights_in_fp8
    assert linear.fp8_meta["recipe"] == RECIPE


def test_the_default_recipe_is_one_of_transformer_engines(device):
    linear = te.Linear(16, 16, device=device)
    with te.autocast():
        linear(torch.ones(4, 16, device=device))
        present = te.fp8.FP8GlobalStateManager.get_fp8_recipe()
    assert linear.fp8_meta["recipe"] == present == te.get_default_recipe()
    assert type(te.get_default_recipe()).__module__ == "transformer_engine.common.recipe"


@pytest.mark.parametrize(
    ("module", "factory", "recipe"),
    [
        ("current_scaling", "current_scaling_ref_quantizer_factory", Float8CurrentScaling()),
        ("nvfp4", "nvfp4_ref_rht_2d_quantizer_factory", NVFP4BlockScaling(disable_stochastic_rounding=True)),
    ],
)
def test_a_reference_recipe_is_under_its_own_path_and_trains_as_the_kernels_do(module, factory, recipe):
    reference = getattr(importlib.import_module(f"{te.__name__}.custom_recipes.quantization_{module}"), factory)
    linear, x, results = te.Linear(32, 32, device="cpu"), torch.randn(32, 32), []
    for each in (CustomRecipe(qfactory=reference), recipe):
        with te.autocast(recipe=each):
            y = linear(x)
        results.append((y, *torch.autograd.grad(y, linear.weight, x)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_subclass_in_megatrons_manner(device):
    class Column(te.Linear):
        def __init__(self):
            self.config, self.is_first_microbatch, self.tp_size = object(), True, 1
            place = torch.cuda.current_device() if device == "cuda" else "cpu"
            super().__init__(16, 32, fuse_wgrad_accumulation=True, parallel_mode="column", device=place, ub_name="fc1")
            self.bias = torch.nn.Parameter(torch.ones(32, device=device))
            self.save_original_input = True

    linear, x = Column(), torch.randn(8, 16, device=device)
    linear.weight.main_grad, linear.weight.grad_added_to_main_grad = torch.ones(32, 16, device=device), False
    linear.init_fp8_metadata(num_gemms=1)
    (y := linear(x)).sum().backward()
    assert_close(y, (x.double() @ linear.weight.double().T + 1).float())
    assert_close(linear.weight.main_grad, (1 + x.double().sum(0)).float().expand(32, 16))
    assert isinstance(linear, TransformerEngineBaseModule)
    assert linear.weight.grad_added_to_main_grad
    assert linear.fp8 is linear.fp8_calibration is linear.fp8_meta["fp8_checkpoint"] is False


@pytest.mark.parametrize("kind", [te.LayerNormLinear, te.RMSNorm])
def test_initialization_can_be_deferred(kind):
    module = kind(16, 16, device="meta")
    module.reset_parameters(defer_init=True)
    assert module.weight.is_meta
    module.reset_parameters()
    assert not module.weight.is_meta


def test_dummy_gradients_share_a_buffer():
    first = get_dummy_wgrad([3, 4], torch.bfloat16).fill_(1)
    second = get_dummy_wgrad([3, 4], torch.bfloat16, zero=True)
    assert (second.shape, second.dtype, second.data_ptr()) == ((3, 4), torch.bfloat16, first.data_ptr())
    assert not second.any()


def test_the_native_modules_slots_index_the_scales(device):
    mlp, x = te.LayerNormMLP(16, 32, device=device), torch.randn(8, 16, device=device)
    with te.autocast(recipe=RECIPE):
        y = mlp(x)
    y.backward(torch.full_like(y, 2))
    forward, backward = (mlp.fp8_meta[key].scale for key in ("scaling_fwd", "scaling_bwd"))
    assert forward[tex.FP8FwdTensors.GEMM2_WEIGHT].item() == pytest.approx(448 / mlp.fc2_weight.abs().max().item())
    assert backward[tex.FP8BwdTensors.GRAD_OUTPUT2].item() == 57344 / 2
    assert (tex.DType.kBFloat16, tex.DType.kFloat8E4M3, tex.DType.kFloat4E2M1) == (6, 7, 10)


def test_a_tensors_format_compares_with_the_native_modules_dtypes(device):
    e4m3, e5m2 = tex.DType.kFloat8E4M3, tex.DType.kFloat8E5M2
    found = te.Float8CurrentScalingQuantizer(e5m2, device)(torch.ones(4, 16, device=device))._fp8_dtype
    assert (found == e5m2, found != e5m2, found == e4m3, found != e4m3) == (True, False, False, True)
    assert te.constants.TE_DType_To_Torch[found] is torch.float8_e5m2
    assert (e4m3 != e5m2, e4m3 != 7) == (True, False)


def test_bias_dropout_add(device):
    x, residual, bias = *torch.rand(2, 64, 2, 32, device=device), torch.ones(32, device=device)
    with record_passes() as passes:
        kept, dropped = (jit.get_bias_dropout_add(training)(x, bias, residual, 0.5) for training in (False, True))
    assert passes.forward("bias_dropout_add") == [None, None]
    assert_close(kept, x + bias + residual)
    survives = dropped != residual
    assert_close(dropped, residual + 2 * (x + bias) * survives)
    assert survives.float().mean().item() == pytest.approx(0.5, abs=0.05)


def test_warming_up_runs_each_dtype_and_draws_nothing():
    expected, _ = torch.rand(4), torch.manual_seed(0)
    with record_passes() as passes:
        jit.warmup_jit_bias_dropout_add_all_dtypes(32, 4, 2)
    assert len(passes) == 3
    assert torch.equal(torch.rand(4), expected)


@pytest.mark.parametrize(
    ("off", "backend"), [("FLASH", "fastest"), ("FUSED", "tiled"), ("FLASH FUSED", "tiled"), ("FLASH UNFUSED", "cudnn")]
)
def test_variables_choose_attentions_backend(off, backend, monkeypatch):
    for name in off.split():
        monkeypatch.setenv(f"NVTE_{name}_ATTN", "0")
    assert layer_of(te, "meta").self_attention.core_attention.backend == backend


def test_variables_that_leave_no_backend_are_refused(monkeypatch):
    for name in ("FLASH", "FUSED", "UNFUSED"):
        monkeypatch.setenv(f"NVTE_{name}_ATTN", "0")
    with pytest.raises(ValueError, match="are all 0, which leaves no back end"):
        te.DotProductAttention(2, 16)


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_variable_asks_for_deterministic_attention(allowed, heads, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", str(allowed))
    attention = te.DotProductAttention(2, 16)
    attention(*heads)
    assert [blocks.spec.attention.deterministic for blocks in attention._blocks.values()] == [not allowed]


def test_variables_set_the_norms_margins(monkeypatch):
    for stem, margin in (("FWD", 1), ("BWD", 2), ("INF", 3)):
        monkeypatch.setenv(f"NVTE_{stem}_LAYERNORM_SM_MARGIN", str(margin))
    assert te.LayerNorm(8)._margins() == (1, 2)
    assert te.RMSNorm(8, sm_margin=4)._margins() == (4, 4)
    with torch.no_grad():
        assert te.RMSNorm(8)._margins() == (3, 2)


def test_a_variable_keeps_attention_out_of_fp8(monkeypatch, device):
    heads = torch.randn(3, 1, 16, 2, 128, device=device).half()
    exact = F.scaled_dot_product_attention(*heads.double().transpose(2, 3), is_causal=True).transpose(1, 2).flatten(2)
    errors = []
    for value in ("", "F16"):
        monkeypatch.setenv("NVTE_DPA_FP8_RECIPE", value)
        attention, whole = (
            te.DotProductAttention(2, 128, qkv_format="bshd"),
            te.MultiheadAttention(256, 2, device=device),
        )
        with te.autocast(recipe=DelayedScaling(fp8_mha=True)):
            errors.append((attention(*heads) - exact).abs().max())
            whole.half()(heads[0].flatten(2))
        assert whole.core_attention.fp8 == (not value)
    assert errors[1] < 2**-8 < 2**-6 < errors[0]


def test_the_debug_variables_switch_our_log_on(monkeypatch, caplog):
    caplog.set_level(logging.ERROR, "narrowgauge")
    monkeypatch.setenv("NVTE_DEBUG", "1")
    monkeypatch.setenv("NVTE_DEBUG_LEVEL", "2")
    _variables.on_import()
    assert logging.getLogger("narrowgauge").isEnabledFor(logging.INFO)
