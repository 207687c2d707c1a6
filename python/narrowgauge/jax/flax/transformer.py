"""A whole Transformer layer, and the attention modules under the path that Transformer Engine gives them."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from narrowgauge import _arguments
from narrowgauge._attention import MaskNames, WindowSize
from narrowgauge.jax.attention._options import chosen
from narrowgauge.jax.flax import _axes, _cache, _dropout, _passes
from narrowgauge.jax.flax._attention_stage import Attention
from narrowgauge.jax.flax._axes import extend_logical_axis_rules
from narrowgauge.jax.flax._dot_product_attention import DotProductAttention, Mask
from narrowgauge.jax.flax._multi_head_attention import MultiHeadAttention, as_sequences, fields_of, is_adapted
from narrowgauge.jax.flax._parameters import Initializer
from narrowgauge.jax.flax._positions import RelativePositionBiases
from narrowgauge.jax.flax._stages import Activation, Block, Function
from narrowgauge.jax.flax.module import LayerNorm, LayerNormMLP
from narrowgauge.jax.sharding import HIDDEN_AXES, HIDDEN_TP_AXES, W_FSDP_AXES, W_JOINED_AXES, W_NO_SHARD_AXES, W_TP_AXES

__all__ = [
    "DotProductAttention",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "TransformerLayer",
    "TransformerLayerType",
    "extend_logical_axis_rules",
]

_OP = "TransformerLayer"
_OF_NORMS = "layernorm_type", "zero_centered_gamma", "dtype"
_OF_PRODUCTS = "use_bias", "bias_init", "low_rank_adaptation_dim", "low_rank_adaptation_alpha"
_OF_ATTENTION = (
    "num_attention_heads",
    "num_gqa_groups",
    "attention_dropout",
    "dropout_rng_name",
    "layernorm_epsilon",
    "enable_rotary_pos_emb",
    "rotary_pos_emb_windows",
    "rotary_pos_emb_group_method",
    "low_rank_adaptation_scope",
    "fuse_qkv_params",
    "transpose_batch_sequence",
    "enable_sequence_parallel",
    "scale_attn_logits",
    "scaled_query_init",
    "window_size",
    "softmax_type",
    "repeatable_gradients",
    "attention_backend",
)


class TransformerLayerType(enum.Enum):
    ENCODER = "encoder"
    DECODER = "decoder"  # It also attends to an encoder's output.


class TransformerLayer(nn.Module):
    """Self-attention, cross-attention in a decoder, and an MLP, each with its norm, dropout and residual, as one pass.

    The children are `relpos_bias`, `attention` (in a decoder, `self_attention` and `encoder_decoder_attention`),
    `mlp` and `output_layernorm`. The defaults are T5's: relative position biases, and scores that are not scaled.
    """

    hidden_size: int = 512
    mlp_hidden_size: int = 2048
    num_attention_heads: int = 8
    num_gqa_groups: int | None = None
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    hidden_dropout: float = 0.1
    hidden_dropout_dims: Sequence[int] = ()
    attention_dropout: float = 0.1
    intermediate_dropout: float = 0.0
    intermediate_dropout_dims: Sequence[int] = ()
    dropout_rng_name: str = "dropout"
    mha_kernel_init: Initializer | None = None
    mlp_kernel_init: Initializer | None = None
    mlp_activations: Sequence[Function] = ("gelu",)
    mlp_activation_params: Mapping[str, float] | None = None
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    apply_residual_connection_post_layernorm: bool = False
    output_layernorm: bool = False
    float32_attention_logits: bool = False
    layer_type: TransformerLayerType = TransformerLayerType.ENCODER
    self_attn_mask_type: str = "causal"
    self_attn_bias_type: str | None = None
    enable_relative_embedding: bool = True
    relative_embedding: Callable[[int, int, bool], jax.Array] | None = None  # Such as one that layers share.
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: tuple[float, float] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: Any = jnp.float32
    drop_path: float = 0.0
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool = False
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    window_size: WindowSize = None
    softmax_type: str = "vanilla"
    repeatable_gradients: bool = False
    attention_backend: str = "fastest"

    @nn.compact
    def __call__(
        self,
        inputs: jax.Array,
        encoded: jax.Array | None = None,
        attention_mask: Mask = None,
        encoder_decoder_mask: Mask = None,
        deterministic: bool = False,
        decode: bool = False,
        max_decode_length: int | None = None,
    ) -> jax.Array:
        """A mask is set where a query does not see a key, or is a `SequenceDescriptor`.

        With `decode`, the first call makes a cache for `max_decode_length` tokens, or as many as it has. Each later one
        appends its own.
        """
        x = as_sequences(_OP, "the input", inputs)
        is_decoder = self._check(encoded, encoder_decoder_mask)
        capacity = None
        if decode and max_decode_length is not None:
            capacity = _arguments.count(_OP, "max_decode_length", max_decode_length, least=1)
        shared_axes = _dropout.checked_axes(_OP, "hidden_dropout_dims", self.hidden_dropout_dims, x.ndim)

        def with_residual(block: Block, path_rate: float) -> Block:
            options = float(self.hidden_dropout), shared_axes, float(path_rate), bool(self.transpose_batch_sequence)
            return block._replace(
                dropout=_dropout.draw(self, self.dropout_rng_name, deterministic, *options),
                residual=True,
                residual_after_norm=bool(self.apply_residual_connection_post_layernorm),
            )

        with _arguments.on_behalf_of(_OP):
            attention = self._attention(
                "self_attention" if is_decoder else "attention",
                attn_mask_type=self.self_attn_mask_type,
                attn_bias_type=self.self_attn_bias_type,
                input_layernorm=not self.output_layernorm,
            )
            held = _cache.capacity_of(attention, self.transpose_batch_sequence) if decode else None
            bias = self._relative_bias(held or x.shape[0 if self.transpose_batch_sequence else 1], is_decoder, x.dtype)
            names = MaskNames(type="self_attn_mask_type")
            first = attention._block(x, None, attention_mask, bias, deterministic, names, decode, capacity)
            blocks = [with_residual(first, self.drop_path)]
            if is_decoder:
                step = first.middle.cache if isinstance(first.middle, Attention) else None
                context, names = as_sequences(_OP, "encoded", encoded), MaskNames("encoder_decoder_mask")
                cross = self._attention("encoder_decoder_attention", attn_mask_type="padding")
                second = cross._block(x, context, encoder_decoder_mask, None, deterministic, names, step=step)
                blocks.append(with_residual(second, 0))
            blocks.append(with_residual(self._mlp()._block(x.shape, deterministic), self.drop_path))
            if self.output_layernorm:
                axes: dict[str, Any] = dict.fromkeys(("scale_axes", "bias_axes"), (W_NO_SHARD_AXES,))
                last = LayerNorm(self.layernorm_epsilon, name="output_layernorm", **fields_of(self, *_OF_NORMS) | axes)
                blocks.append(Block((), last._norm(x.shape[-1]), first.input_axes))
        return _passes.run(_OP, x, blocks, "transformer_layer")[0]

    @nn.nowrap
    def _check(self, encoded: Any, encoder_decoder_mask: Any) -> bool:
        """Checks what the children know under other names, or not at all. Returns whether the layer is a decoder."""
        heads = _arguments.count(_OP, "num_attention_heads", self.num_attention_heads, least=1)
        if _arguments.count(_OP, "hidden_size", self.hidden_size, least=1) % heads:
            raise ValueError(
                f"{_OP}: hidden_size is {self.hidden_size}. Pass a multiple of num_attention_heads, {heads}."
            )
        _arguments.count(_OP, "mlp_hidden_size", self.mlp_hidden_size)
        _arguments.number(_OP, "layernorm_epsilon", self.layernorm_epsilon, least=0)
        for name in ("hidden_dropout", "intermediate_dropout", "drop_path"):
            _arguments.probability(_OP, name, getattr(self, name))
        _dropout.checked_axes(_OP, "intermediate_dropout_dims", self.intermediate_dropout_dims, 3)
        Activation.checked(_OP, "mlp_activations", self.mlp_activations, self.mlp_activation_params)
        if chosen(_OP, "layer_type", self.layer_type, TransformerLayerType) is TransformerLayerType.DECODER:
            if encoded is None:
                raise ValueError(f"{_OP}: encoded is None, but layer_type is DECODER. Pass what it attends to.")
            return True
        for name, value in (("encoded", encoded), ("encoder_decoder_mask", encoder_decoder_mask)):
            if value is not None:
                raise ValueError(
                    f"{_OP}: {name} is {_arguments.show(value)}, but an encoder has no cross-attention. Leave it out, "
                    "or pass layer_type=TransformerLayerType.DECODER."
                )
        return False

    @nn.nowrap
    def _relative_bias(self, length: int, is_decoder: bool, dtype: Any) -> jax.Array | None:
        if not self.enable_relative_embedding:
            return None
        table = self.relative_embedding
        if table is None:
            init = nn.initializers.variance_scaling(1.0, "fan_avg", "uniform")
            table = RelativePositionBiases(
                32, 128, self.num_attention_heads, init, dtype=self.dtype, name="relpos_bias"
            )
        return table(length, length, not is_decoder).astype(dtype)

    @nn.nowrap
    def _attention(self, name: str, **options: Any) -> MultiHeadAttention:
        return MultiHeadAttention(
            self.hidden_size // self.num_attention_heads,
            kernel_init=self.mha_kernel_init,
            float32_logits=self.float32_attention_logits,
            name=name,
            **fields_of(self, *_OF_NORMS, *_OF_PRODUCTS, *_OF_ATTENTION),
            **options,
        )

    @nn.nowrap
    def _mlp(self) -> LayerNormMLP:
        sequence_first = self.transpose_batch_sequence
        return LayerNormMLP(
            self.mlp_hidden_size,
            epsilon=self.layernorm_epsilon,
            kernel_init=self.mlp_kernel_init,
            activations=self.mlp_activations,
            activation_params=self.mlp_activation_params,
            intermediate_dropout_rng_name=self.dropout_rng_name,
            intermediate_dropout_rate=self.intermediate_dropout,
            intermediate_hidden_dropout_dims=self.intermediate_dropout_dims,
            enable_low_rank_adaptation=is_adapted(_OP, self.low_rank_adaptation_scope, "mlp"),
            scale_axes=(W_NO_SHARD_AXES,),
            ln_bias_axes=(W_NO_SHARD_AXES,),
            kernel_axes_1=(W_FSDP_AXES, W_JOINED_AXES, W_TP_AXES),
            kernel_axes_2=(W_TP_AXES, W_FSDP_AXES),
            bias_axes_1=(W_JOINED_AXES, W_TP_AXES),
            bias_axes_2=(W_NO_SHARD_AXES,),
            layernorm_input_axes=_axes.of_tokens(sequence_first, self.enable_sequence_parallel, HIDDEN_AXES),
            dot_1_input_axes=_axes.of_tokens(sequence_first, False, HIDDEN_AXES),
            dot_2_input_axes=_axes.of_tokens(sequence_first, False, HIDDEN_TP_AXES),
            name="mlp",
            **fields_of(self, *_OF_NORMS, *_OF_PRODUCTS, "transpose_batch_sequence"),
        )
