"""Norms, products and the MLP."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name

from narrowgauge import _arguments
from narrowgauge.jax import _mesh
from narrowgauge.jax._operands import as_array
from narrowgauge.jax.flax import _dropout, _parameters, _passes
from narrowgauge.jax.flax._base import TransformerEngineBase
from narrowgauge.jax.flax._parameters import Axes, Initializer, parameter
from narrowgauge.jax.flax._stages import Activation, Block, Function, Norm, Product, Weights
from narrowgauge.jax.layernorm import layernorm

__all__ = ["DenseGeneral", "LayerNorm", "LayerNormDenseGeneral", "LayerNormMLP", "TransformerEngineBase"]


def _checked_input(op: str, inputs: Any, axis: int | Sequence[int] = -1) -> jax.Array:
    x = as_array(op, "the input", inputs)
    if x.ndim == 0:
        raise ValueError(f"{op}: the input has shape []. Pass one with an axis of features.")
    if _as_tuple(axis) not in ((-1,), (x.ndim - 1,)):
        _arguments.only(op, "axis", axis, -1)
    return x


def _as_tuple(value: int | Iterable[int]) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, Iterable) else (value,)


def _dense_weights(module: "DenseGeneral | LayerNormDenseGeneral", inputs: Sequence[int]) -> Weights:
    op, init = type(module).__name__, module.kernel_init or _parameters.truncated_normal
    features = [_arguments.count(op, "features", size) for size in _as_tuple(module.features) or [()]]
    kernel = parameter(module, "kernel", init, [*inputs, *features], module.kernel_axes, module.dtype)
    bias = None
    if module.use_bias:
        bias = parameter(module, "bias", module.bias_init, features, module.bias_axes, module.dtype)
    adapter = _parameters.adapter(module, "", init, inputs, features)
    axes = module.kernel_axes[:1] + module.kernel_axes[len(inputs) :]
    return Weights(kernel.reshape(math.prod(inputs), *features), bias, adapter, axes)


class LayerNorm(nn.Module):
    """LayerNorm or RMSNorm over the last axis. Its parameters are `scale` and, for LayerNorm, `ln_bias`."""

    epsilon: float = 1e-6
    layernorm_type: str = "layernorm"
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Axes = ("embed",)
    dtype: Any = jnp.float32

    @nn.compact
    def _norm(self, width: int) -> Norm:
        return _parameters.norm(self, width, self.bias_init, self.bias_axes)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = _checked_input("LayerNorm", x)
        with _arguments.on_behalf_of("LayerNorm"):
            return layernorm(x, *self._norm(x.shape[-1]))


class DenseGeneral(TransformerEngineBase):
    """Contracts the input's `axis` with `kernel`, [*inputs, *features], and adds `bias`, [*features]."""

    features: int | Sequence[int]
    kernel_init: Initializer | None = None
    kernel_axes: Axes = ()
    use_bias: bool = True
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Axes = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: int | Sequence[int] = -1
    dtype: Any = jnp.float32
    input_axes: Axes = ()
    transpose_batch_sequence: bool = False  # It says which axis a mesh splits, where there are no logical axes.
    quantization_checkpoint_name: str | None = None

    @nn.compact
    def _weights(self, *inputs: int) -> Weights:
        return _dense_weights(self, inputs)

    @nn.compact
    def _product(self, *inputs: int) -> Product:
        weights = _dense_weights(self, inputs)
        quantizers = self.generate_quantizer_set(quantization_checkpoint_name=self.quantization_checkpoint_name)
        return Product((weights,), quantizers, self.input_axes)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        op, given = "DenseGeneral", _as_tuple(self.axis)
        x = _checked_input(op, inputs)
        if not given or len(_dropout.checked_axes(op, "axis", given, x.ndim)) != len(given):
            raise ValueError(f"{op}: axis is {self.axis!r}. Pass one or more different axes of the input.")
        contracted = [axis % x.ndim for axis in given]
        kept = [axis for axis in range(x.ndim) if axis not in contracted]
        product = self._product(*[x.shape[axis] for axis in contracted])
        if contracted != [x.ndim - 1]:
            axes = product.input_axes
            _mesh.check_axes(op, x.shape, axes)
            x = x.transpose(kept + contracted).reshape(*[x.shape[axis] for axis in kept], len(product.parts[0].kernel))
            product = product._replace(input_axes=axes and [axes[axis] for axis in kept + contracted[:1]])
        return _passes.run(op, x, [Block((product,), sequence_first=self.transpose_batch_sequence)])[0]


class LayerNormDenseGeneral(TransformerEngineBase):
    """`DenseGeneral` of `LayerNorm`, with the parameters of both. The norm's kernel writes the product's codes."""

    features: int | Sequence[int]
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: Axes = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes: Axes = ()
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Axes = ()
    return_layernorm_output: bool = False
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: int | Sequence[int] = -1
    dtype: Any = jnp.float32
    layernorm_input_axes: Axes | None = None
    dot_input_axes: Axes | None = None
    depth_scaling: float | None = None  # Divides the output.
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    @nn.compact
    def _block(self, width: int) -> Block:
        norm = _parameters.norm(self, width, self.ln_bias_init, self.ln_bias_axes) if self.enable_layernorm else None
        weights = _dense_weights(self, [width])
        quantizers = self.generate_quantizer_set(quantization_checkpoint_name=self.quantization_checkpoint_name)
        product = Product((weights,), quantizers, self.dot_input_axes)
        return Block((product,), norm, self.layernorm_input_axes, self.return_layernorm_output)

    def __call__(self, inputs: jax.Array) -> _passes.Outputs:
        """The output, and the norm's or None."""
        op = "LayerNormDenseGeneral"
        x = _checked_input(op, inputs, self.axis)
        block, factor = self._block(x.shape[-1])._replace(sequence_first=self.transpose_batch_sequence), None
        if self.depth_scaling is not None:
            factor = 1 / _arguments.number(op, "depth_scaling", self.depth_scaling, least=1e-30)
        return _passes.run(op, x, [block], factor=factor)


class LayerNormMLP(TransformerEngineBase):
    """A norm, a product with `wi_kernel`, [width, len(activations), intermediate_dim], and one with `wo_kernel`.

    Between them, each of `activations` takes its own matrix's output, and their results are multiplied: SwiGLU is
    `("silu", "linear")`. Those that have no kernel may be functions, or the names of Flax's.
    """

    intermediate_dim: int = 2048
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: Axes = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes_1: Axes = ("embed", "act", "mlp")
    kernel_axes_2: Axes = ("mlp", "embed")
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes_1: Axes = ("act", "mlp")
    bias_axes_2: Axes = ("embed",)
    return_layernorm_output: bool = False
    activations: Sequence[Function] = ("gelu",)
    activation_params: Mapping[str, float] | None = None
    intermediate_dropout_rng_name: str = "dropout"
    intermediate_dropout_rate: float = 0.0
    intermediate_hidden_dropout_dims: Sequence[int] = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: int | Sequence[int] = -1
    dtype: Any = jnp.float32
    layernorm_input_axes: Axes | None = None
    dot_1_input_axes: Axes | None = None
    dot_2_input_axes: Axes | None = None
    ffn1_ckpt_name: str = "ffn1"  # For `jax.checkpoint`: all that the backward pass needs,
    ffn2_ckpt_name: str = "ffn2"  # and the output.
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    @nn.compact
    def _block(self, shape: Sequence[int], deterministic: bool) -> Block:
        op, width = "LayerNormMLP", shape[-1]
        middle = Activation.checked(op, "activations", self.activations, self.activation_params)
        count, hidden = len(middle.functions), _arguments.count(op, "intermediate_dim", self.intermediate_dim)
        rate = _arguments.probability(op, "intermediate_dropout_rate", self.intermediate_dropout_rate)
        shared = self.intermediate_hidden_dropout_dims
        shared = _dropout.checked_axes(op, "intermediate_hidden_dropout_dims", shared, len(shape))

        def product(prefix: str, postfix: str, init: Initializer, shape: Sequence[int], *axes: Any) -> Product:
            kernel_axes, bias_axes, input_axes = axes
            kernel, bias = parameter(self, f"{prefix}kernel", init, shape, kernel_axes, self.dtype), None
            if self.use_bias:
                bias = parameter(self, f"{prefix}bias", self.bias_init, shape[1:], bias_axes, self.dtype)
            weights = Weights(kernel, bias, _parameters.adapter(self, prefix, init, shape[:1], shape[1:]), kernel_axes)
            quantizers = self.generate_quantizer_set(postfix, None, self.quantization_checkpoint_name)
            return Product((weights,), quantizers, input_axes)

        norm = _parameters.norm(self, width, self.ln_bias_init, self.ln_bias_axes) if self.enable_layernorm else None
        init = self.kernel_init or _parameters.truncated_normal
        first_axes = self.kernel_axes_1, self.bias_axes_1, self.dot_1_input_axes
        second_axes = self.kernel_axes_2, self.bias_axes_2, self.dot_2_input_axes
        products = (
            product("wi_", "_0", _parameters.stacked(*[init] * count), [width, count, hidden], *first_axes),
            product("wo_", "_1", init, [hidden, width], *second_axes),
        )
        dropout = _dropout.draw(self, self.intermediate_dropout_rng_name, deterministic, rate, shared)
        return Block(products, norm, self.layernorm_input_axes, self.return_layernorm_output, middle, dropout)

    def __call__(self, inputs: jax.Array, deterministic: bool = False) -> _passes.Outputs:
        """The output, and the norm's or None."""
        op = "LayerNormMLP"
        x = _checked_input(op, inputs, self.axis)
        block = self._block(x.shape, deterministic)._replace(sequence_first=self.transpose_batch_sequence)
        y, normed = _passes.run(op, x, [block], self.ffn1_ckpt_name)
        return checkpoint_name(y, self.ffn2_ckpt_name), normed
