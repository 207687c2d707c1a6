"""Reads the "transformer_engine" section of nvdlfw-inspect's YAML, with the features of Transformer Engine 2.11."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from narrowgauge import _arguments, _specs, recipe
from narrowgauge._specs.inspection import Override, Probe
from narrowgauge.torch.debug._gemms import GEMMS, INPUTS, OPERANDS, RESULTS, TENSORS, quantizer_of, unquantized
from narrowgauge.torch.debug._statistics import Statistics

Options = Mapping[str, Any]
Figure = Callable[[Statistics], float]


def _with_nan(name: str) -> Figure:
    """NaN has not reached a minimum or a maximum, as it does PyTorch's."""
    return lambda found: math.nan if math.isnan(found.sum_magnitudes) else getattr(found, name)


_OF_VALUES = {name: _with_nan(name) for name in ("min", "max", "mean", "std", "l1_norm", "l2_norm", "dynamic_range")}
_OF_VALUES["cur_amax"] = _with_nan("amax")
_OF_CODES: dict[str, Figure] = {
    "underflows%": lambda found: 100 * found.underflow,
    "overflows%": lambda found: 100 * found.saturation,
    "scale_inv_min": lambda found: found.min_scale,
    "scale_inv_max": lambda found: found.max_scale,
    "mse": lambda found: found.mse,
}
_RECIPES: dict[str, recipe.Recipe] = {
    "fp8_delayed_scaling": recipe.DelayedScaling(),
    "fp8_current_scaling": recipe.Float8CurrentScaling(),
    "fp8_block_scaling": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(),
}
_CODES_STAT = re.compile(f"(?:({'|'.join(_RECIPES)})_)?({'|'.join(_OF_CODES)})(_columnwise)?")
_BLOCKWISE = "max_blockwise_dynamic_range"
_LONGEST_BLOCK = 1 << 15
_FAKES = {
    f"{prefix}FP8{name}": _specs.Quantizer(scaling, dtype)
    for prefix, scaling in (("", "current"), ("MX", "mxfp8"))
    for name, dtype in (("E4M3", "float8_e4m3fn"), ("E5M2", "float8_e5m2"))
}


class Schedule(NamedTuple):
    freq: int
    spans: tuple[tuple[int, float], ...]  # Each includes both its ends.

    def includes(self, step: int) -> bool:
        return step % self.freq == 0 and any(first <= step <= last for first, last in self.spans)


class Stat(NamedTuple):
    """One logged scalar: the largest `figure` of its probes."""

    name: str
    schedule: Schedule
    figure: Figure
    unbound: tuple[Probe, ...]
    recipe_name: str | None = None

    def probes(self, layer: str, in_use: _specs.Recipe | None) -> tuple[Probe, ...]:
        """Another recipe than the one in use is tried with its defaults, but in the FP8 format that is in use."""
        if self.recipe_name is None:
            return self.unbound
        (probe,) = self.unbound
        used, trial = (quantizer_of(spec, probe.tensor) for spec in (in_use, _RECIPES[self.recipe_name]._spec()))
        if trial.scaling == used.scaling or (trial.scaling == "delayed" and in_use is None):
            return self.unbound
        if trial.scaling == "delayed":
            raise ValueError(
                f"LogFp8TensorStats: {self.name} is asked of {layer}, which has no delayed scaling and so no history. "
                "Run it under DelayedScaling, or leave that statistic out."
            )
        both_fp8 = trial.format.startswith("float8") and used.format.startswith("float8")
        return (probe._replace(trial=trial._replace(format=used.format) if both_fp8 else trial),)


@dataclass
class LayerConfig:
    stats: list[Stat] = field(default_factory=list)
    # The products that run unquantized, each with the formats that its tensors are faked in.
    unquantized: dict[str, dict[str, _specs.Quantizer]] = field(default_factory=dict)
    rescaled: list[tuple[str, str]] = field(default_factory=list)  # By product and operand.

    def overrides(self, layer: str, in_use: _specs.Recipe | None) -> list[Override]:
        overrides = [change for gemm, fakes in self.unquantized.items() for change in unquantized(gemm, fakes)]
        for gemm, tensor in self.rescaled if in_use else ():
            used = quantizer_of(in_use, tensor)
            if used.scaling not in ("delayed", "current"):
                raise ValueError(
                    f"PerTensorScaling: the {tensor} of {layer} has {used.scaling} scaling, and a product cannot mix "
                    "that with one scale for a tensor. Run it under DelayedScaling, or use FakeQuant."
                )
            overrides.append(Override(tensor, OPERANDS[gemm][tensor], used._replace(scaling="current")))
        return overrides


def _listed(feature: str, name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"{feature}: {name} is {value!r}. Give a list that is not empty.")
    return value


def _check_keys(feature: str, options: Options, known: Sequence[str]) -> None:
    for key in options:
        if key not in known:
            remedy = f"Its options are {', '.join(known)}." if known else "Leave it out."
            raise ValueError(f"{feature}: {key} is not an option here. {remedy}")


def _each(feature: str, options: Options, kind: str, choices: Sequence[str]) -> Iterator[tuple[str, Options]]:
    """Each gemm or tensor that is named, with the options that hold for it."""
    plain, struct = f"{kind}s", f"{kind}s_struct"
    if (plain in options) == (struct in options):
        raise ValueError(f"{feature}: it has both or neither of {plain} and {struct}. Give one of them.")
    key = plain if plain in options else struct
    shared = {name: value for name, value in options.items() if name != key}
    for item in _listed(feature, key, options[key]):
        own = dict(item) if key == struct and isinstance(item, Mapping) else {kind: item}
        chosen = own.pop(kind, None)
        _arguments.choose(feature, f"a {kind} in {key}", chosen, choices)
        yield chosen, shared | own


def _schedule(feature: str, options: Options) -> Schedule:
    _check_keys(feature, options, ("stats", "freq", "start_step", "end_step", "start_end_list"))
    given = {key: value for key, value in options.items() if value is not None}
    spans = []
    whole = [(given.get("start_step", 0), given.get("end_step", -1))]
    for span in _listed(feature, "start_end_list", given.get("start_end_list") or whole):
        if not isinstance(span, list | tuple) or len(span) != 2:
            raise ValueError(f"{feature}: start_end_list has {span!r}. Give pairs of a first and a last step.")
        first = _arguments.count(feature, "the first step", span[0])
        spans.append((first, math.inf if span[1] == -1 else _arguments.count(feature, "the last step", span[1], first)))
    return Schedule(_arguments.count(feature, "freq", given.get("freq", 1), least=1), tuple(spans))


def _blockwise_stat(feature: str, tensor: str, options: Any, schedule: Schedule) -> Stat:
    if not isinstance(options, Mapping):
        raise ValueError(f"{feature}: {_BLOCKWISE} has {options!r}. Give its block_size and dims.")
    _check_keys(feature, options, ("block_size", "dims"))
    size, dims = _arguments.count(feature, "block_size", options.get("block_size", 32), least=1), options.get("dims", 1)
    _arguments.number(feature, "block_size", size, 1, _LONGEST_BLOCK)
    _arguments.choose(feature, "dims", dims, (1, 2))
    both = tensor in ("activation", "weight")
    shapes = [(size, size)] if dims == 2 else [(1, size), (size, 1)] if both else [(1, size)]
    name = f"{tensor}_{_BLOCKWISE}_block_size_{size}_dims_{dims}{'_max_over_orientations' if both else ''}"
    probes = tuple(Probe(tensor, block_rows=rows, block_cols=cols) for rows, cols in shapes)
    return Stat(name, schedule, lambda found: math.log2(found.block_ratio), probes)


def _log_tensor_stats(feature: str, options: Options, config: LayerConfig) -> None:
    """Logs `stats` of the values of `tensors`, every `freq` steps from `start_step` to `end_step`."""
    for tensor, own in _each(feature, options, "tensor", TENSORS):
        schedule = _schedule(feature, own)
        for stat in _listed(feature, "stats", own.get("stats")):
            if stat == _BLOCKWISE or (isinstance(stat, Mapping) and list(stat) == [_BLOCKWISE]):
                blocks = {} if stat == _BLOCKWISE else stat[_BLOCKWISE] or {}
                config.stats.append(_blockwise_stat(feature, tensor, blocks, schedule))
                continue
            _arguments.choose(feature, "a stat", stat, (*_OF_VALUES, _BLOCKWISE))
            config.stats.append(Stat(f"{tensor}_{stat}", schedule, _OF_VALUES[stat], (Probe(tensor),)))


def _log_fp8_tensor_stats(feature: str, options: Options, config: LayerConfig) -> None:
    """Logs `stats` of the quantization of `tensors`, by the recipe in use or by another."""
    for tensor, own in _each(feature, options, "tensor", INPUTS):
        schedule = _schedule(feature, own)
        for stat in _listed(feature, "stats", own.get("stats")):
            if not (match := _CODES_STAT.fullmatch(str(stat))):
                raise ValueError(
                    f"{feature}: a stat is {stat!r}. Write [<recipe>_]<stat>[_columnwise], with a recipe from "
                    f"{', '.join(_RECIPES)} and a stat from {', '.join(_OF_CODES)}."
                )
            probe = Probe(tensor, coded=True, columnwise=bool(match[3]))
            config.stats.append(Stat(f"{tensor}_{stat}", schedule, _OF_CODES[match[2]], (probe,), match[1]))


def _disable_fp8_gemm(feature: str, options: Options, config: LayerConfig) -> None:
    """Runs `gemms` unquantized."""
    for gemm, own in _each(feature, options, "gemm", GEMMS):
        _check_keys(feature, own, ())
        config.unquantized.setdefault(gemm, {})


def _disable_fp8_layer(feature: str, options: Options, config: LayerConfig) -> None:
    """Runs all three products unquantized."""
    _check_keys(feature, options, ())
    _disable_fp8_gemm(feature, {"gemms": GEMMS}, config)


def _uses(feature: str, options: Options, tensors: Sequence[str]) -> list[tuple[str, str, Options]]:
    """Each (product, tensor, options) that is named. Pairs that do not exist are passed over, unless all are such."""
    uses = [
        (gemm, tensor, own)
        for gemm, of_gemm in _each(feature, options, "gemm", GEMMS)
        for tensor, own in _each(feature, of_gemm, "tensor", tensors)
        if tensor in OPERANDS[gemm] or tensor == RESULTS[gemm]
    ]
    if not uses:
        products = "; ".join(f"{gemm} reads {' and '.join(operands)}" for gemm, operands in OPERANDS.items())
        raise ValueError(f"{feature}: none of its tensors belongs to one of its gemms. Name one that does: {products}.")
    return uses


def _per_tensor_scaling(feature: str, options: Options, config: LayerConfig) -> None:
    """Gives `tensors` of `gemms` current scaling in place of delayed scaling."""
    for gemm, tensor, own in _uses(feature, options, INPUTS):
        _check_keys(feature, own, ("margin",))
        _arguments.only(feature, "margin", own.get("margin", 0), 0)
        config.rescaled.append((gemm, tensor))


def _fake_quant(feature: str, options: Options, config: LayerConfig) -> None:
    """Runs `gemms` unquantized, on `tensors` that have passed through `quant_format`."""
    for gemm, tensor, own in _uses(feature, options, TENSORS):
        _check_keys(feature, own, ("quant_format",))
        _arguments.choose(feature, "quant_format", own.get("quant_format"), _FAKES)
        config.unquantized.setdefault(gemm, {})[tensor] = _FAKES[own["quant_format"]]
    for gemm, _ in _each(feature, options, "gemm", GEMMS):
        config.unquantized.setdefault(gemm, {})


FEATURES = {
    "LogTensorStats": _log_tensor_stats,
    "LogFp8TensorStats": _log_fp8_tensor_stats,
    "DisableFP8GEMM": _disable_fp8_gemm,
    "DisableFP8Layer": _disable_fp8_layer,
    "PerTensorScaling": _per_tensor_scaling,
    "FakeQuant": _fake_quant,
}


def read(section: Options) -> LayerConfig:
    config = LayerConfig()
    for feature, options in section.items():
        if not isinstance(options, Mapping) or not isinstance(options.get("enabled"), bool):
            raise ValueError(f"{feature}: enabled is missing, or is no truth value. Set it to True or False.")
        if not options["enabled"]:
            continue
        if feature not in FEATURES:
            raise NotImplementedError(
                f"{feature}: features that are written in Python are not supported, since tensors stay inside a "
                f"native pass. Use {', '.join(FEATURES)}, or a CustomRecipe."
            )
        FEATURES[feature](feature, {key: value for key, value in options.items() if key != "enabled"}, config)
    for gemm, tensor in config.rescaled:
        if gemm in config.unquantized:
            raise ValueError(
                f"PerTensorScaling: it quantizes the {tensor} of {gemm}, which another feature runs unquantized. "
                "Leave that gemm out of one of them."
            )
    return config
