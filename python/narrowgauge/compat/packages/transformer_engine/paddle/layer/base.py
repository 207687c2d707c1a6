"""Delayed scaling's state under the key `fp8_state`, as the bytes of a pickle.

Paddle calls `state_dict` and `set_state_dict` only on the outermost layer. So in Transformer Engine a layer has that
key only when it is saved alone, and inside a model its state is lost. Here it then has narrowgauge's own entries.
"""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from narrowgauge._delayed_scaling import PREFIX
from narrowgauge.compat._missing import missing
from narrowgauge.paddle import _stored_state
from narrowgauge.paddle._layer import NATIVE, RecipeLayer
from narrowgauge.paddle._scaling import ScalingState

__all__ = ["TransformerEngineBaseLayer"]
__getattr__ = missing(__name__)

_KEY = "fp8_state"
_WAYS = "fwd", "bwd"
_FIELDS = "scale", "amax_history"


class _ArraysOnly(pickle.Unpickler):
    """A checkpoint cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of an array")


def _entries(op: str, stored: Any) -> dict[str, Any]:
    """narrowgauge's, from the pickle. That holds None if the layer never ran in FP8."""
    try:
        state = _ArraysOnly(io.BytesIO(np.asarray(stored).tobytes())).load()
        ways = () if state is None else _WAYS
        return {f"{PREFIX}{field}_{way}": state[f"scaling_{way}"][field] for way in ways for field in _FIELDS}
    except Exception as error:  # Unpickling raises whatever its bytes lead to.
        raise ValueError(
            f"{op}: {_KEY} cannot be read ({error!r}), so nothing was loaded. Remove it to load the parameters alone."
        ) from error


class TransformerEngineBaseLayer(RecipeLayer):
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        stored = super().state_dict(*args, **kwargs)
        is_prefixed = self.backend == NATIVE and PREFIX + "version" not in stored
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
