"""The namespace "transformer_engine" of nvdlfw-inspect, which chooses the layers, counts the steps and writes the logs.

Its features are never handed a tensor. Their options become the probes and overrides of native passes.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from nvdlfw_inspect import api
from nvdlfw_inspect.base import BaseNamespaceAPI
from nvdlfw_inspect.config_manager import ConfigManager
from nvdlfw_inspect.logging import MetricLogger, get_logger
from nvdlfw_inspect.registry import Registry

from narrowgauge import _native
from narrowgauge._specs.inspection import Override, Probe
from narrowgauge.torch import _inspection
from narrowgauge.torch._inspection import Layer, Log
from narrowgauge.torch.debug import _config, _features
from narrowgauge.torch.debug._names import Names
from narrowgauge.torch.debug._statistics import Logs, Readings, add_reading

NAMESPACE = "transformer_engine"

# The probes that each scalar comes from, by the layer's name and the statistic.
Sources = dict[tuple[str, _config.Stat], set[Probe]]


def _step() -> int:
    return int(api.DEBUG_MANAGER._trainer_iteration_count)


def _of_all_ranks(readings: Readings) -> list[Readings]:
    """The readings of each rank in the reduction group."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return [readings]
    group = api.get_tensor_reduction_group()
    gathered: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(gathered, readings, group)
    return gathered


class _Debugger:
    def __init__(self) -> None:
        self._names = Names()
        self._logs = Logs()
        self._configs: dict[int, _config.LayerConfig] | None = None
        self._sources: Sources = {}
        self._unquantized: set[str] = set()

    def _all_configs(self) -> dict[int, _config.LayerConfig]:
        """By the identity of their sections, which nvdlfw-inspect loads after it has made this object."""
        if self._configs is None:
            sections = (config.extension_config for config in ConfigManager.configs)
            self._configs = {id(section): _config.read(section.get(NAMESPACE, {})) for section in sections}
        return self._configs

    def _find(self, layer: Layer) -> tuple[str, _config.LayerConfig]:
        name = self._names.of(layer.module) + layer.suffix
        return name, self._all_configs().get(id(ConfigManager.get_config_for_layer(name)), _config.LayerConfig())

    def _due(self, step: int) -> list[bool]:
        return [stat.schedule.includes(step) for config in self._all_configs().values() for stat in config.stats]

    def _overrides_of(self, layer: Layer) -> Sequence[Override]:
        name, config = self._find(layer)
        return config.overrides(name, layer.recipe)

    def _log_of(self, layers: Sequence[Layer], device: torch.device) -> Log | None:
        names: list[str] = []
        probes: list[Probe] = []
        for layer in layers:
            name, config = self._find(layer)
            names.append(name)
            for stat in (stat for stat in config.stats if stat.schedule.includes(_step())):
                own = stat.probes(name, layer.recipe)
                self._sources.setdefault((name, stat), set()).update(own)
                probes += own
                if layer.recipe is None and own[0].coded and not own[0].trial and name not in self._unquantized:
                    self._unquantized.add(name)
                    message = f"LAYER={name}: it runs outside autocast, where {stat.name} is not logged."
                    get_logger().log_message(message, level=logging.WARNING)
        return self._logs.get(names, probes, device)

    def end_step(self, step: int) -> None:
        due = self._due(step)
        if any(due):
            self._write(step)
        if due != self._due(step + 1):
            _native.outdate_descriptions()

    def _write(self, step: int) -> None:
        readings: Readings = {}
        for of_rank in _of_all_ranks(self._logs.read()):
            for key, statistics in of_rank.items():
                add_reading(readings, key, statistics)
        self._logs.clear()
        for (layer, stat), probes in self._sources.items():
            figures = [
                stat.figure(found._averaged() if probe.tensor == "weight" else found)
                for probe in probes
                if (found := readings.get((layer, probe))) and found.elements
            ]
            if figures and stat.schedule.includes(step):
                MetricLogger.log_scalar(f"{layer}_{stat.name}", max(figures), step)


class _Namespace(BaseNamespaceAPI):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._debugger = _Debugger()
        _inspection.switch_on(self._debugger)

    def step(self) -> None:
        self._debugger.end_step(_step() - 1)  # It has been counted already.

    def end_debug(self) -> None:
        _inspection.switch_off(self._debugger)

    def input_assertions_hook(self, api_name: str, *_: Any, **__: Any) -> None:
        raise NotImplementedError(
            f"{NAMESPACE}.{api_name}: the layers apply the features themselves, which cannot be called. For a tensor "
            "of your own, use the base feature LogTensorStats."
        )

    # Only a call that has passed the hook above would reach these.
    routing_condition = output_assertions_hook = is_multiple_feature_invocation_allowed = input_assertions_hook


def register() -> None:
    """Called by every `initialize()`, since `end_debug()` empties the registry. Layers follow the YAML from now on."""
    if NAMESPACE in Registry.data and Registry.data[NAMESPACE].api is not None:
        Registry.data[NAMESPACE].api.end_debug()  # An initialize() that failed has left it.
    Registry.register_namespace_api(NAMESPACE)(_Namespace)
    for feature in _features.CLASSES.values():
        Registry.register_feature(NAMESPACE)(feature)
