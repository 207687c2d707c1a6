"""A pass under each of JAX's transformations, with delayed scaling's state, and outside the process that traced it."""

import functools
import json
import os
import subprocess
import sys

import jax
import jax.experimental.custom_partitioning
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import narrowgauge.jax as ng
from narrowgauge import recipe
from narrowgauge.jax.dense import dense
from narrowgauge.jax.quantize import QuantizerFactory
from support.jax_arrays import assert_close, assert_equal, assert_matches_float64, in_float64, normal, with_gradients

DELAYED = recipe.DelayedScaling(amax_history_len=3)


def plain(x, kernel, bias):
    return x @ kernel + bias


def mesh():
    return jax.sharding.Mesh(jax.devices("cpu"), ("data",))


def scanned(layer):
    return lambda x, kernels, biases: jax.lax.scan(lambda x, own: (layer(x, *own), x.sum()), x, (kernels, biases))


@pytest.mark.parametrize(
    ("transform", "shapes"),
    [
        (jax.jit, [(5, 7), (7, 3), (3,)]),
        (jax.checkpoint, [(5, 7), (7, 3), (3,)]),
        (lambda f: jax.vmap(f, (1, None, 0)), [(5, 2, 7), (7, 3), (2, 3)]),
        (lambda f: scanned(jax.checkpoint(f)), [(5, 4), (3, 4, 4), (3, 4)]),
    ],
    ids=["jit", "remat", "vmap", "scan"],
)
def test_transformations(transform, shapes, device):
    assert_matches_float64(transform(dense), transform(plain), *normal(0, *shapes))


def test_eager_and_for_each_argument_in_turn(device):
    """One jitted function is differentiated for one argument, then another, and only then run backward."""
    x, kernel, bias, upstream = normal(0, (5, 7), (7, 3), (3,), (5, 3))
    assert_close(dense(x, kernel, bias), plain(x, kernel, bias))
    assert_close(jax.vjp(dense, x, kernel)[1](upstream), (upstream @ kernel.T, x.T @ upstream))
    jitted = jax.jit(dense)
    _, for_x = jax.vjp(lambda x: jitted(x, kernel, bias), x)
    _, for_kernel = jax.vjp(lambda kernel: jitted(x, kernel, bias), kernel)
    assert_close([*for_x(upstream), *for_kernel(upstream)], [upstream @ kernel.T, x.T @ upstream])


def test_backward_computes_only_the_gradients_that_are_asked_for():
    x, kernel = normal(0, (5, 7), (7, 3))
    text = jax.jit(jax.grad(lambda x, kernel: dense(x, kernel).sum())).lower(x, kernel).as_text()
    results = [line.rsplit("->", 1)[1] for line in text.splitlines() if "narrowgauge_pass" in line]
    assert "5x7xf32" in results[-1]
    assert "7x3xf32" not in results[-1]
    assert "transpose" not in text.replace("transposed", "")


def test_shard_map_on_eight_devices():
    sharded = jax.shard_map(dense, mesh=mesh(), in_specs=(P("data"), P(), P()), out_specs=P("data"))
    arrays = normal(0, (24, 7), (7, 3), (3,))
    assert_close(with_gradients(sharded, *arrays), in_float64(plain, *arrays))


def test_planned_for_each_shard_under_the_partitioner():
    rows = jax.NamedSharding(mesh(), P("data"))
    product = jax.experimental.custom_partitioning.custom_partitioning(lambda x, kernel: dense(x, kernel))
    product.def_partition(
        lambda mesh, arguments, result: (mesh, dense, rows, (rows, jax.NamedSharding(mesh, P()))),
        sharding_rule="m k, k n -> m n",
    )
    x, kernel = normal(0, (24, 7), (7, 3))
    compiled = jax.jit(product).lower(jax.device_put(x, rows), kernel).compile()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(jax.device_put(x, rows), kernel), x @ kernel)


def quantized(x, kernel, quantizers):
    return dense(x, kernel, quantizer_set=quantizers)


def expected_state(*amaxes):
    """After one step from the first state: the scale is the format's largest value over amax, which sits last."""
    state = {}
    for name, amax, largest in zip(("x", "kernel", "grad"), amaxes, (448, 448, 57344), strict=True):
        state |= {f"{name}_scale": np.float32([largest]) / amax, f"{name}_amax_history": np.float32([0, 0, amax])}
    return state


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        jax.checkpoint,
        lambda f: lambda x, *rest: jax.vmap(f, (0, None, None))(x.reshape(2, 8, -1), *rest).reshape(16, -1),
        lambda f: jax.shard_map(f, mesh=mesh(), in_specs=(P("data"), P(), P()), out_specs=P("data")),
    ],
    ids=["jit", "remat", "vmap", "shard_map"],
)
def test_the_gradient_of_delayed_scalings_state_is_its_next_value(transform):
    """Examples and shards that share a state give it their largest amax, and not their sum."""
    x, kernel, upstream = normal(0, (16, 7), (7, 3), (16, 3))
    loss = lambda kernel, quantizers: (transform(quantized)(x, kernel, quantizers) * upstream).sum()  # noqa: E731
    _, after = jax.jit(jax.grad(loss, (0, 1)))(kernel, QuantizerFactory.create_set(fp8_recipe=DELAYED))
    assert_equal(after.state(), expected_state(*(np.abs(array).max() for array in (x, kernel, upstream))))


@pytest.mark.parametrize("over", [jax.vmap, lambda f: lambda *each: jax.lax.map(lambda own: f(*own), each)])
def test_mapped_and_scanned_layers_have_a_state_each(over, device):
    x, kernel, upstream = normal(0, (2, 4, 7), (2, 7, 3), (2, 4, 3))
    first = jax.tree.map(lambda leaf: np.stack([leaf] * 2), QuantizerFactory.create_set(fp8_recipe=DELAYED))
    _, after = jax.jit(jax.grad(lambda *own: (over(quantized)(x, *own) * upstream).sum(), (0, 1)))(kernel, first)
    for layer in range(2):
        amaxes = (np.abs(array[layer]).max() for array in (x, kernel, upstream))
        assert_equal({name: np.asarray(leaf)[layer] for name, leaf in after.state().items()}, expected_state(*amaxes))


def test_state_is_right_where_xla_drops_a_calls_aliases(device, monkeypatch):
    """As JAX 0.11.2 does on a GPU, for a call in a loop."""
    ffi_call = jax.ffi.ffi_call
    monkeypatch.setattr(jax.ffi, "ffi_call", lambda *given, input_output_aliases, **rest: ffi_call(*given, **rest))
    x, kernel, upstream = normal(0, (6, 7), (7, 3), (6, 3))
    loss = lambda kernel, quantizers: (quantized(x, kernel, quantizers) * upstream).sum()  # noqa: E731
    _, after = jax.jit(jax.grad(loss, (0, 1)))(kernel, QuantizerFactory.create_set(fp8_recipe=DELAYED))
    assert_equal(after.state(), expected_state(*(np.abs(array).max() for array in (x, kernel, upstream))))


def test_jit_traces_again_under_another_recipe():
    layer = jax.jit(lambda x, kernel: quantized(x, kernel, QuantizerFactory.create_set()))
    x, kernel = normal(0, (5, 7), (7, 3))
    assert_close(layer(x, kernel), x @ kernel)
    with ng.autocast(True, DELAYED):
        rounded = (array.astype(jnp.float8_e4m3fn).astype(np.float32) for array in (x, kernel))
        assert_close(layer(x, kernel), np.matmul(*rounded))
        with ng.autocast():
            assert_close(layer(x, kernel), x @ kernel)


def test_a_named_checkpoint_spares_the_second_forward_pass():
    def passes(policy):
        quantizers = QuantizerFactory.create_set(fp8_recipe=recipe.Float8CurrentScaling(), checkpoint_name="codes")
        layer = jax.checkpoint(functools.partial(quantized, quantizers=quantizers), policy=policy)
        step = jax.jit(jax.value_and_grad(lambda x, kernel: layer(x, kernel).sum(), (0, 1)))
        return step.lower(*normal(0, (5, 7), (7, 3))).as_text().count("custom_call @narrowgauge_pass")

    assert (passes(None), passes(jax.checkpoint_policies.save_only_these_names("codes"))) == (3, 2)


ELSEWHERE = """
import json, sys
import jax, numpy as np
import narrowgauge.jax
exported = jax.export.deserialize(bytearray(sys.stdin.buffer.read()))
gradients = exported.call(np.ones((5, 7), np.float32), np.full((7, 3), 2, np.float32))
print(json.dumps([[g.tolist() for g in gradients], sorted({"torch", "tvm_ffi", "flax"} & set(sys.modules))]))
"""


def test_an_exported_program_runs_in_a_process_that_never_traced_it_and_has_no_pytorch():
    quantizers = QuantizerFactory.create_set(fp8_recipe=recipe.MXFP8BlockScaling())
    step = jax.jit(jax.grad(lambda x, kernel: quantized(x, kernel, quantizers).sum(), (0, 1)))
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("narrowgauge_pass")]
    exported = jax.export.export(step, platforms=["cpu"], disabled_checks=unchecked)(*normal(0, (5, 7), (7, 3)))
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.path.dirname(ng.__path__[0]) + "/.."}
    output = subprocess.check_output([sys.executable, "-c", ELSEWHERE], input=exported.serialize(), env=environment)
    assert json.loads(output) == [[[[6.0] * 7] * 5, [[5.0] * 3] * 7], []]


def test_a_program_traced_with_other_buffers(monkeypatch, device):
    """As on another GPU: more workspace is found, and a saved arena that is too small is refused."""
    describe = ng._library.describe
    quantizers = QuantizerFactory.create_set(fp8_recipe=recipe.Float8CurrentScaling())
    arrays = normal(0, (5, 7), (7, 3))
    run = lambda: with_gradients(functools.partial(quantized, quantizers=quantizers), *arrays)  # noqa: E731
    expected = run()
    monkeypatch.setattr(ng._library, "describe", lambda *request: describe(*request) | {"workspace_bytes": 0})
    assert_equal(run(), expected)
    monkeypatch.setattr(ng._library, "describe", lambda *request: describe(*request) | {"saved_bytes": 0})
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"dense: it runs on .+ traced for another kind of device"):
        jax.block_until_ready(run())
