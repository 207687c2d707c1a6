"""LayerNorm and RMSNorm."""

import jax

from narrowgauge._specs import chain
from narrowgauge.jax import _cuts, _mesh, _norms
from narrowgauge.jax._blocks import compute_dtype
from narrowgauge.jax._operands import as_array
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
    op = "layernorm"

    def normalize(x: jax.Array, gamma: jax.Array, beta: jax.Array | None, quantizer: Quantizer | None) -> jax.Array:
        call = QuantizedCall(op)
        slot = call.add("the input", x)
        norm = _norms.describe(call, gamma, beta, norm_type, zero_centered_gamma, epsilon)
        stage = chain.stage(op, chain.Normalize(norm, *_norms.sm_margins(op, sm_margin)))
        return call(chain.ChainPass(slot, (stage, *call.add_rounding(quantizer)), None, compute_dtype(x), False))[0]

    x, gamma = as_array(op, "the input", x), as_array(op, "gamma", gamma)
    if (mesh := _mesh.Mesh.of(op, x, gamma)) is None or gamma.ndim > x.ndim:
        return normalize(x, gamma, beta, quantizer)
    tokens = mesh.split(x, None, _mesh.usual_tokens(x.ndim, channels=[None] * gamma.ndim))[: x.ndim - gamma.ndim]
    return _cuts.by_shares(mesh, normalize, (_mesh.Placed(x, tokens), gamma, beta), quantizer, tokens)
