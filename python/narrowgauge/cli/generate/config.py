"""A Hugging Face model's JSON files, read with checks."""

import json
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from narrowgauge.cli.errors import UserError, one_line

_Value = TypeVar("_Value")
_SMALLEST, _LARGEST = 1e-30, 1e30  # Numbers end up in FP32, as factors and as divisors.


class Fields:
    """One JSON object. A null is read as an absent field, and a field with no default is required."""

    def __init__(self, path: Path, values: dict[str, Any], prefix: str = "") -> None:
        self.path = path
        self.values = {name: value for name, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()
        self._prefix = prefix

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            values = json.loads(path.read_bytes())
        except (RecursionError, ValueError) as error:
            raise UserError(f"{path} is not valid JSON ({one_line(error)}). Restore it.") from None
        if not isinstance(values, dict):
            raise UserError(f"{path} holds no JSON object. Restore it.")
        return cls(path, values)

    def typed(self, name: str, kind: type[_Value], default: _Value | None = None) -> _Value:
        value = self.values.get(name, default)
        if not isinstance(value, kind):
            self.reject(name, f"a JSON {kind.__name__}")
        return value

    def section(self, name: str) -> "Fields":
        return Fields(self.path, self.typed(name, dict, {}), f"{self._prefix}{name}.")

    def count(self, name: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        value = self.values.get(name, default)
        if type(value) is not int or not 1 <= value <= most:
            self.reject(name, f"a whole number from 1 to {most:,}")
        return value

    def number(self, name: str, default: float | None = None, above: float = 0) -> float:
        value = self.values.get(name, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not value > above:
            self.reject(name, f"a number above {above:g}")
        if not _SMALLEST <= value <= _LARGEST:
            self.reject(name, f"a number from {_SMALLEST:g} to {_LARGEST:g}")
        return float(value)

    def tokens(self, name: str) -> list[int]:
        value = self.values.get(name, [])
        tokens = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in tokens):
            self.reject(name, "a token or a list of them")
        return tokens

    def only(self, name: str, *supported: Any) -> Any:
        """One of the `supported` values, of which the first is the default."""
        value = self.values.get(name, supported[0])
        if value not in supported:
            choices = " or ".join("none" if choice is None else json.dumps(choice) for choice in supported)
            raise UserError(f"{self._show(name)}, which is not supported. Use a model with {choices}.")
        return value

    def reject(self, name: str, expected: str) -> NoReturn:
        raise UserError(f"{self._show(name)}. It must be {expected}.")

    def _show(self, name: str) -> str:
        value = json.dumps(self.values[name]) if name in self.values else "missing"
        return f"{self.path}: {self._prefix}{name} is {value if len(value) <= 80 else value[:77] + '...'}"
