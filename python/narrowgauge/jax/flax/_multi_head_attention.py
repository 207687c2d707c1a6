"""Attention with its projections."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name

from narrowgauge import _arguments
from narrowgauge._attention import MaskNames, WindowSize
from narrowgauge.jax._operands import as_array
from narrowgauge.jax.attention import SequenceDescriptor
from narrowgauge.jax.flax import _axes, _cache, _parameters, _passes, _positions
from narrowgauge.jax.flax._attention_stage import Attention
from narrowgauge.jax.flax._dot_product_attention import DotProductAttention, Mask
from narrowgauge.jax.flax._parameters import Initializer
from narrowgauge.jax.flax._stages import Block, Product
from narrowgauge.jax.flax.module import DenseGeneral, LayerNormDenseGeneral
from narrowgauge.jax.sharding import HIDDEN_AXES, HIDDEN_TP_AXES, W_FSDP_AXES, W_JOINED_AXES, W_NO_SHARD_AXES, W_TP_AXES

_OP = "MultiHeadAttention"
_ADAPTABLE = "qkv_proj", "output_proj", "mlp"
_RENAMED = {
    "num_heads": "num_attention_heads",
    "dropout_rate": "attention_dropout",
    "output_layernorm": "input_layernorm",
    "apply_residual_connection_post_layernorm": "return_layernorm_output",
    "fuse_qkv": "fuse_qkv_params",
}


def fields_of(module: nn.Module, *names: str) -> dict[str, Any]:
    """Those that a child takes under the same names."""
    return {name: getattr(module, name) for name in names}


def is_adapted(op: str, scope: str | None, part: str) -> bool:
    """Whether `low_rank_adaptation_scope` takes in that part of a layer."""
    scope = scope.lower() if isinstance(scope, str) else "none" if scope is None else scope
    scopes = "none", "all", *_ADAPTABLE, *[f"exclude_{each}" for each in _ADAPTABLE]
    _arguments.choose(op, "low_rank_adaptation_scope", scope, scopes)
    return scope != f"exclude_{part}" if scope.startswith("exclude") else scope in ("all", part)


def as_sequences(op: str, name: str, value: Any) -> jax.Array:
    x = as_array(op, name, value)
    if x.ndim != 3:
        raise ValueError(
            f"{op}: {name} has shape {list(x.shape)}. Pass three dimensions: sequence, batch and hidden, in the "
            "layer's order."
        )
    return x


class MultiHeadAttention(nn.Module):
    """A norm, the projections to heads, RoPE, attention and the projection `out`, as one pass.

    The first projections are `qkv`; or `query` and `kv` with grouped heads or cross-attention; or `query`, `key` and
    `value` without `fuse_qkv_params`. Those that read one input are one product, whose quantizers the first holds.
    """

    head_dim: int
    num_attention_heads: int = None  # type: ignore[assignment]  # It may come as `num_heads`.
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    dropout_rng_name: str = "dropout"
    input_layernorm: bool = True
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    return_layernorm_output: bool = False
    zero_centered_gamma: bool = False
    kernel_init: Initializer | None = None
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    attn_mask_type: str = "causal"
    attn_bias_type: str | None = None
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: tuple[float, float] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: Any = jnp.float32
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool | None = False
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    float32_logits: bool = False
    window_size: WindowSize = None
    softmax_type: str = "vanilla"

    # Deprecated.
    num_heads: int | None = None
    dropout_rate: float | None = None
    output_layernorm: bool | None = None
    apply_residual_connection_post_layernorm: bool | None = None
    fuse_qkv: bool | None = None

    repeatable_gradients: bool = False
    attention_backend: str = "fastest"

    def __post_init__(self) -> None:
        for old, new in _RENAMED.items():
            if (value := getattr(self, old)) is not None:
                value = not value if old == "output_layernorm" else value
                warnings.warn(f"{_OP}: {old} is deprecated. Pass {new}={value!r}.", DeprecationWarning, stacklevel=4)
                setattr(self, new, value)
                setattr(self, old, None)  # Or each of Flax's clones would warn again.
        super().__post_init__()

    def __call__(
        self,
        inputs_q: jax.Array,
        inputs_kv: jax.Array | None = None,
        mask: Mask = None,
        bias: jax.Array | None = None,
        *,
        decode: bool = False,
        deterministic: bool = False,
    ) -> _passes.Outputs:
        """The output, and the norm's or None. It is self-attention if `inputs_kv` is None, or is `inputs_q` itself.

        With `decode`, the first call makes a cache for as many tokens as it has, and each later one appends its own.
        """
        x = as_sequences(_OP, "inputs_q", inputs_q)
        is_self = inputs_kv is None or inputs_kv is inputs_q
        encoded = None if is_self else as_sequences(_OP, "inputs_kv", inputs_kv)
        with _arguments.on_behalf_of(_OP):
            block = self._block(x, encoded, mask, bias, deterministic, MaskNames("mask"), decode)
        y, normed = _passes.run(_OP, x, [block], "context")
        return checkpoint_name(y, "out_proj"), normed

    @nn.compact
    def _block(
        self,
        x: jax.Array,
        encoded: jax.Array | None,
        mask: Mask,
        bias: jax.Array | None,
        deterministic: bool,
        names: MaskNames,
        decode: bool = False,
        capacity: int | None = None,
        step: _cache.Cache | None = None,
    ) -> Block:
        """`capacity` is that of a new cache. For cross-attention, `step` is that of the layer's self-attention."""
        shared = "head_dim", "num_attention_heads", "num_gqa_groups", "attention_dropout", "dropout_rng_name", "dtype"
        masks = "attn_mask_type", "attn_bias_type", "window_size", "transpose_batch_sequence"
        kernels = "float32_logits", "repeatable_gradients", "attention_backend"
        scores = DotProductAttention(
            **fields_of(self, *shared, *masks, *kernels, "softmax_type"),
            scale_factor=None if self.scale_attn_logits else 1.0,
            name="DotProductAttention_0",
        )._scores(mask, bias, deterministic, names)
        time = 0 if scores.sequence_first else 1
        batch, lengths = x.shape[1 - time], (x.shape[time], (x if encoded is None else encoded).shape[time])

        cache = None
        if decode:
            if encoded is not None:
                raise ValueError(f"{_OP}: decode is True, but inputs_kv is another array. Pass None, or decode=False.")
            if isinstance(mask, SequenceDescriptor):
                raise ValueError(
                    f"{_OP}: {names.tensor} is a SequenceDescriptor, but decode is True. Pass a mask of the keys."
                )
            step = cache = _cache.step_of(self, x, (scores.heads.keys, self.head_dim), scores.sequence_first, capacity)
        elif step:
            scores = scores.during(step, lengths[1])
        rotation = None
        if self.enable_rotary_pos_emb:
            options = self.rotary_pos_emb_windows, self.rotary_pos_emb_group_method, self.head_dim
            longest, starts = max(*lengths, step.capacity if step else 0), jnp.full(batch, step.start) if step else None
            rotation = _positions.rotation(_OP, *options, longest, starts)

        opening = self._projections(x.shape[-1], None if encoded is None else encoded.shape[-1], scores.heads.keys)
        out = DenseGeneral(
            x.shape[-1],
            self._kernel_init(),
            (W_TP_AXES, W_FSDP_AXES),
            bias_axes=(W_NO_SHARD_AXES,),
            input_axes=_axes.of_tokens(scores.sequence_first, False, HIDDEN_TP_AXES),
            name="out",
            **self._dense_options("output_proj"),
        )._product(self.num_attention_heads * self.head_dim)
        middle = Attention(scores, batch, lengths, encoded, rotation, cache)
        return opening._replace(products=(*opening.products, out), middle=middle)

    @nn.nowrap
    def _projections(self, width: int, encoded_width: int | None, groups: int) -> Block:
        """The norm, and the products before attention."""
        init, sequence_first = self._kernel_init(), bool(self.transpose_batch_sequence)
        queries, keys = self.num_attention_heads * self.head_dim, groups * self.head_dim
        input_axes = _axes.of_tokens(sequence_first, False, HIDDEN_AXES)

        def query_init(key: jax.Array, shape: Sequence[int], dtype: Any) -> jax.Array:
            return init(key, shape, dtype) / (math.sqrt(self.head_dim) if self.scaled_query_init else 1)

        def options(name: str, size: int, *inits: Initializer) -> dict[str, Any]:
            axes = (W_TP_AXES,) if len(inits) == 1 else (W_JOINED_AXES, W_TP_AXES)
            return self._dense_options("qkv_proj") | {
                "name": name,
                "features": size if len(inits) == 1 else (len(inits), size),
                "kernel_init": inits[0] if len(inits) == 1 else _parameters.stacked(*inits),
                "kernel_axes": (W_FSDP_AXES, *axes),
                "bias_axes": axes,
            }

        is_whole = self.fuse_qkv_params and encoded_width is None and keys == queries
        if not is_whole and encoded_width is not None and self.has_variable("params", "qkv"):
            raise ValueError(
                f"{_OP}: inputs_kv is another array than inputs_q, but the parameters are those of self-attention. "
                "Pass None, since jit and remat make two arrays of one that is passed twice."
            )
        first = options("qkv", queries, query_init, init, init) if is_whole else options("query", queries, query_init)
        block = LayerNormDenseGeneral(
            enable_layernorm=self.input_layernorm,
            epsilon=self.layernorm_epsilon,
            scale_axes=(W_NO_SHARD_AXES,),
            ln_bias_axes=(W_NO_SHARD_AXES,),
            layernorm_input_axes=_axes.of_tokens(sequence_first, self.enable_sequence_parallel, HIDDEN_AXES),
            dot_input_axes=input_axes,
            **fields_of(self, "layernorm_type", "zero_centered_gamma", "return_layernorm_output"),
            **first,
        )._block(width)
        if is_whole:
            return block

        later = [("kv", keys, init, init)] if self.fuse_qkv_params else [("key", keys, init), ("value", keys, init)]
        others = [DenseGeneral(input_axes=input_axes, **options(*each)) for each in later]
        products: list[Product] = list(block.products)
        if encoded_width is not None:
            products.append(others.pop(0)._product(encoded_width))
        products[-1] = products[-1].beside(*[each._weights(encoded_width or width) for each in others])
        return block._replace(products=tuple(products))

    @nn.nowrap
    def _kernel_init(self) -> Initializer:
        return self.kernel_init or nn.initializers.variance_scaling(1.0, "fan_in", "normal")

    @nn.nowrap
    def _dense_options(self, part: str) -> dict[str, Any]:
        shared = fields_of(
            self, "use_bias", "bias_init", "low_rank_adaptation_dim", "low_rank_adaptation_alpha", "dtype"
        )
        return shared | {"enable_low_rank_adaptation": is_adapted(_OP, self.low_rank_adaptation_scope, part)}
