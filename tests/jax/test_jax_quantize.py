"""Arrays that are kept quantized, and weights that are quantized in shards."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from narrowgauge import recipe
from narrowgauge.jax.dense import dense
from narrowgauge.jax.quantize import QuantizerFactory, ScalingMode, gather_quantized, partial_amax, partial_cast
from support.jax_arrays import assert_close, assert_equal, normal, with_gradients

MXFP8 = QuantizerFactory.create_set(fp8_recipe=recipe.MXFP8BlockScaling())


def mxfp8(x):
    """Each 32 of a row take the least power of two that brings them within 448."""
    blocks = x.astype(np.float64).reshape(len(x), -1, 32)
    scales = 2.0 ** np.ceil(np.log2(np.abs(blocks).max(-1, keepdims=True) / 448)).clip(-127)
    return ((blocks / scales).astype(jnp.float8_e4m3fn).astype(np.float64) * scales).reshape(x.shape)


def test_mxfp8_in_both_orientations_and_at_its_least_scale(device):
    """XLA's threads flush denormals to zero, which 2^-127 is."""
    (x,) = normal(0, (32, 64))
    x[0] *= np.float32(2.0**-124)

    @jax.jit
    def values(x):
        stored = QuantizerFactory.create(scaling_mode=ScalingMode.MXFP8_1D_SCALING).quantize(x)
        return stored.dequantize(), dataclasses.replace(stored, rowwise=None).dequantize()

    rowwise, columnwise = values(x)
    np.testing.assert_array_equal(rowwise, mxfp8(x))
    np.testing.assert_array_equal(columnwise, mxfp8(x.T).T)


def test_a_quantized_kernel_gives_what_its_array_would_and_never_reads_it(device):
    x, kernel = normal(0, (32, 64), (64, 2, 16))
    stored = MXFP8.kernel.quantize(kernel, flatten_axis=1)
    expected = with_gradients(lambda x, kernel: dense(x, kernel, quantizer_set=MXFP8), x, kernel)
    unread = np.full_like(kernel, np.nan)
    assert_equal(
        with_gradients(lambda x, w: dense(x, stored.standing_for(w), quantizer_set=MXFP8), x, unread), expected
    )
    assert_close(expected[0], (mxfp8(x) @ mxfp8(kernel.reshape(64, 32).T).T).reshape(32, 2, 16))


@pytest.mark.parametrize("columnwise", [False, True])
def test_shards_that_cut_through_blocks_join_to_the_whole(columnwise, device):
    (weight,) = normal(0, (64, 32))
    cuts = [0, 45, 45, 1100, weight.size]

    @jax.jit
    def cast(weight):
        shards = [(weight.ravel()[start:end], start) for start, end in itertools.pairwise(cuts)]
        rest = weight.shape, MXFP8.kernel
        amax = jnp.stack([partial_amax(*shard, *rest, columnwise) for shard in shards]).max(0)
        pieces = [partial_cast(*shard, *rest, amax, columnwise) for shard in shards]
        whole = MXFP8.kernel.quantize(weight, not columnwise, columnwise)
        codes = jnp.concatenate([piece[0] for piece in pieces]).reshape(weight.shape)
        lines = {"columnwise": whole.columnwise} if columnwise else {"rowwise": whole.rowwise}
        joined = {"data": codes.T if columnwise else codes, "scale_inv": pieces[1][1]}
        return dataclasses.replace(whole, **{way: each._replace(**joined) for way, each in lines.items()}).dequantize()

    np.testing.assert_array_equal(cast(weight), mxfp8(weight.T).T if columnwise else mxfp8(weight))


@pytest.mark.parametrize(
    "chosen",
    [
        recipe.MXFP8BlockScaling(),
        recipe.Float8CurrentScaling(),
        recipe.NVFP4BlockScaling(disable_stochastic_rounding=True),
    ],
    ids=["mxfp8", "current", "nvfp4"],
)
def test_primary_weights_cross_the_mesh_as_codes(chosen):
    """Each device has 16 of the kernel's rows, which is half of an MXFP8 block."""
    quantizers = QuantizerFactory.create_set(fp8_recipe=chosen)
    x, kernel = normal(0, (128, 64), (64, 32))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("fsdp",))

    def gathered(x, shard):
        return dense(x, gather_quantized(shard, kernel.shape, quantizers.kernel, "fsdp"), quantizer_set=quantizers)

    def whole(x, kernel):
        return dense(x, kernel, quantizer_set=quantizers)

    ours = jax.shard_map(gathered, mesh=mesh, in_specs=P("fsdp"), out_specs=P("fsdp"))
    theirs = jax.shard_map(whole, mesh=mesh, in_specs=(P("fsdp"), P()), out_specs=P("fsdp"))
    assert_close(with_gradients(ours, x, kernel), with_gradients(theirs, x, kernel), 1e-6)
    text = jax.jit(jax.grad(lambda *arrays: ours(*arrays).sum(), (0, 1))).lower(x, kernel).as_text()
    gathers = [line for line in text.splitlines() if "all_gather" in line]
    assert gathers
    assert all(line.endswith("xui8>") for line in gathers)
