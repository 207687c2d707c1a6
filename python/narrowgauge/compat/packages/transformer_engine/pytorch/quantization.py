"""The contexts that choose a recipe, and the questions that code inside them can ask."""

import weakref
from typing import Any, ClassVar, cast

import torch

from narrowgauge.compat._missing import missing
from narrowgauge.recipe import Recipe
from narrowgauge.torch import _amax_reduction, _autocast, _model_init, _scaling, autocast, quantized_model_init
from narrowgauge.torch._queries import (
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)

from ..common.recipe import _as_one_of_these
from ._contexts import fp8_autocast, fp8_model_init, get_default_recipe
from .constants import TE_DType

__all__ = [
    "FP8GlobalStateManager",
    "autocast",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_fp8_recipe",
    "get_default_recipe",
    "get_fp8_te_dtype",
    "get_fp8_torch_dtype",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "quantized_model_init",
]
__getattr__ = missing(__name__)

Support = tuple[bool, str]


def check_fp8_support() -> Support:
    return cast(Support, is_fp8_available(return_reason=True))


def check_mxfp8_support() -> Support:
    return cast(Support, is_mxfp8_available(return_reason=True))


def check_nvfp4_support() -> Support:
    return cast(Support, is_nvfp4_available(return_reason=True))


def check_fp8_block_scaling_support() -> Support:
    return cast(Support, is_fp8_block_scaling_available(return_reason=True))


get_default_fp8_recipe = get_default_recipe


def get_fp8_torch_dtype(fp8_recipe: Recipe, fprop_tensor: bool = True) -> torch.dtype:
    name = fp8_recipe.fp8_format.name
    return torch.float8_e4m3fn if name == "E4M3" or (name == "HYBRID" and fprop_tensor) else torch.float8_e5m2


def get_fp8_te_dtype(fp8_recipe: Recipe, fprop_tensor: bool = True) -> Any:
    return TE_DType[get_fp8_torch_dtype(fp8_recipe, fprop_tensor)]


class FP8GlobalStateManager:
    """Answers for the calling thread's contexts, and serves callers that replay CUDA graphs of their own."""

    _replayed_gradients: ClassVar[_scaling.Pending] = {}  # Not a thread's: a GPU's backward pass has another.
    _skip_weight_update: ClassVar[torch.Tensor | None] = None

    is_fp8_available = staticmethod(check_fp8_support)
    is_mxfp8_available = staticmethod(check_mxfp8_support)
    is_nvfp4_available = staticmethod(check_nvfp4_support)
    is_fp8_block_scaling_available = staticmethod(check_fp8_block_scaling_support)
    with_fp8_parameters = staticmethod(_model_init.is_enabled)

    @staticmethod
    def is_fp8_enabled() -> bool:
        return _autocast.current.mode.spec is not None

    @staticmethod
    def is_fp8_calibration() -> bool:
        return _autocast.current.mode.calibrating

    @staticmethod
    def get_fp8_recipe() -> Recipe:
        return cast(Recipe, _as_one_of_these(_autocast.current.mode.recipe or get_default_recipe()))

    @staticmethod
    def get_fp8_group() -> Any:
        """The group across which amax is reduced, or None if it is not."""
        name = _autocast.current.mode.amax_group
        return None if name is None else _amax_reduction.group_named(name)

    @classmethod
    def add_fp8_tensors_to_global_buffer(cls, fp8_meta: dict[str, Any]) -> None:
        """A graph is about to run this module inside the caller's `autocast`, so its scales will be due."""
        mode = _autocast.current.mode
        if mode.delayed is not None and "scaling_fwd" in fp8_meta:
            _autocast.current.forward_states[weakref.ref(fp8_meta["scaling_fwd"])] = mode
            cls._replayed_gradients[weakref.ref(fp8_meta["scaling_bwd"])] = mode

    @classmethod
    def reduce_and_update_fp8_tensors(cls, forward: bool = True) -> None:
        """Updates the scales that are due. Gradients' amaxes that ranks reduce travel with the next forward ones."""
        if forward:
            with torch.enable_grad():
                _autocast.update_scales()
        else:
            cls._replayed_gradients = {state: mode for state, mode in cls._replayed_gradients.items() if state()}
            _scaling.update(cls._replayed_gradients, False)

    @classmethod
    def set_skip_fp8_weight_update_tensor(cls, skip: bool) -> None:
        """Allows graphs to reuse their quantized weights. Ours quantize them in every replay, which is always right."""
        cls._skip_weight_update = torch.tensor([float(skip)], device="cpu")

    @classmethod
    def get_skip_fp8_weight_update_tensor(cls) -> torch.Tensor | None:
        return cls._skip_weight_update
