"""How modules learn what the debuggers that are switched on ask of them. They ask only when they describe a pass."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

from narrowgauge import _native, _specs
from narrowgauge._specs.inspection import Inspection, Override, PlacedProbe, Probe
from narrowgauge.torch import _repeats
from narrowgauge.torch._plans import Description

if TYPE_CHECKING:
    from narrowgauge.torch._blocks import Blocks
    from narrowgauge.torch._products import ProductModule


class Layer(NamedTuple):
    """One product of a module: a linear stage, or one expert's part of it."""

    module: "ProductModule"
    suffix: str  # What follows the module's name, such as ".fc1" or ".gemm_3".
    recipe: _specs.Recipe | None


class Log:
    """The records of a stage's probes: FP64 [probes, experts or 1, statistics], which passes add to in place."""

    _captured: set[torch.Tensor] = set()  # noqa: RUF012  A graph may write to these for as long as the process lives.

    def __init__(self, probes: tuple[Probe, ...], records: torch.Tensor) -> None:
        self.probes, self.records = probes, records

    def __getitem__(self, _: None) -> torch.Tensor:
        if self.records.is_cuda and torch.cuda.is_current_stream_capturing():
            self._captured.add(self.records)
        return self.records

    def describe(self, description: Description) -> _specs.Slot:
        return description.add_held("the log of statistics", self, None)


class Debugger(Protocol):
    def _overrides_of(self, layer: Layer) -> Sequence[Override]: ...

    def _log_of(self, layers: Sequence[Layer], device: torch.device) -> Log | None:
        """That of one stage, which has several `layers` if it has experts."""


# From the outermost to the innermost, whose overrides win. They hold for all threads.
debuggers: list[Debugger] = []
# Whether there has ever been one, whose passes may yet be recomputed.
has_been_on = False


def switch_on(debugger: Debugger) -> None:
    global has_been_on
    has_been_on = True
    debuggers.append(debugger)
    _native.outdate_descriptions()


def switch_off(debugger: Debugger) -> None:
    """Ends the innermost of its turns."""
    del debuggers[len(debuggers) - 1 - debuggers[::-1].index(debugger)]
    _native.outdate_descriptions()


def child_name(name: str | None, child: str) -> str | None:
    return None if name is None else f"{name}.{child}"


def suffixes(module: Any) -> list[str]:
    """Those of the module's products, in order."""
    experts = [f".gemm_{index}" for index in range(module.num_gemms)] if hasattr(module, "num_gemms") else [""]
    stages = module.fp8_meta["num_gemms"] // len(experts)
    return [(f".fc{stage + 1}" if stages > 1 else "") + expert for stage in range(stages) for expert in experts]


def _overrides(layer: Layer) -> tuple[Override, ...]:
    chosen = {change[:2]: change for debugger in debuggers for change in debugger._overrides_of(layer)}
    return tuple(chosen[use] for use in sorted(chosen))


def changes(module: Any, recipe: _specs.Recipe | None = None) -> list[tuple[Override, ...]]:
    """Those of each of a module's products, or nothing if none has any."""
    if not (debuggers and hasattr(module, "_describe_product")):
        return []
    overrides = [_overrides(Layer(module, suffix, recipe)) for suffix in suffixes(module)]
    return overrides if any(overrides) else []


class Request(NamedTuple):
    """All that is asked of one stage."""

    overrides: tuple[Override, ...] = ()
    logs: tuple[Log, ...] = ()

    def is_stochastic(self, *tensors: str) -> bool:
        return any(change.quantizer.stochastic for change in self.overrides if change.tensor in tensors)

    def describe(self, blocks: "Blocks") -> Inspection | None:
        if not (self.overrides or self.logs):
            return None
        probes = tuple(
            PlacedProbe(probe, index, row)
            for index, log in enumerate(self.logs)
            for row, probe in enumerate(log.probes)
        )
        logs = tuple(blocks.repeating(_repeats.discarded, log.describe(blocks)) for log in self.logs)
        return Inspection(probes, self.overrides, logs)


def ask(module: "ProductModule", first: int, count: int, recipe: _specs.Recipe | None, device: torch.device) -> Request:
    """For the stage that runs `count` of the module's products, from the `first` on."""
    if not debuggers:
        return Request()
    layers = [Layer(module, suffix, recipe) for suffix in suffixes(module)[first : first + count]]
    overrides = _overrides(layers[0])
    for layer in layers[1:]:
        if _overrides(layer) != overrides:
            raise NotImplementedError(
                f"{module._op}: the quantization of {layer.suffix[1:]} is to differ from that of "
                f"{layers[0].suffix[1:]}, but they share a product. Choose all experts, or use GroupedLinear modules."
            )
    if torch.compiler.is_exporting():  # The program would measure into copies of the logs.
        return Request(overrides)
    logs = (debugger._log_of(layers, device) for debugger in dict.fromkeys(debuggers))
    return Request(overrides, tuple(log for log in logs if log is not None))
