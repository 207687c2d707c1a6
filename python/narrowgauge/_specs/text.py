"""Descriptions as JSON, for graphs that outlive the objects which described their passes."""

import importlib.util
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from narrowgauge._formats import EXPORTED_PASS

_PACKAGE = "narrowgauge."


def to_text(spec: Any, replace: Callable[[Any], Any]) -> str:
    """`replace` gives a description for each value that is none."""

    def encode(value: Any) -> Any:
        if hasattr(value, "_fields") and type(value).__module__.startswith(_PACKAGE + "_specs"):
            kind = f"{type(value).__module__.removeprefix(_PACKAGE)}.{type(value).__name__}"
            return {"": kind} | {name: encode(item) for name, item in value._asdict().items()}
        if isinstance(value, tuple):
            return [encode(item) for item in value]
        return value if value is None or isinstance(value, int | float | str) else encode(replace(value))

    return json.dumps({"version": EXPORTED_PASS.version, "outline": encode(spec)}, separators=(",", ":"))


def from_text(text: str) -> Any:
    stored = json.loads(text)
    EXPORTED_PASS.check(stored.get("version"), "narrowgauge: the version of a pass in this graph")
    return _decode(stored["outline"])


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    module, _, name = value.pop("").rpartition(".")
    # The text may come from a file, so it can name only our own named tuples.
    is_ours = re.fullmatch(r"_specs(\.\w+)?", module) and importlib.util.find_spec(_PACKAGE + module)
    kind: Any = getattr(importlib.import_module(_PACKAGE + module), name, None) if is_ours else None
    if not _takes(kind, {*value}):
        raise ValueError(
            f"narrowgauge: a graph describes a {name} with the fields {list(value)}, which this version does not "
            "know. Export the program again."
        )
    return kind(**{field: _decode(item) for field, item in value.items()})


def _takes(kind: Any, given: set[str]) -> bool:
    is_description = hasattr(kind, "_fields") and callable(kind)
    return is_description and {*kind._fields} - {*kind._field_defaults} <= given <= {*kind._fields}


def mapped(spec: Any, function: Callable[[Any], Any]) -> Any:
    """The description with `function` applied to each of its parts, innermost first."""
    if isinstance(spec, tuple):
        items = [mapped(item, function) for item in spec]
        spec = spec._make(items) if hasattr(spec, "_make") else tuple(items)
    return function(spec)


def parts(spec: Any) -> Iterator[Any]:
    """The description itself, and everything within it."""
    yield spec
    for item in spec if isinstance(spec, tuple) else ():
        yield from parts(item)
