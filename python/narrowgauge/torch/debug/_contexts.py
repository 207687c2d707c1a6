"""The context managers. Like `autocast`, each decides for the forward passes inside it, and for their backward ones."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import torch

from narrowgauge import _arguments, _specs
from narrowgauge._modes import checked_recipe
from narrowgauge._specs.inspection import Override, Probe
from narrowgauge.recipe import Recipe
from narrowgauge.torch import _inspection, _regions
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._inspection import Layer, Log
from narrowgauge.torch.debug._gemms import GEMMS, INPUTS, OPERANDS, TENSORS, quantizer_of, unquantized
from narrowgauge.torch.debug._names import Patterns, Selection
from narrowgauge.torch.debug._report import IN_USE, Report, Row
from narrowgauge.torch.debug._statistics import Logs


def _some_of(op: str, name: str, given: str | Iterable[str], choices: Sequence[str]) -> list[str]:
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not values or any(value not in choices for value in values):
        raise ValueError(f"{op}: {name} is {given!r}. Pass one or more of {', '.join(map(repr, choices))}.")
    return [choice for choice in choices if choice in values]


def _stateless(op: str, name: str, recipe: Recipe) -> _specs.Recipe:
    checked_recipe(op, name, recipe)
    if recipe.delayed() or recipe.custom():
        raise ValueError(
            f"{op}: {name} is a {type(recipe).__name__}, whose state only a run under it has. Pass "
            "Float8CurrentScaling, or a block recipe."
        )
    _arguments.refuse(op, **{f"{name}.fp8_dpa": recipe.fp8_dpa, f"{name}.fp8_mha": recipe.fp8_mha})
    return recipe._spec()


class Context:
    """Applies `overrides` to the chosen layers while it is entered, which it may be again and again."""

    def __init__(
        self, op: str, model: torch.nn.Module | None, layers: Patterns, overrides: Sequence[Override] = ()
    ) -> None:
        self._op, self._selection, self._overrides = op, Selection(op, model, layers), overrides

    @not_compiled
    def __enter__(self) -> Self:
        _inspection.switch_on(self)
        return self

    @not_compiled
    def __exit__(self, error_type: object, *_: object) -> None:
        _inspection.switch_off(self)
        if error_type is None and self._selection.unmatched:
            patterns = ", ".join(map(repr, self._selection.unmatched))
            warnings.warn(
                f"{self._op}: no layer that ran has a name that matches {patterns}. Give the modules names, or pass "
                "the model.",
                stacklevel=2,
            )

    def _overrides_of(self, layer: Layer) -> Sequence[Override]:
        return self._overrides if self._selection.chooses(layer) else ()

    def _log_of(self, layers: Sequence[Layer], device: torch.device) -> Log | None:
        return None


class Inspector(Context):
    """What `inspect` returns. Its statistics gather on the device, over all passes, until `reset()`."""

    def __init__(
        self,
        model: torch.nn.Module | None,
        layers: Patterns,
        tensors: str | Iterable[str],
        formats: Mapping[str, Recipe] | None,
    ) -> None:
        op = "inspect"
        super().__init__(op, model, layers)
        formats = {} if formats is None else formats
        if not isinstance(formats, Mapping) or not all(isinstance(name, str) and name != IN_USE for name in formats):
            raise TypeError(f"{op}: formats is {formats!r}. Pass a mapping to recipes, from names other than 'recipe'.")
        trials = {name: _stateless(op, f"formats[{name!r}]", recipe) for name, recipe in formats.items()}
        self._formats = list(trials)
        # Each row of a layer's report, as (tensor, gemm, format), and the probe that it comes from.
        self._probes: dict[tuple[str, str | None, str | None], Probe] = {}
        for tensor in _some_of(op, "tensors", tensors, TENSORS):
            self._probes[tensor, None, None] = Probe(tensor)
            for gemm in (gemm for gemm in GEMMS if tensor in OPERANDS[gemm]):
                in_use = self._probes[tensor, gemm, IN_USE] = Probe(tensor, True, OPERANDS[gemm][tensor])
                for name, recipe in trials.items():
                    self._probes[tensor, gemm, name] = in_use._replace(trial=quantizer_of(recipe, tensor))
        self._logs = Logs()
        self._chosen: dict[str, None] = {}

    def _log_of(self, layers: Sequence[Layer], device: torch.device) -> Log | None:
        chosen = [layer for layer in layers if self._selection.chooses(layer)]
        if not chosen:
            return None
        self._chosen.update(dict.fromkeys(map(self._selection.name, chosen)))
        trains = _regions.trains()
        probes = [probe for probe in self._probes.values() if trains or not probe.columnwise]
        return self._logs.get([self._selection.name(layer) for layer in layers], probes, device)

    def report(self) -> Report:
        """Waits for the device, which nothing else here does. A weight's counts and sums are those of one pass."""
        readings = self._logs.read()
        rows = [
            Row(layer, *row, found._averaged() if probe.tensor == "weight" else found)
            for layer in self._chosen
            for row, probe in self._probes.items()
            if (found := readings.get((layer, probe))) and found.elements
        ]
        return Report(rows, self._formats)

    def reset(self) -> None:
        self._logs.clear()


def inspect(
    model: torch.nn.Module | None = None,
    layers: Patterns = "*",
    *,
    tensors: str | Iterable[str] = INPUTS,
    formats: Mapping[str, Recipe] | None = None,
) -> Inspector:
    """Measures `tensors` of the chosen layers, and what quantization does to them. It changes no bit of a result.

    `layers` are shell patterns for the modules' `name`, and for their paths in `model`. `formats` names other recipes
    to try on the same operands. Besides those, `tensors` may name the results: "output", "dgrad" and "wgrad".
    """
    return Inspector(model, layers, tensors, formats)


def disable_quantization(
    model: torch.nn.Module | None = None, layers: Patterns = "*", *, gemms: str | Iterable[str] = GEMMS
) -> Context:
    """Runs these products of the chosen layers in the activations' type. Delayed scaling goes on recording amax."""
    op = "disable_quantization"
    overrides = [change for gemm in _some_of(op, "gemms", gemms, GEMMS) for change in unquantized(gemm, {})]
    return Context(op, model, layers, overrides)


def fake_quantization(
    model: torch.nn.Module | None = None,
    layers: Patterns = "*",
    *,
    recipe: Recipe,
    gemms: str | Iterable[str] = GEMMS,
    tensors: str | Iterable[str] = INPUTS,
) -> Context:
    """As `disable_quantization`, but `tensors` are first quantized by `recipe`, and turned back into values."""
    op = "fake_quantization"
    spec = _stateless(op, "recipe", recipe)
    fakes = {tensor: quantizer_of(spec, tensor) for tensor in _some_of(op, "tensors", tensors, INPUTS)}
    overrides = [change for gemm in _some_of(op, "gemms", gemms, GEMMS) for change in unquantized(gemm, fakes)]
    if not any(change.fake for change in overrides):
        raise ValueError(
            f"{op}: tensors is {tensors!r}, which gemms {gemms!r} do not read. Name one of their operands."
        )
    return Context(op, model, layers, overrides)
