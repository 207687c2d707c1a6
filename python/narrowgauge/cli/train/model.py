"""A byte-level language model: a stack of Llama-style Transformer layers, StripedHyena 2 layers, or both."""

import functools
from typing import Any

import torch
from torch import nn

import narrowgauge.torch as ng
from narrowgauge.cli.recipes import RECIPES
from narrowgauge.cli.train.mesh import ALONE, Mesh
from narrowgauge.cli.train.mixture import Mixture
from narrowgauge.cli.train.settings import Settings

VOCABULARY = 256
IGNORED_TARGET = -100


def _layer(number: int, kind: Any, settings: Settings, init: Any, device: torch.device, mesh: Mesh) -> nn.Module:
    shared = {"init_method": init, "output_layer_init_method": init, "activation": "swiglu", "device": device}
    shared["tp_group"] = mesh.tensor
    # Experts will replace the MLP. They are not split, so their size need not divide.
    ffn = settings.ffn * (mesh.layout.tensor if settings.experts else 1)
    if kind != "attention":
        return ng.HyenaLayer(settings.hidden, ffn, kind, cp_group=mesh.context, **shared)
    layer = ng.TransformerLayer(
        settings.hidden,
        ffn,
        settings.heads,
        layer_number=number,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bias=False,
        normalization="RMSNorm",
        attn_input_format="bshd",
        fuse_qkv_params=True,
        set_parallel_mode=mesh.tensor is not None,
        **shared,
    )
    if mesh.context is not None:
        layer.set_context_parallel_group(mesh.context)
    return layer


class ByteModel(nn.Module):
    """FP32 weights and BF16 activations. The recipe quantizes the layers, not the embedding or head."""

    angles: torch.Tensor

    def __init__(self, settings: Settings, device: torch.device, mesh: Mesh = ALONE) -> None:
        super().__init__()
        self.recipe = RECIPES[settings.recipe].value
        self._amax_group = mesh.everyone
        # A narrow model learns slowly from the fixed 0.023 that suits a hidden size of 384.
        init = functools.partial(nn.init.normal_, std=(5 * settings.hidden) ** -0.5)
        self.embedding = nn.Embedding(VOCABULARY, settings.hidden, device=device)
        init(self.embedding.weight)
        self.layers = nn.ModuleList(
            _layer(number, kind, settings, init, device, mesh) for number, kind in enumerate(settings.layer_kinds(), 1)
        )
        for layer in self.layers if settings.experts else ():
            layer.layernorm_mlp = Mixture(settings, init, device, mesh)
        self.norm = ng.RMSNorm(settings.hidden, device=device)
        with ng.quantized_model_init(enabled=False):
            self.head = ng.Linear(settings.hidden, VOCABULARY, bias=False, device=device)
        if settings.has_attention:
            angles = ng.RotaryPositionEmbedding(settings.hidden // settings.heads)(settings.context)
            self.register_buffer("angles", angles.to(device), persistent=False)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The loss in nats at each of [batch, context] positions; zero at an IGNORED_TARGET."""
        with torch.autocast(tokens.device.type, dtype=torch.bfloat16):
            hidden = self.embedding(tokens).bfloat16()
            with ng.autocast(
                enabled=self.recipe is not None, recipe=self.recipe, amax_reduction_group=self._amax_group
            ):
                for layer in self.layers:
                    attends = isinstance(layer, ng.TransformerLayer)
                    hidden = layer(hidden, rotary_pos_emb=self.angles) if attends else layer(hidden)
            logits = self.head(self.norm(hidden))
        losses: torch.Tensor = ng.parallel_cross_entropy(logits, targets, ignore_idx=IGNORED_TARGET)
        return losses

    def take_balance_losses(self) -> list[torch.Tensor]:
        """Those that the last training pass has left, one for each mixture of experts."""
        return [layer.layernorm_mlp.take_loss() for layer in self.layers if isinstance(layer.layernorm_mlp, Mixture)]
