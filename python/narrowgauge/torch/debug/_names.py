"""What layers are called, and which of them a set of patterns chooses."""

import itertools
import weakref
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch

from narrowgauge.torch._inspection import Layer, suffixes
from narrowgauge.torch._products import ProductModule

Patterns = str | Iterable[str]


class Names:
    """A module's own name, or else "Layer_1" and so on, in the order in which they are asked for."""

    def __init__(self) -> None:
        self._numbers: weakref.WeakKeyDictionary[torch.nn.Module, int] = weakref.WeakKeyDictionary()
        self._count = itertools.count(1)

    def of(self, module: ProductModule) -> str:
        if module.name is not None:
            return str(module.name)
        if module not in self._numbers:
            self._numbers[module] = next(self._count)
        return f"Layer_{self._numbers[module]}"


def _matches(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


class Selection:
    """The layers whose names match a pattern, or lie below one that does. With a model, only its layers count."""

    def __init__(self, op: str, model: torch.nn.Module | None, layers: Patterns) -> None:
        if model is not None and not isinstance(model, torch.nn.Module):
            raise TypeError(f"{op}: model is {model!r}. Pass a torch.nn.Module, and patterns as layers=.")
        self.patterns = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
        if not self.patterns or not all(isinstance(pattern, str) for pattern in self.patterns):
            raise TypeError(f"{op}: layers is {layers!r}. Pass a pattern such as '*.fc1', or a list of them.")
        self.unmatched = dict.fromkeys(self.patterns)
        self._names = Names()
        self._paths: dict[torch.nn.Module, list[str]] | None = None
        if model is None:
            return
        self._paths = {}
        for path, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, ProductModule):
                self._paths.setdefault(module, []).append(path or module.name or module._op)
        known = [Layer(module, suffix, None) for module in self._paths for suffix in suffixes(module)]  # type: ignore[arg-type]
        if not known:
            raise ValueError(f"{op}: model has no narrowgauge layer with a product. Call convert() on it first.")
        for layer in known:
            self.chooses(layer)
        if self.unmatched:
            raise ValueError(
                f"{op}: layers has {next(iter(self.unmatched))!r}, which matches none of the model's. Pass patterns "
                f"for names such as {self.name(known[0])!r} and {self.name(known[-1])!r}."
            )

    def name(self, layer: Layer) -> str:
        """That of a layer in the model is its first path."""
        return (self._paths[layer.module][0] if self._paths else self._names.of(layer.module)) + layer.suffix

    def chooses(self, layer: Layer) -> bool:
        if self._paths is None:
            names = [self._names.of(layer.module)]
        elif paths := self._paths.get(layer.module):
            names = paths if layer.module.name is None else [*paths, str(layer.module.name)]
        else:
            return False
        matched = [p for p in self.patterns if any(_matches(p, name + layer.suffix) for name in names)]
        for pattern in matched:
            self.unmatched.pop(pattern, None)
        return bool(matched)
