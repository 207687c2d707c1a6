"""The parameters of an activation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from narrowgauge.compat._missing import missing

__all__ = ["ActivationParams", "ClampedSwigluParams"]
__getattr__ = missing(__name__)


@dataclass(frozen=True)
class ClampedSwigluParams:
    limit: float = 7.0
    alpha: float = 1.702


@dataclass(frozen=True)
class ActivationParams:
    clamped_swiglu: ClampedSwigluParams = field(default_factory=ClampedSwigluParams)

    @classmethod
    def create(cls, activation_type: str | Sequence[str], **kwargs: float) -> Self:
        """Only the clamped SwiGLU has any."""
        return cls(ClampedSwigluParams(**kwargs)) if is_clamped(activation_type) else cls()


def is_clamped(activation_type: str | Sequence[str]) -> bool:
    return "clamped_" in str(activation_type)
