"""`convert`: puts the linear layers of an existing model under `autocast`."""

import statistics
from collections import Counter
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch.nn.utils import parametrize

from narrowgauge import _arguments
from narrowgauge.torch import _converted, _model_init, _weights
from narrowgauge.torch._module import DTYPES
from narrowgauge.torch.linear import Linear
from narrowgauge.torch.tensor import QuantizedTensor

__all__ = ["Conversion", "ConversionTable", "convert"]

# From benchmarks/break_even.py, whose figures are in docs/convert.md.
_BREAK_EVEN_SIZE = 1600
_OURS = "it is a narrowgauge layer already"

_Quantization = tuple[_model_init.WeightFormat, QuantizedTensor | None]
Skip = Collection[str] | Callable[[str, torch.nn.Module], bool]


class Conversion(NamedTuple):
    """What `convert` did with one linear layer, and why. `quantized` says whether its weight is now kept so."""

    name: str
    in_features: int
    out_features: int
    converted: bool
    quantized: bool
    reason: str


class ConversionTable(tuple[Conversion, ...]):
    """A `Conversion` for each linear layer, in the model's order. It prints as a table."""

    def __repr__(self) -> str:
        lines = [("layer", "in", "out", "converted", "quantized", "reason")]
        for row in self:
            converted, quantized = ("yes" if flag else "no" for flag in (row.converted, row.quantized))
            name = row.name or "(model)"
            lines.append((name, str(row.in_features), str(row.out_features), converted, quantized, row.reason))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*text, f"{sum(row.converted for row in self)} of {len(self)} linear layers converted"])


def convert(model: torch.nn.Module, *, min_size: int | None = None, skip: Skip = ()) -> ConversionTable:
    """Makes each `nn.Linear` and Hugging Face `Conv1D` of `model` a narrowgauge `Linear`, in place.

    The modules and their parameters remain the same objects, so names, ties, hooks and optimizers are kept, and
    the model may be on the meta device. The layers then quantize inside `autocast`. Inside
    `quantized_model_init`, their weights are also kept quantized from now on, except those that are tied. So are
    those of the layers that are narrowgauge's already.

    A layer's size is the harmonic mean of its two widths. One below `min_size` is left alone: the default is the
    size from which FP8 keeps up with BF16 on an H100, and 0 converts all. So is one that `skip` picks, by
    shell-style patterns of full names or as a function of the name and the module.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"convert: model is of type {type(model).__name__}. Pass a torch.nn.Module.")
    least = _BREAK_EVEN_SIZE if min_size is None else _arguments.count("convert", "min_size", min_size)
    layers = _linear_layers(model)
    skipped = _skipped(layers, skip)
    bypassed = {module.out_proj for module in model.modules() if isinstance(module, torch.nn.MultiheadAttention)}
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))

    decisions: dict[Any, Conversion] = {}
    weights: dict[Any, dict[str, _Quantization]] = {}
    for module, names in layers.items():
        widths = _converted.features(module)
        size = round(statistics.harmonic_mean(widths))
        too_small = f"size {size} is below min_size {least}" if size < least else ""
        if module in skipped:
            objection = "skip picks it"
        elif module in bypassed:
            objection = "nn.MultiheadAttention reads its weight, and never calls it"
        else:
            objection = _obstacle(module) or too_small
        reason = objection or f"size {size} reaches min_size {least}"
        quantized = bool(getattr(module, "_weight_formats", None))
        if _model_init.is_enabled() and not quantized and objection in ("", _OURS):
            if hindrance := too_small or _why_unquantized(module, owners):
                reason += f", but {hindrance}"
            else:
                weights[module] = _prepare_quantizing(names[0], module)
                quantized = bool(weights[module])
        decisions[module] = Conversion(names[0], *widths, not objection, quantized, reason)
    for layer, decision in decisions.items():  # Only now, so that an error above leaves the model as it was.
        if decision.converted:
            _converted.adopt(layer)
        for name, quantization in weights.get(layer, {}).items():
            layer._keep_quantized(name, *quantization)
    return ConversionTable(decisions.values())


def _own_weights(module: torch.nn.Module) -> dict[str, Any]:
    return {name: module._parameters.get(name) for name in getattr(module, "weight_names", ["weight"])}


def _why_unquantized(module: torch.nn.Module, owners: Counter[int]) -> str:
    for name, weight in _own_weights(module).items():
        if type(weight) is not torch.nn.Parameter or weight.dtype not in DTYPES:
            return f"its {name} is no plain FP32, FP16 or BF16 parameter"
        if owners[id(weight)] > 1:
            return f"its {name} is tied"
    return ""


def _prepare_quantizing(name: str, module: torch.nn.Module) -> dict[str, _Quantization]:
    """Does the steps that may be refused, among them all that run a custom recipe's code, and changes nothing."""
    prepared = {}
    for key, weight in _own_weights(module).items():
        if not (kept := _model_init.weight_format()):
            continue
        if _weights.is_held(weight):
            raise ValueError(
                f"convert: the weight of '{name}' is held by a view, an autograd graph or a compiled function, so it "
                "cannot be quantized in place. Convert the model before you use it."
            )
        # Our own formats wait, so that the codes of all weights need not fit beside their values.
        early = kept.recipe.custom() and not weight.is_meta
        transposed = _converted.is_transposed(module)
        prepared[key] = kept, _weights.quantize_weight(kept, weight.data, transposed) if early else None
    return prepared


def _linear_layers(model: torch.nn.Module) -> dict[torch.nn.Module, list[str]]:
    """Each one's names. It has several if it is shared."""
    layers: dict[torch.nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Linear) or _converted.known_base(module):
            layers.setdefault(module, []).append(name)
    return layers


def _skipped(layers: dict[torch.nn.Module, list[str]], skip: Skip) -> set[torch.nn.Module]:
    named = [(name, module) for module, names in layers.items() for name in names]
    if callable(skip):
        return {module for name, module in named if skip(name, module)}
    if isinstance(skip, str) or not (isinstance(skip, Collection) and all(isinstance(item, str) for item in skip)):
        raise TypeError(f"convert: skip is {skip!r}. Pass a list of patterns, or a function of (name, module).")
    skipped = set()
    for pattern in skip:
        matches = {module for name, module in named if fnmatchcase(name, pattern)}
        if not matches:
            example = f", such as '{named[-1][0]}'" if named else ""
            raise ValueError(
                f"convert: skip has the pattern '{pattern}', which matches no linear layer. "
                f"Match full names{example}; * stands for any text."
            )
        skipped |= matches
    return skipped


def _obstacle(module: torch.nn.Module) -> str:
    """Why converting the module would change what it computes, or could not work."""
    if isinstance(module, Linear):
        return _OURS
    base = _converted.known_base(module)
    if base is None or type(module).forward is not base.forward:
        return f"{type(module).__name__} has a forward of its own"
    if "forward" in vars(module):
        return "its forward is wrapped: convert the model first"
    if parametrize.is_parametrized(module):
        return "it is parametrized: convert the model first"
    weight = module.weight
    if type(weight) not in (torch.nn.Parameter, torch.Tensor):
        return f"its weight is a {type(weight).__name__}"
    return "" if weight.dtype in DTYPES else f"its weight is {weight.dtype}"
