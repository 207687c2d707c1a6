"""LayerNorm and RMSNorm."""

import jax

from narrowgauge._specs import chain
from narrowgauge.jax import _norms
from narrowgauge.jax._blocks import compute_dtype
from narrowgauge.jax._quantized_call import QuantizedCall
from narrowgauge.jax.quantize import Quantizer

__all__ = ["layernorm"]


def layernorm(
    x: jax.Array,
    gamma: jax.Array,
    beta: jax.Array | None,
    norm_type: str,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    quantizer: Quantizer | None = None,
    *,
    sm_margin: _norms.SmMargin = None,
) -> jax.Array:
    """The "layernorm" or "rmsnorm" over as many trailing axes as `gamma` has, in the dtype of `x`.

    With `zero_centered_gamma` the factor is `1 + gamma`. With `quantizer`, the result is rounded to the values that
    its codes would have. `sm_margin` is how many multiprocessors the kernels leave for other work: a number, or one
    for "forward" or "backward".
    """
    call = QuantizedCall(op := "layernorm")
    slot = call.add("the input", x)
    norm = _norms.describe(call, gamma, beta, norm_type, zero_centered_gamma, epsilon)
    stages = chain.stage(op, chain.Normalize(norm, *_norms.sm_margins(op, sm_margin))), *call.add_rounding(quantizer)
    return call(chain.ChainPass(slot, stages, None, compute_dtype(call.arrays[0]), False))[0]
