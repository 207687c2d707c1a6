"""A norm, two products and the activation between them, as one pass."""

from collections.abc import Mapping, Sequence

import jax
from jax.ad_checkpoint import checkpoint_name

from narrowgauge import _arguments
from narrowgauge.jax import _kernels, _normed, _norms, activation
from narrowgauge.jax._kernels import Kernel
from narrowgauge.jax._mesh import Axes
from narrowgauge.jax.collectives import CollectiveOp, CollectiveOpSet, _forward_of
from narrowgauge.jax.quantize import QuantizerSet, noop_quantizer_set

__all__ = ["layernorm_mlp"]


def layernorm_mlp(
    x: jax.Array,
    gamma: jax.Array,
    beta: jax.Array | None,
    kernels: Sequence[Kernel],
    biases: Sequence[jax.Array | None],
    norm_type: str,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    transpose_batch_sequence: bool = False,
    norm_input_axes: Axes = None,
    dot_1_input_axes: Axes = None,
    dot_2_input_axes: Axes = None,
    kernel_1_axes: Axes = None,
    kernel_2_axes: Axes = None,
    ffn1_ckpt_name: str = "ffn1",
    ffn2_ckpt_name: str = "ffn2",
    activation_type: Sequence[str] = ("gelu",),
    activation_params: Mapping[str, float] | None = None,
    collective_op_sets: Sequence[CollectiveOpSet] | None = None,
    quantizer_sets: Sequence[QuantizerSet] = (noop_quantizer_set, noop_quantizer_set),
    *,
    sm_margin: _norms.SmMargin = None,
) -> jax.Array:
    """The kernels are [width, len(activation_type), hidden] and [hidden, width], and each bias may be None.

    For `jax.checkpoint`, `ffn1_ckpt_name` names all that the backward pass needs, and `ffn2_ckpt_name` the result.
    """
    op = "layernorm_mlp"
    collectives = (None, None) if collective_op_sets is None else collective_op_sets
    pairs = {"kernels": kernels, "biases": biases, "collective_op_sets": collectives, "quantizer_sets": quantizer_sets}
    for name, pair in pairs.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            found = f"{len(pair)} items" if isinstance(pair, tuple | list) else _arguments.show(pair)
            raise ValueError(f"{op}: {name} is {found}. Pass a pair, with one for each product.")
    # Under sequence parallelism the pass has the one pair of collectives that an MLP can ask for.
    for index, usual in enumerate((CollectiveOp.ALL_GATHER, CollectiveOp.REDUCE_SCATTER)):
        name = f"collective_op_sets[{index}]"
        _arguments.choose(op, name, _forward_of(op, name, collectives[index]), (CollectiveOp.NONE, usual))
    activation._describe(op, activation_type, activation_params)
    count = len(activation_type)
    first, second = (_kernels.checked(op, f"kernels[{index}]", kernel) for index, kernel in enumerate(kernels))
    if first.ndim != 3 or first.shape[1] != count or second.shape[:1] != first.shape[2:]:
        raise ValueError(
            f"{op}: kernels have shapes {list(first.shape)} and {list(second.shape)}, and activation_type is "
            f"{activation_type!r}. Pass [width, {count}, hidden] and [hidden, width]."
        )
    products = (
        _normed.Product("kernels[0]", first, biases[0], quantizer_sets[0], kernel_1_axes, dot_1_input_axes),
        _normed.Product("kernels[1]", second, biases[1], quantizer_sets[1], kernel_2_axes, dot_2_input_axes),
    )
    norm = gamma, beta, norm_type, zero_centered_gamma, epsilon
    stages = _normed.Stages(op, norm, products, sm_margin, activation_type, activation_params, ffn1_ckpt_name)
    named: jax.Array = checkpoint_name(
        _normed.run(stages, x, norm_input_axes, transpose_batch_sequence), ffn2_ckpt_name
    )
    return named
