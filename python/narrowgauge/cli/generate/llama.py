"""A Llama-architecture model in Hugging Face's format, loaded into TransformerLayers."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

import narrowgauge.torch as ng
from narrowgauge.cli.generate import rope_scaling
from narrowgauge.cli.generate.config import Fields
from narrowgauge.cli.generate.model import LanguageModel, Precision
from narrowgauge.cli.generate.weights import Weights

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"

_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu", "gelu_new": "geglu", "relu": "reglu"}
_EMBEDDING, _NORM, _HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"

_MOST_LAYERS, _LARGEST_HEAD = 4096, 1 << 16  # Both decide how much is built before any weight is checked.

_QKV = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
_OUT = ("self_attn.o_proj",)
_MLP = "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
# Each of a layer's products, by the start of our parameters' names, and the projections that it stacks.
_PRODUCTS = {
    "self_attention.layernorm_qkv.": _QKV,
    "self_attention.proj.": _OUT,
    "layernorm_mlp.fc1_": _MLP[:2],
    "layernorm_mlp.fc2_": _MLP[2:],
}
_NORMS = {
    "self_attention.layernorm_qkv.layer_norm_weight": "input_layernorm.weight",
    "layernorm_mlp.layer_norm_weight": "post_attention_layernorm.weight",
}
_HEAD_NORMS = {
    "self_attention.q_norm.weight": "self_attn.q_norm.weight",
    "self_attention.k_norm.weight": "self_attn.k_norm.weight",
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocabulary: int
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    activation: str
    biased: tuple[str, ...]  # The projections that have a bias.
    normalizes_heads: bool
    tied: bool
    window: int | None
    rotation: rope_scaling.Rotation

    @classmethod
    def read(cls, path: Path) -> "Architecture":
        """Refuses a model that would not compute what its own code does."""
        config = Fields.read(path)
        config.typed("model_type", str)
        family = config.only("model_type", "llama", "mistral", "qwen2", "qwen3")
        config.only("quantization_config", None)
        config.only("use_sliding_window", False)
        hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
        kv_heads = config.count("num_key_value_heads", heads)
        if heads % kv_heads:
            config.reject("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
        head_size = config.count("head_dim", 128 if family == "qwen3" else hidden // heads, _LARGEST_HEAD)
        if head_size % 2:
            config.reject("head_dim", "even, for the rotary embedding")
        biased: tuple[str, ...] = _QKV if family == "qwen2" else ()
        biased += _QKV + _OUT if config.typed("attention_bias", bool, False) and family != "qwen2" else ()
        biased += _MLP if config.typed("mlp_bias", bool, False) else ()
        slides = family == "mistral" and "sliding_window" not in config.nulls
        return cls(
            vocabulary=config.count("vocab_size"),
            layers=config.count("num_hidden_layers", most=_MOST_LAYERS),
            hidden=hidden,
            ffn=config.count("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            epsilon=config.number("rms_norm_eps", 1e-6),
            activation=_ACTIVATIONS[config.only("hidden_act", *_ACTIVATIONS)],
            biased=biased,
            normalizes_heads=family == "qwen3",
            tied=config.typed("tie_word_embeddings", bool, False),
            window=config.count("sliding_window", 4096) if slides else None,
            rotation=rope_scaling.read(config, head_size),
        )

    def projections(self) -> dict[str, tuple[int, int]]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        inward = zip((*_QKV, *_MLP[:2]), (queries, keys, keys, self.ffn, self.ffn), strict=True)
        outward = {_OUT[0]: (self.hidden, queries), _MLP[2]: (self.hidden, self.ffn)}
        return {name: (rows, self.hidden) for name, rows in inward} | outward

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors that a checkpoint must have."""
        projections = self.projections()
        layer: dict[str, tuple[int, ...]] = {f"{name}.weight": shape for name, shape in projections.items()}
        layer |= {f"{name}.bias": projections[name][:1] for name in self.biased}
        layer |= dict.fromkeys(_NORMS.values(), (self.hidden,))
        layer |= dict.fromkeys(_HEAD_NORMS.values() if self.normalizes_heads else (), (self.head_size,))
        table = self.vocabulary, self.hidden
        shapes = {_EMBEDDING: table, _NORM: (self.hidden,)} | ({} if self.tied else {_HEAD: table})
        return shapes | {f"model.layers.{i}.{name}": shape for i in range(self.layers) for name, shape in layer.items()}


def end_tokens(folder: Path) -> list[int]:
    files = [folder / name for name in (CONFIG, GENERATION_CONFIG) if (folder / name).is_file()]
    return [token for file in files for token in Fields.read(file).tokens("eos_token_id")]


def load(folder: Path, architecture: Architecture, precision: Precision) -> LanguageModel:
    weights = Weights(folder)
    shapes = architecture.shapes()
    if _HEAD in weights:  # A head that was saved is used, whatever the configuration says of tying.
        shapes[_HEAD] = shapes[_EMBEDDING]
    weights.check(shapes, may_have=("rotary_emb.inv_freq",))

    device, dtype, _ = precision
    embedding = weights.take(_EMBEDDING).to(device, dtype)
    norm = ng.RMSNorm(architecture.hidden, architecture.epsilon, device=device, dtype=dtype)
    norm.load_state_dict({"weight": weights.take(_NORM)})
    head = ng.Linear(architecture.hidden, architecture.vocabulary, bias=False, params_dtype=dtype, device="meta")
    head.weight = torch.nn.Parameter(weights.take(_HEAD).to(device, dtype) if _HEAD in weights else embedding)
    rope = ng.RotaryPositionEmbedding(architecture.head_size)
    rope.inv_freq = architecture.rotation.frequencies.to(device)
    layers = [_layer(index, architecture, weights, precision) for index in range(architecture.layers)]
    return LanguageModel(
        precision, embedding, layers, norm, head, rope, architecture.window, architecture.rotation.most_tokens
    )


def _layer(index: int, architecture: Architecture, weights: Weights, precision: Precision) -> torch.nn.Module:
    head_norms: dict[str, Any] = {}
    if architecture.normalizes_heads:
        head_norms = {"qk_norm_type": "RMSNorm", "qk_norm_eps": architecture.epsilon, "qk_norm_before_rope": True}
    with precision.building_layers():
        layer = ng.TransformerLayer(
            architecture.hidden,
            architecture.ffn,
            architecture.heads,
            num_gqa_groups=architecture.kv_heads,
            kv_channels=architecture.head_size,
            layernorm_epsilon=architecture.epsilon,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            layer_number=index + 1,
            bias=bool(architecture.biased),
            activation=architecture.activation,
            normalization="RMSNorm",
            fuse_qkv_params=True,
            qkv_weight_interleaved=False,
            attn_input_format="bshd",
            params_dtype=precision.dtype,
            device="meta",
            **head_norms,
        )
    layer.self_attention.core_attention.softmax_scale *= architecture.rotation.magnitude**2
    layer.to_empty(device=precision.device)
    layer.load_state_dict(_layer_state(f"model.layers.{index}.", architecture, weights))
    return layer


def _layer_state(prefix: str, architecture: Architecture, weights: Weights) -> dict[str, torch.Tensor]:
    def bias(name: str) -> torch.Tensor:
        """Our layer has all of its biases or none."""
        if name in architecture.biased:
            return weights.take(f"{prefix}{name}.bias")
        return torch.zeros(architecture.projections()[name][0], device="cpu")

    norms = _NORMS | (_HEAD_NORMS if architecture.normalizes_heads else {})
    state = {ours: weights.take(prefix + theirs) for ours, theirs in norms.items()}
    for ours, parts in _PRODUCTS.items():
        state[f"{ours}weight"] = torch.cat([weights.take(f"{prefix}{name}.weight") for name in parts])
        if architecture.biased:
            state[f"{ours}bias"] = torch.cat([bias(name) for name in parts])
    return state
