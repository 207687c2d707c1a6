"""Activations, plain and gated."""

from collections.abc import Mapping, Sequence

import jax

from narrowgauge import _activations, _arguments, _specs
from narrowgauge._specs import chain
from narrowgauge.jax import _cuts, _mesh, sharding
from narrowgauge.jax._operands import as_array
from narrowgauge.jax._quantized_call import QuantizedCall
from narrowgauge.jax.quantize import Quantizer

__all__ = ["activation"]

_NAMES = {
    ("gelu",): "gelu",
    ("gelu", "linear"): "geglu",
    ("quick_gelu",): "qgelu",
    ("quick_gelu", "linear"): "qgeglu",
    ("relu",): "relu",
    ("relu", "linear"): "reglu",
    ("squared_relu",): "srelu",
    ("squared_relu", "linear"): "sreglu",
    ("silu",): "silu",
    ("silu", "linear"): "swiglu",
    ("clamped_silu", "clamped_linear"): "clamped_swiglu",
}


def _describe(op: str, activation_type: Sequence[str], params: Mapping[str, float] | None) -> _specs.Activation:
    key = tuple(activation_type) if isinstance(activation_type, list) else activation_type
    _arguments.choose(op, "activation_type", key, _NAMES)
    name = _NAMES[tuple(key)]
    return _specs.Activation(name, **_activations.checked_params(op, name, params))


def activation(
    x: jax.Array,
    activation_type: Sequence[str],
    quantizer: Quantizer | None = None,
    act_params: Mapping[str, float] | None = None,
) -> jax.Array:
    """From [..., len(activation_type), width] to [..., width]: the product of each function on its own row.

    The type is such as `("gelu",)` or `("silu", "linear")`. `act_params` may set the "limit" and "alpha" of
    `("clamped_silu", "clamped_linear")`. With `quantizer`, the result is rounded to the values of its codes.
    """
    op = "activation"
    options = chain.Activate(_describe(op, activation_type, act_params), False)
    x, count = as_array(op, "the input", x), len(activation_type)
    if x.ndim < 2 or x.shape[-2] != count:
        raise ValueError(
            f"{op}: the input has shape {list(x.shape)}, but activation_type is {activation_type!r}. Pass one of "
            f"[..., {count}, width]."
        )

    def activate(x: jax.Array, quantizer: Quantizer | None) -> jax.Array:
        call = QuantizedCall(op)
        slot = call.add("the input", x.reshape(*x.shape[:-2], count * x.shape[-1]))
        stages = chain.stage(op, options), *call.add_rounding(quantizer)
        return call(chain.ChainPass(slot, stages, None, None, False))[0]

    if (mesh := _mesh.Mesh.of(op, x)) is None:
        return activate(x, quantizer)
    *tokens, _, width = mesh.split(x, None, _mesh.usual_tokens(x.ndim, channels=(None, sharding.HIDDEN_TP_AXES)))
    return _cuts.by_shares(mesh, activate, [_mesh.Placed(x, (*tokens, (), width))], quantizer, (*tokens, width))
