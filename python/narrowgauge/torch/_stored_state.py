"""Delayed scaling's state in a state dict.

Ours is five plain tensors under `fp8_meta.`: `version`, and the four of `TENSOR_NAMES`. Transformer Engine's is
a pickle under `_extra_state`, which is read and never written.
"""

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
        raise ValueError(
            f"fp8_meta.version is {version!r}, and this release reads version {VERSION}. Upgrade narrowgauge."
        )
    if missing := [_PREFIX + name for name in ("version", *TENSOR_NAMES) if name not in ours]:
        raise ValueError(f"the FP8 state lacks {', '.join(missing)}. Keep all fp8_meta entries of a module, or none.")
    return ours
