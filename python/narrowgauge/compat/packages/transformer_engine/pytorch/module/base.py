"""The base of the layers that follow a recipe, and the set-up of communication overlap."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from narrowgauge.compat._missing import missing
from narrowgauge.torch.distributed import UserBufferQuantizationMode, destroy_ub, initialize_ub

from .. import _variables
from .._extra_state import RecipeState
from ..cpp_extensions._user_buffers import get_ub

__all__ = [
    "TransformerEngineBaseModule",
    "UserBufferQuantizationMode",
    "destroy_ub",
    "get_dummy_wgrad",
    "get_ub",
    "initialize_ub",
]
__getattr__ = missing(__name__)


class TransformerEngineBaseModule(RecipeState):
    """It comes first among a layer's bases, before narrowgauge's class of the same name."""

    _sm_margins: Mapping[str, int]

    def _add_layer_norm(self, *args: Any) -> None:
        super()._add_layer_norm(*args)  # type: ignore[misc]
        self._sm_margins, self._rounds_factor = _variables.sm_margins(), _variables.rounds_norm_factor()

    @property
    def primary_weights_in_fp8(self) -> bool:
        """Whether it was built under `quantized_model_init`."""
        return bool(getattr(self, "_weight_formats", None))

    @property
    def ub_name(self) -> str | None:
        return self._parallelism.overlap.name

    def reset_parameters(self, defer_init: bool | None = False) -> None:
        if not defer_init:
            super().reset_parameters()


@functools.cache
def _dummy(shape: tuple[int, ...], dtype: torch.dtype, gpu: int | None) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu" if gpu is None else gpu)


def get_dummy_wgrad(shape: list[int], dtype: torch.dtype, zero: bool = False) -> torch.Tensor:
    """What a backward pass returns for a weight whose gradient went into `main_grad`. Each shape has one buffer."""
    dummy = _dummy(tuple(shape), dtype, torch.cuda.current_device() if torch.cuda.is_available() else None)
    return (dummy.zero_() if zero else dummy).detach()
