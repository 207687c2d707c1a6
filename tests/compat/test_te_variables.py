"""The `NVTE_*` variables that change results or grids."""

import pytest
import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling, NVFP4BlockScaling

from support import fp8
from support.fp8_attention import rounded


def attend(query, key, value):
    """Causal attention on "bshd", in float64."""
    heads = (each.double().transpose(1, 2) for each in (query, key, value))
    return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)


def step(attention, heads, recipe, upstream):
    """The output, and the value's gradient."""
    leaves = [each.clone().requires_grad_() for each in heads]
    with te.autocast(recipe=recipe):
        out = attention(*leaves)
    out.backward(upstream)
    return out.detach(), leaves[2].grad


@pytest.fixture
def heads(device):
    """So few tokens take no FP8 kernel, which would also round the probabilities."""
    return torch.randn(3, 1, 12, 2, 16, device=device) / 2


def assert_attends(results, codes, upstream):
    value = codes[2].double().requires_grad_()
    exact = attend(*codes[:2], value)
    exact.backward(upstream.double())
    for actual, expected in zip(results, (exact.detach(), value.grad), strict=True):
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-3, atol=1e-4)


def test_attentions_backward_pass_can_stay_out_of_fp8(monkeypatch, heads):
    monkeypatch.setenv("NVTE_FP8_DPA_BWD", "0")
    attention, upstream = te.DotProductAttention(2, 16, qkv_format="bshd"), torch.randn(1, 12, 32)
    results = step(attention, heads, Float8CurrentScaling(fp8_dpa=True), upstream.to(heads.device))
    assert_attends(results, [rounded(each.cpu(), fp8.E4M3) for each in heads], upstream)


def test_attention_has_current_scaling_beside_delayed_products(monkeypatch, heads):
    monkeypatch.setenv("NVTE_DPA_FP8_RECIPE", "Float8CurrentScaling")
    attention, upstream = te.DotProductAttention(2, 16, qkv_format="bshd"), torch.randn(1, 12, 32)
    heads[2] *= 4096  # A first delayed scale would clip it.
    out, gradient = step(attention, heads, DelayedScaling(fp8_dpa=True), upstream.to(heads.device))
    codes = [rounded(each.cpu(), fp8.E4M3) for each in (*heads[:2], heads[2] / 4096)]
    assert_attends((out / 4096, gradient), codes, rounded(upstream, fp8.E5M2))
    assert "scaling_fwd" not in attention.fp8_meta


@pytest.mark.parametrize(("kind", "largest"), [(Float8CurrentScaling, 57344), (NVFP4BlockScaling, 448)])
def test_attention_has_delayed_scaling_beside_other_products(kind, largest, monkeypatch, heads):
    variables = {"8_RECIPE": "DelayedScaling", "8_FORMAT": "E4M3", "8DS_AMAX_HISTLEN": "3", "8DS_AMAX_ALGO": "max"}
    for name, value in variables.items():
        monkeypatch.setenv(f"NVTE_DPA_FP{name}", value)
    attention, upstream = te.DotProductAttention(2, 16, qkv_format="bshd"), torch.ones(1, 12, 32)
    results = step(attention, heads, kind(fp8_dpa=True), 2 * upstream.to(heads.device))
    assert_attends(results, heads.cpu().to(fp8.E4M3).float(), 2 * upstream)  # The first scales are 1.
    step(attention, heads / 2, kind(fp8_dpa=True), upstream.to(heads.device))
    forward, backward = (attention.fp8_meta[key] for key in ("scaling_fwd", "scaling_bwd"))
    assert forward.amax_history.shape[0] == 3
    torch.testing.assert_close(forward.scale[:3], 448 / heads.flatten(1).abs().amax(1))
    assert backward.scale[3] == largest / 2


@pytest.mark.parametrize(
    ("value", "kind"), [("DelayedScaling", Float8CurrentScaling), ("Float8CurrentScaling", DelayedScaling)]
)
def test_a_layer_mixes_two_recipes_and_restores_both(value, kind, monkeypatch, device):
    monkeypatch.setenv("NVTE_DPA_FP8_RECIPE", value)
    layer, loaded = (te.MultiheadAttention(32, 2, attention_dropout=0, device=device) for _ in range(2))
    x = torch.randn(12, 2, 32, device=device)
    for _ in range(2):
        with te.autocast(recipe=kind(fp8_mha=True)):
            y = layer(x)
        y.sum().backward()
    exact = layer(x)
    assert 0 < (y - exact).norm() / exact.norm() < 0.15
    has_state = ["scaling_fwd" in each.fp8_meta for each in (layer.core_attention, layer.proj)]
    assert has_state == [value == "DelayedScaling", value != "DelayedScaling"]
    loaded.load_state_dict(layer.state_dict())
    with torch.no_grad(), te.autocast(recipe=kind(fp8_mha=True)):
        assert torch.equal(loaded(x), layer(x))


def test_attentions_own_recipe_is_followed_when_compiled(monkeypatch, heads):
    monkeypatch.setenv("NVTE_DPA_FP8_RECIPE", "DelayedScaling")
    attention, recipe = te.DotProductAttention(2, 16, qkv_format="bshd"), Float8CurrentScaling(fp8_dpa=True)

    @torch.compile(fullgraph=True, backend="eager")
    def run(heads):
        with te.autocast(recipe=recipe):
            return attention(*heads.unbind())

    for size in (1, 3):
        run(size * heads)
        torch.testing.assert_close(attention.fp8_meta["scaling_fwd"].scale[0], 448 / (size * heads[0]).abs().max())


def test_an_unknown_recipe_for_attention_is_named(monkeypatch):
    monkeypatch.setenv("NVTE_DPA_FP8_RECIPE", "FP8")
    with pytest.raises(ValueError, match=r"NVTE_DPA_FP8_RECIPE is 'FP8'\. Set it to F16 or DelayedScaling or"):
        te.DotProductAttention(2, 16)


@pytest.mark.parametrize("is_set", [False, True])
def test_one_plus_gamma_in_the_weights_type(is_set, monkeypatch, device):
    """In BF16, 1 + gamma is 1 here. FP16 results tell the two apart."""
    monkeypatch.setenv("NVTE_ZERO_CENTERED_GAMMA_IN_WTYPE", str(int(is_set)))
    options = {"zero_centered_gamma": True, "params_dtype": torch.bfloat16, "device": device}
    norm, fused = te.RMSNorm(32, **options), te.LayerNormLinear(32, 8, return_layernorm_output=True, **options)
    for gamma in (norm.weight, fused.layer_norm_weight):
        gamma.data.fill_(7 * 2**-11)
    x = torch.randn(8, 32, device=device).half().requires_grad_()
    upstream, wide = torch.randn_like(x), x.detach().double().requires_grad_()
    factor = 1 if is_set else 1 + 7 * 2**-11
    for function, reference in ((norm, F.rms_norm), (lambda x: fused(x)[1], F.layer_norm)):
        with torch.autocast(device, torch.float16):
            y = function(x)
        exact = factor * reference(wide, (32,), eps=1e-5)
        pairs = (y, exact), (*torch.autograd.grad(y, x, upstream), *torch.autograd.grad(exact, wide, upstream.double()))
        assert all((actual - expected).norm() < 1e-3 * expected.norm() for actual, expected in pairs)


def test_sm_margins_reach_the_norms_inside_layers(monkeypatch, device):
    for margin, stem in enumerate(("FWD", "BWD", "INF"), 1):
        monkeypatch.setenv(f"NVTE_{stem}_LAYERNORM_SM_MARGIN", str(margin))
    layer, x = te.TransformerLayer(32, 32, 2, device=device).eval(), torch.randn(4, 2, 32, device=device)
    for trains, expected in ((True, (1, 2)), (False, (3, 2))):
        with torch.set_grad_enabled(trains):
            layer(x)
        (described,) = layer._blocks.values()
        assert [(block.forward_sm_margin, block.backward_sm_margin) for block in described.spec.blocks] == [
            expected
        ] * 2
