"""A norm and a product, as one pass."""

import jax

from narrowgauge.jax import _kernels, _normed, _norms
from narrowgauge.jax._kernels import Kernel
from narrowgauge.jax._mesh import Axes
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
    product = _normed.Product(
        "kernel", _kernels.checked(op, "kernel", kernel), bias, quantizer_set, kernel_axes, dot_input_axes
    )
    stages = _normed.Stages(op, (gamma, beta, norm_type, zero_centered_gamma, epsilon), (product,), sm_margin)
    return _normed.run(stages, x, layernorm_input_axes, transpose_batch_sequence)
