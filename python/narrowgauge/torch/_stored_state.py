"""Delayed scaling's state in a state dict.

Ours is five plain tensors whose keys are `fp8_meta_` and a name: `version`, and the four of `TENSOR_NAMES`.
Transformer Engine's is a pickle under `_extra_state`, which is read and never written.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from narrowgauge import _delayed_scaling
from narrowgauge._delayed_scaling import PREFIX, TENSOR_NAMES, VERSION_KEY
from narrowgauge._formats import MODULE_STATE
from narrowgauge.torch import _extra_state

KEYS = ("_extra_state", *(PREFIX + name for name in ("version", *TENSOR_NAMES)))
_VALUE_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64

# Any of TENSOR_NAMES, and "recipe".
Fp8State = dict[str, Any]


class Attribute:
    """An entry as an attribute of its module: PyTorch's tools look up a state dict's keys so, and swap them."""

    def __set_name__(self, owner: type, key: str) -> None:
        self._key = key
        self._field, _, self._way = key.removeprefix(PREFIX).rpartition("_")

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        if "scaling_fwd" not in module.fp8_meta:
            raise AttributeError(self._key)
        if not self._field:
            return _version()
        return getattr(module.fp8_meta["scaling_" + self._way], self._field)

    def __set__(self, module: Any, value: torch.Tensor) -> None:
        if "scaling_fwd" not in module.fp8_meta:
            raise ValueError(
                f"{module._op}: {self._key} is being set, but it has no state of delayed scaling yet. Call its "
                "init_fp8_metadata() inside autocast first, or leave the entry out with plain_state_dict."
            )
        if self._field:
            setattr(module.fp8_meta["scaling_" + self._way], self._field, value)
        else:
            _check_version(value)


def write(tensors: dict[str, torch.Tensor], destination: dict[str, Any], prefix: str) -> None:
    destination[prefix + VERSION_KEY] = _version()
    for name in TENSOR_NAMES:
        destination[prefix + PREFIX + name] = tensors[name]


def without_nans(history: torch.Tensor) -> torch.Tensor:
    """An overflow can leave a NaN amax. Infinity holds the scale just as it does, and is not taken for damage."""
    if not history.is_meta and (nans := history.isnan()).any():
        return history.masked_fill(nans, torch.inf)
    return history


def kind_fault(tensor: torch.Tensor) -> str:
    """Why a stored tensor's elements cannot be taken as values, if they cannot."""
    if tensor.dtype not in _VALUE_DTYPES:
        return f"has dtype {tensor.dtype}. Load FP16, BF16, FP32 or FP64 values, and not their codes."
    return "" if tensor.layout == torch.strided else f"has layout {tensor.layout}. Load a dense tensor."


def entries(state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
    """One module's FP8 entries, without their prefix."""
    return {key: state_dict[prefix + key] for key in KEYS if prefix + key in state_dict}


def read(stored: dict[str, Any]) -> Fp8State:
    """Raises ValueError if the entries cannot be understood."""
    ours = {key.removeprefix(PREFIX): value for key, value in stored.items() if key.startswith(PREFIX)}
    if not ours:
        return _extra_state.read(stored.get("_extra_state"))
    _check_version(ours.get("version", MODULE_STATE.version))
    if missing := [PREFIX + name for name in ("version", *TENSOR_NAMES) if name not in ours]:
        raise ValueError(f"the FP8 state lacks {', '.join(missing)}. Keep all fp8_meta entries of a module, or none.")
    return ours


def _version() -> torch.Tensor:
    return torch.tensor(MODULE_STATE.version, device="cpu")


def _check_version(version: object) -> None:
    if isinstance(version, torch.Tensor) and not version.is_meta and version.layout == torch.strided:
        version = version.tolist()
    _delayed_scaling.check_version(version)


def has_scales(state: Fp8State) -> bool:
    return any(name in state for name in TENSOR_NAMES)


def check_scales(state: Fp8State, way: str, width: int) -> None:
    """Raises ValueError unless the direction `way` has `width` usable slots."""
    scale, history = state.get("scale_" + way), state.get("amax_history_" + way)
    if not (
        isinstance(scale, torch.Tensor)
        and isinstance(history, torch.Tensor)
        and scale.shape == history.shape[1:] == (width,)
        and len(history) > 0
    ):
        found = [list(tensor.shape) if isinstance(tensor, torch.Tensor) else None for tensor in (scale, history)]
        raise ValueError(
            f"scale_{way} and amax_history_{way} have shapes {found[0]} and {found[1]}, but this module needs "
            f"[{width}] and [length, {width}]. Load the state of a module of the same kind."
        )
    if scale.is_meta or history.is_meta:
        raise ValueError(f"scale_{way} or amax_history_{way} is on the meta device. Load tensors that hold values.")
    for name, tensor in ((f"scale_{way}", scale), (f"amax_history_{way}", history)):
        if fault := kind_fault(tensor):
            raise ValueError(f"{name} {fault}")
    _delayed_scaling.check_scale(way, scale, scale.float())
    _delayed_scaling.check_history(way, history)


def plain_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict without delayed scaling's entries, which PyTorch's own modules would refuse in a strict load."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"plain_state_dict: state_dict is of type {type(state_dict).__name__}. Pass a module's state_dict()."
        )
    ours = tuple(f".{key}" for key in KEYS if key.startswith(PREFIX))
    plain = OrderedDict((key, value) for key, value in state_dict.items() if not f".{key}".endswith(ours))
    vars(plain).update(getattr(state_dict, "__dict__", {}))  # PyTorch keeps its modules' versions there.
    return plain
