"""Delayed scaling's state in a state dict: the five plain tensors that the PyTorch front end stores too.

Paddle gives a layer no part in being loaded by its parent. The loader lists the entries that the model has now, skips
any whose stored shape differs, and calls `set_value` on the others. So a layer always has its entries, and lists
`_Receiver`s for them when it is being loaded.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import paddle

from narrowgauge import _delayed_scaling
from narrowgauge._delayed_scaling import PREFIX, VERSION_KEY
from narrowgauge._formats import MODULE_STATE
from narrowgauge.paddle._scaling import ScalingState, nan_as_infinity
from narrowgauge.paddle._settings import without_amp

_VALUE_DTYPES = paddle.float16, paddle.bfloat16, paddle.float32, paddle.float64


def entries(states: Mapping[str, ScalingState]) -> dict[str, paddle.Tensor]:
    """`states` are by direction."""
    stored = {VERSION_KEY: paddle.to_tensor(MODULE_STATE.version)}
    for way, state in states.items():
        with without_amp():
            history = nan_as_infinity(state.amax_history) if state.amax_history.isnan().any() else state.amax_history
        stored |= {f"{PREFIX}scale_{way}": state.scale, f"{PREFIX}amax_history_{way}": history}
    return stored


def receivers(op: str, prefix: str, states: Mapping[str, ScalingState]) -> dict[str, paddle.Tensor]:
    """The same entries, for Paddle's loader."""
    stored = entries(states)
    loaders: dict[str, Callable[[paddle.Tensor], None]] = {
        VERSION_KEY: lambda version: _delayed_scaling.check_version(version.item())
    }
    for way, state in states.items():
        loaders[f"{PREFIX}scale_{way}"] = partial(_load_scale, state, way)
        loaders[f"{PREFIX}amax_history_{way}"] = partial(_load_history, state, way)
    return {key: _Receiver(stored[key], f"{op}: in {prefix}{key}", load) for key, load in loaders.items()}


def _values(name: str, stored: paddle.Tensor, like: paddle.Tensor) -> paddle.Tensor:
    if stored.dtype not in _VALUE_DTYPES:
        raise ValueError(f"{name} has dtype {stored.dtype}. Load FP16, BF16, FP32 or FP64 values.")
    return stored.astype(paddle.float32).to(like.place).contiguous()


def _load_scale(state: ScalingState, way: str, stored: paddle.Tensor) -> None:
    scale = _values(f"scale_{way}", stored, state.scale)
    _delayed_scaling.check_scale(way, stored, scale)
    state.scale = scale


def _load_history(state: ScalingState, way: str, stored: paddle.Tensor) -> None:
    history = _values(f"amax_history_{way}", stored, state.amax_history)
    _delayed_scaling.check_history(way, history)
    state.amax_history = history


class _AnyLength(int):
    """The length of a history. A stored one may have any other, which the next pass fits to its recipe."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int) and other > 0

    __hash__ = int.__hash__


class _Receiver(paddle.Tensor):
    """An entry that checks what it is given, and puts a copy in the state."""

    def __init__(self, value: paddle.Tensor, where: str, load: Callable[[paddle.Tensor], None]) -> None:
        super().__init__(value, place=value.place)
        self._where, self._load = where, load

    @property
    def shape(self) -> list[int]:
        shape = list(super().shape)
        return [_AnyLength(shape[0]), shape[1]] if len(shape) == 2 else shape

    def set_value(self, value: Any) -> None:
        try:
            with without_amp():
                self._load(value.detach().clone() if isinstance(value, paddle.Tensor) else paddle.to_tensor(value))
        except ValueError as error:
            raise ValueError(f"{self._where}: {error}") from None
