"""A model's and an optimizer's state as a checkpoint's entries, whose names and shapes no layout changes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import STORAGE_TYPES, TensorStorageMetadata
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from narrowgauge._delayed_scaling import PREFIX, TENSOR_NAMES
from narrowgauge.torch import _loading
from narrowgauge.torch._data_parallel import pieces
from narrowgauge.torch._data_parallel.layouts import Layout, Split, is_dtensor, splits_in
from narrowgauge.torch._recipe_module import RecipeModule
from narrowgauge.torch.optimizers import _states
from narrowgauge.torch.optimizers._stateful import StatefulOptimizer

Entries = dict[str, Any]
_OPTIONS = "options"  # After a parameter's name: those of its group. Pipeline stages have different groups.


def _without(key: str, *wrappers: str) -> str:
    return ".".join(part for part in key.split(".") if part and part not in wrappers)


def _state_key(path: str) -> str:
    """A checkpoint wrapper leaves itself out of a state dict's keys."""
    return _without(path, "_checkpoint_wrapped_module")


def _name(path: str) -> str:
    return _without(_state_key(path), "_orig_mod")


class Training:
    """A model and its optimizer. Entries are "model." and a state dict's key, or "optimizer.", a name and a state."""

    def __init__(self, op: str, model: Any, optimizer: Any) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"{op}: model is of type {type(model).__name__}. Pass a torch.nn.Module.")
        if not isinstance(optimizer, torch.optim.Optimizer | None):
            raise TypeError(f"{op}: optimizer is of type {type(optimizer).__name__}. Pass an optimizer, or None.")
        model = getattr(model, "_orig_mod", model)
        model = model.module if isinstance(model, DistributedDataParallel) else model
        if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
            raise NotImplementedError(
                f"{op}: the model is wrapped in FullyShardedDataParallel. Shard it with fully_shard, or use "
                "torch.distributed.checkpoint.state_dict.get_state_dict."
            )
        self._op, self._model, self._optimizer = op, model, optimizer
        self._state = model.state_dict()  # FSDP2 puts its shards back for it, so it comes first.
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._names = {id(param): _name(path) for path, param in model.named_parameters()}
        segments = {id(param): sizes for each in model.modules() for param, sizes in pieces.segments_in(each)}
        self._splits: dict[str, tuple[Split | None, pieces.Segments | None]] = {
            _name(f"{path}.{name}"): (split, segments.get(id(getattr(module, name))))
            for path, module in self._modules.items()
            for name, split in splits_in(module)
        }
        for path, module in self._modules.items():
            for key, split, sizes in pieces.scale_splits_in(module):
                self._splits[_name(f"{path}.{key}")] = split, sizes
        self._groups: list[dict[str, Any]] = optimizer.param_groups if optimizer else []
        for param in (param for group in self._groups for param in group["params"] if id(param) not in self._names):
            raise ValueError(
                f"{op}: the optimizer has a parameter of shape {list(param.shape)} that is not the model's. Build it "
                "after the model has been sharded and has left the meta device."
            )

    def _presented(self, name: str, value: Any) -> Any:
        return pieces.presented(value, *self._splits.get(name, (None, None)))

    def _numbered(self) -> Iterator[tuple[int, int, Any, str]]:
        """Each parameter's number and its group's, as in an optimizer's state dict; itself; and its name."""
        members = ((row, param) for row, group in enumerate(self._groups) for param in group["params"])
        for number, (row, param) in enumerate(members):
            yield number, row, param, self._names[id(param)]

    def entries(self) -> Entries:
        entries = {f"model.{_name(key)}": self._presented(_name(key), value) for key, value in self._state.items()}
        saved = self._optimizer.state_dict() if self._optimizer else {}
        for number, row, param, name in self._numbered():
            options = {key: value for key, value in saved["param_groups"][row].items() if not key.startswith("param")}
            entries[f"optimizer.{name}.{_OPTIONS}"] = options
            for state, value in saved["state"].get(number, {}).items():
                alike = getattr(value, "shape", None) == param.shape
                entries[f"optimizer.{name}.{state}"] = self._presented(name, value) if alike else value
        return entries

    def load(self, stored: Mapping[str, STORAGE_TYPES], read: Callable[[Entries], None]) -> None:
        """`read` fills entries from the checkpoint. They are new tensors, so a failure there changes nothing."""
        wanted: Entries = {}
        masters: Entries = {}  # Read apart, since they may come from entries that are wanted too.
        state = self._model_state(stored, wanted)
        states = self._optimizer_states(stored, wanted, masters)
        read(wanted)
        read(masters)
        state = {key: wanted[f"model.{_name(key)}"] if value is None else value for key, value in state.items()}
        for path, module in self._modules.items():
            if isinstance(module, RecipeModule):
                _loading.check(self._op, module, state, f"{_state_key(path)}.".lstrip("."))
        if self._optimizer is not None:  # First, since it may still refuse.
            self._optimizer.load_state_dict(self._optimizer_state_dict(states, wanted))
        self._model.load_state_dict(state)

    def _optimizer_state_dict(self, states: dict[int, Entries], wanted: Entries) -> Entries:
        groups: list[Entries] = [group | {"params": []} for group in self._groups]
        for number, row, _, name in self._numbered():
            if not isinstance(options := wanted[f"optimizer.{name}.{_OPTIONS}"], dict):
                raise ValueError(f"{self._op}: the options of {name} are damaged. Restore the checkpoint from a copy.")
            groups[row] |= {key: value for key, value in options.items() if key != "params"}
            groups[row]["params"].append(number)
            for kind in [kind for kind, value in states.get(number, {}).items() if value is None]:
                states[number][kind] = wanted[f"optimizer.{name}.{kind}"]
        return {"state": states, "param_groups": groups}

    def faults(self, stored: Mapping[str, STORAGE_TYPES]) -> Iterator[str]:
        for key, value in self._state.items():
            name = _name(key)
            if name.rpartition(".")[2].startswith(PREFIX) or _varies_in_size(name, value):
                continue
            found, split = stored.get(f"model.{name}"), self._splits.get(name, (None,))[0]
            if found is None:
                yield f"the checkpoint has no {name}. Load that of a model of the same kind."
            elif isinstance(value, torch.Tensor) and value.is_meta:
                yield f"{name} is on the meta device. Call the model's to_empty() first."
            elif isinstance(value, torch.Tensor) != isinstance(found, TensorStorageMetadata):
                yield f"{name} is a tensor only in the checkpoint, or only in the model. Load that of the same kind."
            elif isinstance(found, TensorStorageMetadata) and found.size != (shape := Layout(value, split).whole_shape):
                yield (
                    f"{name} has shape {list(found.size)} in the checkpoint, and {list(shape)} across the ranks. "
                    "Load that of a model of the same size."
                )
        for *_, name in self._numbered():
            if f"optimizer.{name}.{_OPTIONS}" not in stored:
                yield f"the checkpoint has no optimizer state for {name}. Leave out optimizer to load the model alone."

    def _model_state(self, stored: Mapping[str, STORAGE_TYPES], wanted: Entries) -> Entries:
        """A state dict to be filled. It has None for what is no tensor, and the FP8 state that the checkpoint has."""
        state: Entries = {}
        for key, value in self._state.items():
            if _varies_in_size(name := _name(key), value):
                if (found := stored.get(f"model.{name}")) is not None:
                    state[key] = wanted[f"model.{name}"] = _blank(found)
            elif not name.rpartition(".")[2].startswith(PREFIX):
                state[key] = torch.empty_like(value) if isinstance(value, torch.Tensor) else None
                wanted[f"model.{name}"] = self._presented(name, state[key])
        for path, module in self._modules.items():
            for kind in ("version", *TENSOR_NAMES) if isinstance(module, RecipeModule) else ():
                key = _state_key(f"{path}.{PREFIX}{kind}")
                if (found := stored.get(entry := f"model.{_name(key)}")) is not None:
                    state[key] = _blank(found, self._splits.get(_name(key), (None,))[0])
                    wanted[entry] = self._presented(_name(key), state[key])
        for _, _, param, name in self._numbered():
            # An FP32 shard is its own master, so it takes the values that a quantized weight was rounded from.
            master = f"optimizer.{name}.{_states.MASTER}"
            if master in stored and _states.is_gathered_quantized(param) and not self._has_master(param):
                wanted[master] = wanted.pop(f"model.{name}")
        return state

    def _has_master(self, param: torch.Tensor) -> bool:
        ours = self._optimizer
        return isinstance(ours, StatefulOptimizer) and ours._has_master(param)

    def _optimizer_states(
        self, stored: Mapping[str, STORAGE_TYPES], wanted: Entries, masters: Entries
    ) -> dict[int, Entries]:
        kinds: dict[str, list[str]] = {}
        for key in stored:
            owner, _, kind = key.rpartition(".")
            kinds.setdefault(owner, []).append(kind)
        states: dict[int, Entries] = {}
        for number, _, param, name in self._numbered():
            state: Entries = {}
            shape = Layout(param, self._splits.get(name, (None,))[0]).whole_shape
            for kind in kinds[f"optimizer.{name}"]:
                found = stored[entry := f"optimizer.{name}.{kind}"]
                if entry in wanted:
                    continue
                if isinstance(found, TensorStorageMetadata) and found.size == shape:
                    state[kind] = _like(param, found.properties.dtype)
                    wanted[entry] = self._presented(name, state[kind])
                else:
                    state[kind] = wanted[entry] = _blank(found)
            del state[_OPTIONS]
            if state and _states.MASTER not in state and _states.is_quantized(param) and self._has_master(param):
                state[_states.MASTER] = _like(param, torch.float32)  # Loading the weight will round these values.
                masters[f"model.{name}"] = self._presented(name, state[_states.MASTER])
            if state:
                states[number] = state
        return states


def _varies_in_size(name: str, value: Any) -> bool:
    """An `_extra_state` of bytes is a pickle."""
    return name.rpartition(".")[2] == "_extra_state" and getattr(value, "dtype", None) == torch.uint8


def _like(param: Any, dtype: torch.dtype) -> torch.Tensor:
    if is_dtensor(param):
        return torch.empty_like(param.detach(), dtype=dtype)
    return torch.empty(param.shape, dtype=dtype, device=param.device)


def _blank(found: STORAGE_TYPES, split: Split | None = None) -> torch.Tensor | None:
    if not isinstance(found, TensorStorageMetadata):
        return None
    shape = [*found.size]
    if split:
        shape[split.dim] //= split.group.size()
    return torch.empty(shape, dtype=found.properties.dtype, device="cpu")
