"""Delayed scaling's state in a state dict.

Ours is five plain tensors under `fp8_meta.`: `version`, and the four of `TENSOR_NAMES`. Transformer Engine's is
a pickle under `_extra_state`, which is read and never written.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from narrowgauge.torch import _extra_state

VERSION = 1
TENSOR_NAMES = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")
_PREFIX = "fp8_meta."
_KEYS = ("_extra_state", *(_PREFIX + name for name in ("version", *TENSOR_NAMES)))

# Any of TENSOR_NAMES, and "recipe".
Fp8State = dict[str, Any]


def write(tensors: dict[str, torch.Tensor], destination: dict[str, Any], prefix: str) -> None:
    destination[f"{prefix}{_PREFIX}version"] = torch.tensor(VERSION, device="cpu")
    destination.update({prefix + _PREFIX + name: tensors[name] for name in TENSOR_NAMES})


def split(state_dict: dict[str, Any], prefix: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """One module's FP8 entries, without their prefix, and all other entries."""
    stored = {key: state_dict[prefix + key] for key in _KEYS if prefix + key in state_dict}
    if not stored:
        return stored, state_dict
    return stored, {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in stored}


def read(stored: dict[str, Any]) -> Fp8State:
    """Raises ValueError if the entries cannot be understood."""
    ours = {key.removeprefix(_PREFIX): value for key, value in stored.items() if key.startswith(_PREFIX)}
    if not ours:
        return _extra_state.read(stored.get("_extra_state"))
    version = ours.get("version", VERSION)
    version = version.tolist() if isinstance(version, torch.Tensor) else version
    if version != VERSION:
        remedy = "Upgrade narrowgauge" if isinstance(version, int) and version > VERSION else "Restore it from a copy"
        raise ValueError(f"fp8_meta.version is {version!r}, and this release reads version {VERSION}. {remedy}.")
    if missing := [_PREFIX + name for name in ("version", *TENSOR_NAMES) if name not in ours]:
        raise ValueError(f"the FP8 state lacks {', '.join(missing)}. Keep all fp8_meta entries of a module, or none.")
    return ours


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
    if not ((scale > 0) & scale.isfinite()).all():
        raise ValueError(f"scale_{way} is {scale.tolist()}. Load scales that are positive and finite.")
    if (history < 0).any():
        raise ValueError(f"amax_history_{way} holds {history.min().item()}. Load magnitudes, which are not negative.")


def plain_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict without delayed scaling's entries, which PyTorch's own modules would refuse in a strict load."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"plain_state_dict: state_dict is of type {type(state_dict).__name__}. Pass a module's state_dict()."
        )
    ours = tuple(f".{key}" for key in _KEYS if key.startswith(_PREFIX))
    plain = OrderedDict((key, value) for key, value in state_dict.items() if not f".{key}".endswith(ours))
    vars(plain).update(getattr(state_dict, "__dict__", {}))  # PyTorch keeps its modules' versions there.
    return plain
