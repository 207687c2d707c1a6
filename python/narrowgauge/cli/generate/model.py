"""What `narrowgauge generate` needs of a model, wherever it came from."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

import narrowgauge.torch as ng
from narrowgauge.recipe import Recipe


class Precision(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    recipe: Recipe | None  # Of the layers. The embedding and the head are never quantized.

    @property
    def is_delayed(self) -> bool:
        return self.recipe is not None and self.recipe.delayed()

    @contextlib.contextmanager
    def building_layers(self) -> Iterator[None]:
        with ng.quantized_model_init(self.recipe is not None, self.recipe):
            yield


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    precision: Precision
    embedding: torch.Tensor  # [vocabulary, hidden]
    layers: Sequence[torch.nn.Module]  # Batch-first TransformerLayers with layer numbers, and HyenaLayers.
    norm: torch.nn.Module
    head: torch.nn.Module
    rope: ng.RotaryPositionEmbedding | None  # None if no layer attends.
    window: int | None = None  # How many tokens a query sees, its own among them.
    most_tokens: int | None = None  # In a sequence.

    def __post_init__(self) -> None:
        for module in (*self.layers, self.norm, self.head):
            module.eval().requires_grad_(False)
