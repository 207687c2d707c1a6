"""Loads a state dict into a module only if all of it is sound, so that a refusal changes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from narrowgauge import _formats
from narrowgauge.torch import _stored_state


class _Refusal(str):
    """An error message that also tells the modules under `prefix` to load nothing.

    PyTorch visits them next, and the list of messages is all that it passes from a parent to its children.
    """

    prefix: str


class CheckedLoading(torch.nn.Module):
    """Checks its own entries and those of its descendants, before any of them takes one."""

    _is_renewing = False

    def __getstate__(self) -> dict[str, Any]:
        return _formats.stamped(super().__getstate__())  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_formats.unstamped(self, state))  # type: ignore[no-untyped-call]

    @contextmanager
    def _renewing(self) -> Iterator[None]:
        """Marks the parameters that are set inside it as the module's own, and not as a caller's replacements."""
        vars(self)["_is_renewing"] = True
        try:
            yield
        finally:
            del vars(self)["_is_renewing"]

    def _check_fp8_state(self, state: _stored_state.Fp8State) -> None:
        """Raises ValueError if the state does not suit this module. Only those that follow a recipe have any."""

    def _load_fp8_state(self, state: _stored_state.Fp8State, parameters: dict[str, Any]) -> None:
        """Follows the loading of these entries into its parameters, even if `state` is empty."""

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if any(isinstance(message, _Refusal) and prefix.startswith(message.prefix) for message in error_msgs):
            return
        if faults := list(self._faults(state_dict, prefix, local_metadata.get("assign_to_params_buffers", False))):
            error_msgs.append(refusal := _Refusal("\n\t".join(faults)))
            refusal.prefix = prefix
            return
        optional = {prefix + key for key in _stored_state.KEYS}
        reports = [(keys, len(keys)) for keys in (missing_keys, unexpected_keys)]
        with self._renewing():
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
            for keys, earlier in reports:
                keys[earlier:] = [key for key in keys[earlier:] if key not in optional]
            try:  # Only now have its hooks run.
                state = self._read_fp8_state(self._fp8_entries(state_dict, prefix))
            except ValueError as error:
                error_msgs.append(f"{self._title(prefix)}: {error}")
                state = {}
            loaded = {name: state_dict[prefix + name] for name in self._parameters if prefix + name in state_dict}
            self._load_fp8_state(state, loaded)

    def _fp8_entries(self, state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
        return _stored_state.entries(state_dict, prefix)

    def _read_fp8_state(self, entries: dict[str, Any]) -> _stored_state.Fp8State:
        self._check_fp8_state(state := _stored_state.read(entries))
        return state

    def _title(self, prefix: str) -> str:
        return f"{type(self).__name__} '{prefix.rstrip('.')}'"

    def _faults(self, state_dict: dict[str, Any], prefix: str, assigns: bool) -> Iterator[str]:
        owner, entries = self._title(prefix), self._fp8_entries(state_dict, prefix)
        if self._load_state_dict_pre_hooks:  # Megatron's join the experts' pickles into one.
            entries.pop("_extra_state", None)
        try:
            self._read_fp8_state(entries)
        except ValueError as error:
            yield f"{owner}: {error}"
        if self._load_state_dict_pre_hooks:
            return  # They may rewrite the other entries.
        constants = {name: b for name, b in self._buffers.items() if b is not None and b.is_floating_point()}
        for name, parameter in (*self._parameters.items(), *constants.items()):
            if parameter is not None and (
                fault := _fault(state_dict.get(prefix + name, parameter), parameter, assigns)
            ):
                yield f"{owner}: {prefix}{name} {fault}"
        for name, child in self._modules.items():
            if isinstance(child, CheckedLoading) and _loads_as_given(child):
                yield from child._faults(state_dict, f"{prefix}{name}.", assigns)


def check(op: str, module: torch.nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Raises ValueError now if the module is ours and would refuse its entries."""
    if isinstance(module, CheckedLoading) and _loads_as_given(module):
        for fault in module._faults(state_dict, prefix, False):
            raise ValueError(f"{op}: {fault}")


def _loads_as_given(module: CheckedLoading) -> bool:
    """False if a subclass may rewrite its entries first."""
    return type(module)._load_from_state_dict is CheckedLoading._load_from_state_dict


def _fault(stored: object, parameter: torch.Tensor, assigns: bool) -> str:
    if not isinstance(stored, torch.Tensor):
        return f"is of type {type(stored).__name__}. Load a tensor."
    if stored.shape != parameter.shape:
        return (
            f"has shape {list(stored.shape)}, but this module needs {list(parameter.shape)}. "
            "Load the state of a module of the same size."
        )
    if fault := _stored_state.kind_fault(stored):
        return fault
    if stored.is_meta and not (parameter.is_meta or assigns):
        return "is on the meta device. Load tensors that hold values."
    return ""
