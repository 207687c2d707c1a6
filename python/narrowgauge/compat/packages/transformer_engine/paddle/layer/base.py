"""Delayed scaling's state under the key `fp8_state`, as the bytes of a pickle.

Paddle calls `state_dict` and `set_state_dict` only on the outermost layer. So in Transformer Engine a layer has that
key only when it is saved alone, and inside a model its state is lost. Here it then has narrowgauge's own entries.
"""

import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from narrowgauge import _delayed_scaling, _pickles
from narrowgauge._delayed_scaling import PREFIX, VERSION_KEY
from narrowgauge.compat._missing import missing
from narrowgauge.paddle import _stored_state
from narrowgauge.paddle._layer import NATIVE, RecipeLayer
from narrowgauge.paddle._scaling import ScalingState

__all__ = ["TransformerEngineBaseLayer"]
__getattr__ = missing(__name__)

_KEY = "fp8_state"
_WAYS = "fwd", "bwd"
_FIELDS = "scale", "amax_history"


class _Dtype(_pickles.Record):
    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def take(self, state: Any) -> None:
        self.code = state[1] + self.code  # Its byte order.


class _Array(_pickles.Record):
    """NumPy's own would trust the pickle, and take its bytes for pointers if it said so."""

    def __init__(self, *_: object) -> None:
        self.state: Any = None

    def take(self, state: Any) -> None:
        self.state = state

    def values(self) -> Any:
        _, shape, dtype, is_fortran, content = self.state
        if dtype.code not in ("<f2", "<f4", "<f8"):
            raise pickle.UnpicklingError(f"an array has dtype {dtype.code}")
        return np.frombuffer(content, dtype.code).reshape(shape, order="F" if is_fortran else "C").copy()


_ALLOWED = {("numpy", "dtype"): _Dtype, ("numpy", "ndarray"): _Array} | {
    (f"numpy.{core}.multiarray", "_reconstruct"): _Array for core in ("core", "_core")
}


def _entries(op: str, stored: Any) -> dict[str, Any]:
    """narrowgauge's, from the pickle. That holds None if the layer never ran in FP8."""
    try:
        if (state := _pickles.load(np.asarray(stored).tobytes(), _ALLOWED)) is None:
            return {}
        _delayed_scaling.check_borrowed_layout(state)
        return {
            f"{PREFIX}{field}_{way}": _Array.values(state[f"scaling_{way}"][field])
            for way in _WAYS
            for field in _FIELDS
        }
    except Exception as error:  # Unpickling raises whatever its bytes lead to.
        raise ValueError(
            f"{op}: {_KEY} cannot be read ({error!r}), so nothing was loaded. Remove it to load the parameters alone."
        ) from error


class TransformerEngineBaseLayer(RecipeLayer):
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        stored = super().state_dict(*args, **kwargs)
        is_prefixed = self.backend == NATIVE and VERSION_KEY not in stored
        if is_prefixed or not kwargs.get("use_hook", True):  # Paddle's loader is the caller that leaves hooks out.
            return stored
        own = {key.removeprefix(PREFIX): stored.pop(key).numpy() for key in [*stored] if key.startswith(PREFIX)}
        state: dict[str, Any] | None = None
        if any(own[f"amax_history_{way}"].any() or (own[f"scale_{way}"] != 1).any() for way in _WAYS if own):
            state = {"global_fp8_fwd_buffer": {}, "global_fp8_bwd_buffer": {}}
            state["extra_fp8_variables"] = {"fp8_checkpoint": True}
            for way in _WAYS:
                fields = {field: own[f"{field}_{way}"] for field in _FIELDS}
                state[f"scaling_{way}"] = fields | {"scale_inv": 1 / fields["scale"]}
        stored[_KEY] = paddle.to_tensor(np.frombuffer(pickle.dumps(state, protocol=4), np.uint8))
        return stored

    def set_state_dict(self, state_dict: Mapping[str, Any], use_structured_name: bool = True) -> Any:
        given = dict(state_dict)
        if _KEY in given:
            entries = _entries(self._op, given.pop(_KEY))
            if self.backend == NATIVE:
                first = {way: ScalingState(len(state.scale)) for way, state in self._states.items()}
                given = _stored_state.entries(first) | entries | given
        return super().set_state_dict(given, use_structured_name)

    set_dict = load_dict = set_state_dict
