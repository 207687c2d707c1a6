"""Reads another library's pickle without running anything that it names, and in memory that its size bounds."""

import io
import pickle
import types
from collections.abc import Mapping
from typing import Any

# By a global's module and name, the stand-in that the pickle gets for it.
Allowed = Mapping[tuple[str, str], Any]


class Record:
    """Stands in for a pickled object, and takes its attributes."""

    def take(self, state: Any) -> None:
        vars(self).update(state)


def _refuse_bytearray(_: object) -> None:
    raise pickle.UnpicklingError("it holds a bytearray")  # Which Python would allocate before it reads any of it.


class _Unpickler(pickle._Unpickler):
    """The one in Python, whose steps can be guarded. The one in C allocates for whatever index a pickle names."""

    allowed: Allowed

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self.allowed:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not on the allow-list")
        return self.allowed[module, name]

    def persistent_load(self, pid: Any) -> Any:
        return pid

    def _build(self) -> None:
        # BUILD could otherwise set attributes on the allowed classes and functions themselves.
        state, target = self.stack.pop(), self.stack[-1]  # type: ignore[attr-defined]
        if not isinstance(target, Record):
            raise pickle.UnpicklingError(f"it sets attributes on a {type(target).__name__}")
        type(target).take(target, state)

    dispatch = types.MappingProxyType(  # type: ignore[assignment]
        pickle._Unpickler.dispatch | {pickle.BUILD[0]: _build, pickle.BYTEARRAY8[0]: _refuse_bytearray}
    )


def load_next(stream: io.BytesIO, allowed: Allowed) -> Any:
    """A persistent id stands for itself. Damaged data raises whatever its bytes lead to."""
    unpickler = _Unpickler(stream)
    unpickler.allowed = allowed
    return unpickler.load()


def load(data: bytes, allowed: Allowed) -> Any:
    return load_next(io.BytesIO(data), allowed)
