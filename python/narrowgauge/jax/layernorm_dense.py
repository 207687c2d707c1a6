"""A norm and a product, as one pass."""

import jax

from narrowgauge import _specs
from narrowgauge.jax import _kernels, _norms
from narrowgauge.jax._blocks import Blocks
from narrowgauge.jax._kernels import Axes, Kernel
from narrowgauge.jax.quantize import QuantizerSet, noop_quantizer_set

__all__ = ["layernorm_dense"]


def layernorm_dense(
    x: jax.Array,
    kernel: Kernel,
    gamma: jax.Array,
    beta: jax.Array | None,
    bias: jax.Array | None = None,
    norm_type: str = "layernorm",
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    transpose_batch_sequence: bool = False,
    layernorm_input_axes: Axes = None,
    dot_input_axes: Axes = None,
    kernel_axes: Axes = None,
    quantizer_set: QuantizerSet = noop_quantizer_set,
    *,
    sm_margin: _norms.SmMargin = None,
) -> jax.Array:
    """`dense` of `layernorm`, with a kernel of [width, *features]. The norm's kernel writes the product's codes."""
    op = "layernorm_dense"
    _kernels.refuse_sharding(
        op, layernorm_input_axes=layernorm_input_axes, dot_input_axes=dot_input_axes, kernel_axes=kernel_axes
    )
    blocks, kernel = Blocks(op, x), _kernels.checked(op, "kernel", kernel)
    norm = blocks.add_norm(gamma, beta, norm_type, zero_centered_gamma, epsilon)
    linear = _kernels.add(blocks, "kernel", kernel, bias, quantizer_set)
    return blocks.run([_specs.Block((linear,), norm)], sm_margin)[0].reshape((*x.shape[:-1], *kernel.shape[1:]))
