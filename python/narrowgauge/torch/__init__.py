"""PyTorch layers with Transformer Engine's names and defaults. The public surface is `__all__`."""

from narrowgauge import recipe
from narrowgauge.torch import (
    attention,
    cpu_offload,
    custom_recipes,
    debug,
    distributed,
    export,
    ops,
    optimizers,
    permutation,
    router,
    tensor,
)
from narrowgauge.torch._autocast import autocast
from narrowgauge.torch._model_init import quantized_model_init
from narrowgauge.torch._queries import (
    get_cudnn_version,
    get_default_recipe,
    get_device_compute_capability,
    is_bf16_available,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from narrowgauge.torch._stored_state import plain_state_dict
from narrowgauge.torch._tracing import operators as _operators  # noqa: F401  A loaded program needs them.
from narrowgauge.torch.attention import (
    DotProductAttention,
    FusedScaleMaskSoftmax,
    InferenceParams,
    MultiheadAttention,
    RotaryPositionEmbedding,
    apply_fused_qkv_rotary_pos_emb,
    apply_rotary_pos_emb,
    record_attention_backends,
    scaled_masked_softmax,
    set_attention_backend,
    track_max_logit,
)
from narrowgauge.torch.conv.direct import b2b_causal_conv1d, causal_conv, causal_conv1d, causal_conv1d_update
from narrowgauge.torch.conv.fft import fft_causal_conv1d, fft_conv1d, fft_conv2d, packed_fft_causal_conv1d
from narrowgauge.torch.conv.modal import implicit_filter, modal_mixer
from narrowgauge.torch.conv.rearrange import rearrange
from narrowgauge.torch.conversion import convert
from narrowgauge.torch.cpu_offload import get_cpu_offload_context, mark_not_offload
from narrowgauge.torch.cross_entropy import parallel_cross_entropy
from narrowgauge.torch.distributed import (
    CudaRNGStatesTracker,
    UserBufferQuantizationMode,
    checkpoint,
    destroy_ub,
    initialize_ub,
)
from narrowgauge.torch.export import onnx_export
from narrowgauge.torch.graphs import make_graphed_callables
from narrowgauge.torch.grouped_linear import GroupedLinear, GroupedMLP
from narrowgauge.torch.hyena import HyenaLayer
from narrowgauge.torch.layernorm_mlp import LayerNormMLP
from narrowgauge.torch.linear import LayerNormLinear, Linear
from narrowgauge.torch.norm import L2Normalization, LayerNorm, RMSNorm
from narrowgauge.torch.padding import Fp8Padding, Fp8Unpadding
from narrowgauge.torch.permutation import (
    moe_permute,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)
from narrowgauge.torch.tensor import (
    Float8BlockQuantizer,
    Float8BlockwiseQTensor,
    Float8BlockwiseQTensorStorage,
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    Float8Tensor,
    Float8TensorStorage,
    MXFP8Quantizer,
    MXFP8Tensor,
    MXFP8TensorStorage,
    NVFP4Quantizer,
    NVFP4Tensor,
    NVFP4TensorStorage,
    QuantizedTensor,
    QuantizedTensorStorage,
    Quantizer,
    prepare_for_saving,
    restore_from_saved,
)
from narrowgauge.torch.transformer import TransformerLayer

__all__ = [
    "CudaRNGStatesTracker",
    "DotProductAttention",
    "Float8BlockQuantizer",
    "Float8BlockwiseQTensor",
    "Float8BlockwiseQTensorStorage",
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "Float8Tensor",
    "Float8TensorStorage",
    "Fp8Padding",
    "Fp8Unpadding",
    "FusedScaleMaskSoftmax",
    "GroupedLinear",
    "GroupedMLP",
    "HyenaLayer",
    "InferenceParams",
    "L2Normalization",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MXFP8Quantizer",
    "MXFP8Tensor",
    "MXFP8TensorStorage",
    "MultiheadAttention",
    "NVFP4Quantizer",
    "NVFP4Tensor",
    "NVFP4TensorStorage",
    "QuantizedTensor",
    "QuantizedTensorStorage",
    "Quantizer",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "UserBufferQuantizationMode",
    "apply_fused_qkv_rotary_pos_emb",
    "apply_rotary_pos_emb",
    "attention",
    "autocast",
    "b2b_causal_conv1d",
    "causal_conv",
    "causal_conv1d",
    "causal_conv1d_update",
    "checkpoint",
    "convert",
    "cpu_offload",
    "custom_recipes",
    "debug",
    "destroy_ub",
    "distributed",
    "export",
    "fft_causal_conv1d",
    "fft_conv1d",
    "fft_conv2d",
    "get_cpu_offload_context",
    "get_cudnn_version",
    "get_default_recipe",
    "get_device_compute_capability",
    "implicit_filter",
    "initialize_ub",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "make_graphed_callables",
    "mark_not_offload",
    "modal_mixer",
    "moe_permute",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
    "onnx_export",
    "ops",
    "optimizers",
    "packed_fft_causal_conv1d",
    "parallel_cross_entropy",
    "permutation",
    "plain_state_dict",
    "prepare_for_saving",
    "quantized_model_init",
    "rearrange",
    "recipe",
    "record_attention_backends",
    "restore_from_saved",
    "router",
    "scaled_masked_softmax",
    "set_attention_backend",
    "tensor",
    "track_max_logit",
]
