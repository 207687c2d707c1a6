"""Flax variables and an exported call that this release wrote, and those of a later one."""

import json

import flax.linen
import flax.serialization
import jax
import numpy as np
import pytest
import stored_files as stored

import narrowgauge.jax as ng
from narrowgauge.jax import _library
from support.jax_setup import device, on_the_cpu_unless_asked  # noqa: F401

DELAYED = stored.RECIPES["delayed"]


@pytest.fixture
def variables():
    return flax.serialization.msgpack_restore((stored.STORED / "flax-1/variables.msgpack").read_bytes())


def test_flax_1(variables, device):  # noqa: F811
    layer, values = stored.flax_layer(), stored.expected("flax-1")
    x, y = values["x"].numpy(), values["y"].numpy()
    with ng.autocast(True, DELAYED):
        fresh = flax.linen.unbox(jax.eval_shape(lambda: layer.init(jax.random.key(0), x, deterministic=True)))
    assert jax.tree.map(np.shape, fresh) == jax.tree.map(np.shape, variables)
    found = jax.jit(lambda params, x: layer.apply({"params": params}, x, deterministic=True))(variables["params"], x)
    np.testing.assert_allclose(found, y, rtol=0, atol=2e-3 * np.abs(y).max())
    # A stored scale takes the stored amax to half of E4M3's largest value, since the margin is 1.
    state = ng.quantize.QuantizerFactory.create_set(fp8_recipe=DELAYED).with_state(variables["fp8_metas"]["mlp"], "_0")
    np.testing.assert_allclose(state.x.scale * state.x.amax_history[-1], 224, rtol=1e-6)


def test_a_newer_version_is_refused(variables):
    variables["fp8_metas"]["mlp"] = later = {"fp8_meta_version": np.float32(2)}
    layer, x = stored.flax_layer(), np.zeros((2, 8, stored.WIDTH), np.float32)
    with ng.autocast(True, DELAYED), pytest.raises(ValueError, match=r"fp8_metas/mlp/fp8_meta_version, .* Upgrade"):
        jax.eval_shape(lambda variables: layer.apply(variables, x, deterministic=True), variables)
    with pytest.raises(ValueError, match=r"with_state: the state has fp8_meta_version, .* Upgrade"):
        ng.quantize.QuantizerFactory.create_set(fp8_recipe=DELAYED).with_state(later)


def test_exported_1():
    """The custom call that `dense` of [5, 7] and [7, 3] leaves in a program."""
    request = (stored.STORED / "exported-1/jax.json").read_text()
    x, kernel = np.arange(35, dtype=np.float32).reshape(5, 7), np.arange(21, dtype=np.float32).reshape(7, 3)
    plan = _library.describe(request, None)
    arenas = [jax.ShapeDtypeStruct([plan[name]], np.uint8) for name in ("saved_bytes", "workspace_bytes")]
    call = jax.ffi.ffi_call("narrowgauge_pass", [jax.ShapeDtypeStruct([5, 3], np.float32), *arenas])
    np.testing.assert_array_equal(call(x, kernel, request=request, aliases=np.zeros(0, np.int32))[0], x @ kernel)


def test_a_newer_exported_call_is_refused():
    with pytest.raises(ValueError, match=r"version of a pass .* is 2, and this release reads version 1\. Upgrade"):
        _library.describe(json.dumps({"version": 2}), None)
