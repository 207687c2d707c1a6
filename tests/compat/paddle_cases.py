"""`transformer_engine.paddle`. test_te_paddle.py runs these."""

import importlib
import operator
import os
import pickle
from pathlib import Path

import numpy as np
import paddle
import pytest
import safetensors.numpy
import transformer_engine.paddle as te
from transformer_engine.common.recipe import DelayedScaling

import narrowgauge.paddle as ng
from narrowgauge.paddle._call import Call
from support.fuzzing import damaged, fuzz
from support.paddle_signatures import SIGNATURES, assert_signature

PATHS = {
    "fp8": "fp8_autocast",
    "recompute": "recompute",
    "layer": """Linear LayerNorm LayerNormLinear LayerNormMLP FusedScaleMaskSoftmax DotProductAttention
        MultiHeadAttention TransformerLayer RotaryPositionEmbedding""",
    "layer.attention": "DotProductAttention MultiHeadAttention RotaryPositionEmbedding",
    "layer.layernorm": "LayerNorm",
    "layer.layernorm_linear": "LayerNormLinear",
    "layer.layernorm_mlp": "LayerNormMLP",
    "layer.linear": "Linear",
    "layer.softmax": "FusedScaleMaskSoftmax",
    "layer.transformer": "TransformerLayer",
}
X = np.random.default_rng(0).standard_normal((2, 6, 16), np.float32)
MASK = np.broadcast_to(np.arange(6) >= 2, (2, 1, 6, 6)).copy()
RECIPE = DelayedScaling(amax_history_len=3, interval=1)


@pytest.fixture
def passes(monkeypatch):
    """The description of each pass that runs."""
    seen, run = [], Call.__call__
    monkeypatch.setattr(Call, "__call__", lambda call, spec: seen.append(spec) or run(call, spec))
    return seen


@pytest.mark.parametrize("path", PATHS)
def test_each_name_is_in_its_submodule_too(path):
    module = importlib.import_module(f"transformer_engine.paddle.{path}")
    assert all(getattr(module, name) is getattr(te, name) for name in PATHS[path].split())


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert_signature(te.layer.rmsnorm.RMSNorm if name == "RMSNorm" else operator.attrgetter(name)(te), name)


def causal_softmax(scores):
    weights = np.tril(np.exp(np.float64(scores)))
    return weights / weights.sum(-1, keepdims=True)


def test_a_mask_is_not_read_under_causal():
    heads, mask = X.reshape(2, 6, 2, 8), paddle.to_tensor(MASK)
    scores = np.einsum("bqhd,bkhd->bhqk", heads, heads) / np.float32(8**0.5)
    found = te.DotProductAttention(2, 8, attention_dropout=0)(*[paddle.to_tensor(heads)] * 3, mask)
    np.testing.assert_allclose(found, np.einsum("bhqk,bkhd->bqhd", causal_softmax(scores), heads), atol=1e-5)
    softmax = te.FusedScaleMaskSoftmax(attn_mask_type="causal", mask_func=None, softmax_in_fp32=True)
    np.testing.assert_allclose(softmax(paddle.to_tensor(scores), mask), causal_softmax(scores), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "sizes", "type_name"),
    [("MultiHeadAttention", (16, 2), "attn_mask_type"), ("TransformerLayer", (16, 32, 2), "self_attn_mask_type")],
)
@pytest.mark.parametrize("kind", ["causal", "padding"])
def test_layers_are_one_native_pass_without_what_the_original_does_not_read(name, sizes, type_name, kind, passes):
    served, native = (getattr(front, name)(*sizes, **{type_name: kind}) for front in (te, ng))
    native.set_state_dict(served.state_dict())
    x, mask = paddle.to_tensor(X), paddle.to_tensor(MASK)
    for layer in (served, native):
        layer.eval()
    found = served(x, attention_mask=mask, encoder_output=x)
    np.testing.assert_array_equal(found, native(x, None if kind == "causal" else mask))
    assert passes[:1] == passes[1:]


def test_the_environment_reaches_the_passes(monkeypatch, passes):
    variables = {"FUSED_ATTN": 0, "ALLOW_NONDETERMINISTIC_ALGO": 0, "DISABLE_RECOMPUTE": 1}
    for name, value in (variables | {"FWD_LAYERNORM_SM_MARGIN": 3, "BWD_LAYERNORM_SM_MARGIN": 5}).items():
        monkeypatch.setenv(f"NVTE_{name}", str(value))
    te.LayerNorm(16)(te.TransformerLayer(16, 32, 2)(paddle.to_tensor(X)))
    layer, norm = passes
    assert {(each.forward_sm_margin, each.backward_sm_margin) for each in (*layer.blocks, norm)} == {(3, 5)}
    attention = layer.blocks[0].attention[0]
    assert (attention.backend, attention.deterministic) == ("tiled", True)
    with pytest.raises(RuntimeError, match="recompute: NVTE_DISABLE_RECOMPUTE is set"):
        te.recompute(paddle.sin, paddle.to_tensor(X))


def trained(layer):
    with te.fp8_autocast(enabled=True, fp8_recipe=RECIPE):
        y = te.recompute(layer, paddle.to_tensor(X))
    y.sum().backward()
    return layer


def as_stored(state):
    return paddle.to_tensor(np.frombuffer(pickle.dumps(state), np.uint8))


def test_a_layer_alone_saves_the_originals_pickle():
    assert pickle.loads(te.Linear(16, 8).state_dict()["fp8_state"].numpy().tobytes()) is None
    stored = trained(te.Linear(16, 8)).state_dict()
    assert list(stored) == ["weight", "bias", "fp8_state"]
    state = pickle.loads(stored["fp8_state"].numpy().tobytes())
    assert state["scaling_fwd"]["scale"][0] == pytest.approx(448 / np.abs(X).max())
    assert state["scaling_bwd"]["scale_inv"][0] == pytest.approx(1 / 57344)
    assert (state["scaling_fwd"]["amax_history"].shape, state["scaling_bwd"]["amax_history"].shape) == ((3, 3), (3, 2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["Linear", "LayerNormLinear", "LayerNormMLP"])
@pytest.mark.parametrize("is_alone", [True, False])
def test_state_returns_from_a_file_alone_and_in_a_model(name, is_alone, tmp_path):
    saved, loaded = trained(getattr(te, name)(16, 8)), getattr(te, name)(16, 8)
    wrap = (lambda layer: layer) if is_alone else paddle.nn.Sequential
    paddle.save(wrap(saved).state_dict(), str(tmp_path / "state"))
    assert wrap(loaded).set_state_dict(paddle.load(str(tmp_path / "state"))) == ([], [])
    for way, state in saved.fp8_meta.items():
        np.testing.assert_array_equal(loaded.fp8_meta[way].scale, state.scale)
        np.testing.assert_array_equal(loaded.fp8_meta[way].amax_history, state.amax_history)


STORED = Path(__file__).parents[1] / "formats/stored/paddle-1"


def test_the_file_of_version_1():
    expected, layer = safetensors.numpy.load_file(STORED / "expected.safetensors"), te.Linear(16, 16)
    assert layer.set_state_dict(paddle.load(str(STORED / "served.pdparams"))) == ([], [])
    for way in ("fwd", "bwd"):
        np.testing.assert_array_equal(layer.fp8_meta[f"scaling_{way}"].scale, expected[f"scale_{way}"])
    np.testing.assert_allclose(layer(paddle.to_tensor(expected["x"])), expected["y.served"], rtol=0, atol=5e-3)


@pytest.mark.filterwarnings("ignore:Skip loading")
def test_a_damaged_pickle_is_named_or_leaves_usable_scales():
    state, layer = paddle.load(str(STORED / "served.pdparams"), return_numpy=True), te.Linear(16, 16)

    def check(draw):
        message = None
        try:
            layer.set_state_dict(state | {"fp8_state": np.frombuffer(damaged(draw, state["fp8_state"]), np.uint8)})
        except ValueError as error:
            message = str(error)
        assert message is None or message.startswith("Linear: ")
        assert all((each.scale.numpy() > 0).all() for each in layer.fp8_meta.values())
        return message is None

    fuzz(check, 300)


class Command:
    def __reduce__(self):
        return os.getcwd, ()


@pytest.mark.parametrize(
    ("state", "reason"),
    [(Command(), "getcwd"), ({}, "scaling_fwd"), ({"fp8_meta_version": 2}, "version is 2.*Upgrade")],
)
def test_a_pickle_of_anything_else_loads_nothing(state, reason):
    layer = te.Linear(16, 8)
    with pytest.raises(ValueError, match=f"Linear: fp8_state cannot be read .*{reason}"):
        layer.set_state_dict({"bias": paddle.ones([8]), "fp8_state": as_stored(state)})
    assert not layer.bias.numpy().any()


def test_fp8_is_native_only_on_a_gpu():
    is_native, reason = te.fp8.is_fp8_available()
    assert is_native == (not reason)
    assert "emulated" in reason or paddle.get_device() != "cpu"
