"""Reads Transformer Engine's `_extra_state` without running anything that it names.

It is a pickle in a uint8 tensor or, from 1.x, a `torch.save` in a BytesIO. Only the names below are resolved,
and each to a stand-in of ours. Tensors nest their storages in PyTorch's oldest format, which its weights-only loader
no longer takes.
"""

import collections
import contextlib
import dataclasses
import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch

from narrowgauge import _delayed_scaling, _pickles, recipe
from narrowgauge._delayed_scaling import SLOTS, TENSOR_NAMES
from narrowgauge._pickles import Record

_RECIPE_MODULE = "transformer_engine.common.recipe"
_RECORDS = {
    name: type(name, (Record,), {})
    for name in (
        "CustomRecipe",
        "DelayedScaling",
        "Float8BlockScaling",
        "Float8CurrentScaling",
        "MMParams",
        "MXFP8BlockScaling",
        "NVFP4BlockScaling",
        "QParams",
    )
}


def _format(value: Any) -> recipe.Format:
    """Stands in for the enum: PyTorch's loader lets a pickle set attributes on the instances of an allowed class."""
    return recipe.Format(value)


def _format_named(owner: object, name: str) -> recipe.Format:
    """Stands in for `getattr`, through which early releases of Python 3.11 pickle an enum's members."""
    if owner is not _format:
        raise pickle.UnpicklingError("it calls getattr on something other than Format")
    return recipe.Format[name]


_RECIPE_NAMES = _RECORDS | {
    "Format": _format,
    "_FormatHelper": recipe._FormatHelper,
    "_OverrideLinearPrecision": collections.namedtuple("_OverrideLinearPrecision", "fprop dgrad wgrad"),
}


_STORAGE_TYPES: _pickles.Allowed = {
    ("torch", f"{name}Storage"): getattr(torch, name.lower())
    for name in ("BFloat16", "Bool", "Double", "Float", "Half", "Int", "Long", "Short")
} | {("torch", "ByteStorage"): torch.uint8, ("torch", "CharStorage"): torch.int8}


def _load_storage(data: bytes) -> torch.Tensor:
    """Five pickles, then a count of 8 bytes and the values. The fourth is the storage's persistent id."""
    stream = io.BytesIO(data)
    magic, _, _, identity, _ = (_pickles.load_next(stream, _STORAGE_TYPES) for _ in range(5))
    if magic != torch.serialization.MAGIC_NUMBER:
        raise pickle.UnpicklingError("a tensor's storage is not in PyTorch's format")
    _, dtype, _, _, count, _ = identity
    stored_count, values = int.from_bytes(stream.read(8), "little"), bytearray(stream.read())
    if stored_count != count or len(values) != count * dtype.itemsize:
        raise pickle.UnpicklingError(f"a storage of {stored_count} {dtype} values has {len(values)} bytes")
    return torch.frombuffer(values, dtype=dtype).clone() if count else torch.empty(0, dtype=dtype, device="cpu")


def _rebuild_tensor(storage: torch.Tensor, offset: int, shape: Any, strides: Any, *_: object) -> torch.Tensor:
    return storage.as_strided(shape, strides, offset)  # This checks the bounds.


_ALLOWED: _pickles.Allowed = {
    ("builtins", "getattr"): _format_named,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("megatron.core.extensions.transformer_engine", "TEDelayedScaling"): _RECORDS["DelayedScaling"],
    ("megatron.core.safe_globals", "safe_load_from_bytes"): _load_storage,  # Megatron puts it in PyTorch's place.
    ("torch._utils", "_rebuild_tensor_v2"): _rebuild_tensor,
    ("torch.storage", "_load_from_bytes"): _load_storage,
} | {(_RECIPE_MODULE, name): value for name, value in _RECIPE_NAMES.items()}


def _unpickle(stored: object) -> Any:
    if isinstance(stored, io.BytesIO):
        allowed: list[Any] = [(value, f"{_RECIPE_MODULE}.{name}") for name, value in _RECIPE_NAMES.items()]
        with torch.serialization.safe_globals([*allowed, (_format_named, "builtins.getattr")]):
            return torch.load(io.BytesIO(stored.getvalue()), map_location="cpu", weights_only=True)
    if not isinstance(stored, torch.Tensor) or stored.dtype != torch.uint8:
        raise pickle.UnpicklingError("it is neither a uint8 tensor nor a BytesIO")
    return _pickles.load(bytes(stored.flatten().tolist()), _ALLOWED)


def _convert(value: Any) -> Any:
    """Our class of the same name, from the attributes that it knows."""
    if not isinstance(value, Record):
        return value
    ours = getattr(recipe, type(value).__name__)
    known = {field.name for field in dataclasses.fields(ours)}
    return ours(**{name: _convert(item) for name, item in vars(value).items() if name in known})


def _known_entries(state: dict[str, Any]) -> dict[str, Any]:
    for name in TENSOR_NAMES:
        # Strides of zero would let a few bytes stand for terabytes.
        if isinstance(tensor := state.get(name), torch.Tensor) and tensor.nbytes > tensor.untyped_storage().nbytes():
            raise pickle.UnpicklingError(f"{name} has shape {list(tensor.shape)}, and fewer values")
    return {name: state[name] for name in ("recipe", *TENSOR_NAMES) if name in state}


def _as_a_modules(state: dict[str, Any]) -> dict[str, Any]:
    """A fusible operation has a dictionary for each direction, and only the slots that it uses. Those come first."""
    if not state.keys() & {"forward", "backward"}:
        return _known_entries(state)
    state = _known_entries({**state.get("backward", {}), **state.get("forward", {})})
    if histories := [state[key] for key in ("amax_history_fwd", "amax_history_bwd") if key in state]:
        for way, slots in SLOTS.items():
            scale = state.get("scale_" + way, torch.ones(0, device="cpu"))
            history = state.get("amax_history_" + way, histories[0][:, :0])
            unused = 0, max(slots - len(scale), 0)
            state["scale_" + way] = torch.nn.functional.pad(scale, unused, value=1.0)
            state["amax_history_" + way] = torch.nn.functional.pad(history, unused)
    return state


@contextlib.contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Unpickling raises whatever its bytes lead to.
        cause = " ".join(str(error).split()) if not isinstance(error, KeyError) else ""
        raise ValueError(
            f"_extra_state cannot be read: {cause or repr(error)}. Remove that entry to load the weights without "
            "their FP8 state."
        ) from error


def read(stored: object) -> dict[str, Any]:
    """The pickled dictionary's scales, histories and recipe. Raises ValueError if it cannot be read."""
    if stored is None or (isinstance(stored, torch.Tensor) and stored.numel() == 0):
        return {}
    with _naming_damage():
        state = dict(_unpickle(stored) or {})
    _delayed_scaling.check_borrowed_layout(state)
    with _naming_damage():
        state = _as_a_modules(state)
    theirs = state.pop("recipe", None)
    # It only says how the module last ran, so the scales load without it. `autocast` decides how it runs next.
    with contextlib.suppress(Exception):
        if isinstance(ours := _convert(theirs), recipe.Recipe):
            state["recipe"] = ours
    return state
