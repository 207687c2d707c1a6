"""The records that probes fill in on the device, and what follows from them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from narrowgauge._specs.inspection import Probe
from narrowgauge.torch._inspection import Log


class Statistics(NamedTuple):
    """Of all the tensors that one probe has seen, taken together. The fields are those of `ng_statistics`.

    A figure that has no elements to go by is NaN. Those of quantization are zero unless codes were compared.
    """

    tensors: float
    elements: float
    zeros: float
    nonfinite: float
    sum: float
    sum_magnitudes: float
    sum_squares: float
    underflows: float
    saturations: float
    squared_error: float
    min: float
    least_magnitude: float
    min_scale: float
    max: float
    max_scale: float
    block_ratio: float

    def _joined(self, other: "Statistics") -> "Statistics":
        """Those of both sets of tensors."""
        minima, maxima = self._fields.index("min"), self._fields.index("max")
        pairs = list(zip(self, other, strict=True))
        return Statistics(*map(sum, pairs[:minima]), *map(min, pairs[minima:maxima]), *map(max, pairs[maxima:]))

    def _averaged(self) -> "Statistics":
        """With counts and sums for one tensor, which suits a weight that was seen several times."""
        minima = self._fields.index("min")
        return Statistics(*(value / self.tensors for value in self[:minima]), *self[minima:])

    def _share(self, total: float) -> float:
        return total / self.elements if self.elements else math.nan

    @property
    def mean(self) -> float:
        return self._share(self.sum)

    @property
    def std(self) -> float:
        """With Bessel's correction, as `torch.std` has."""
        if self.elements < 2 or self.nonfinite:
            return math.nan
        return math.sqrt(max(0.0, self.sum_squares - self.sum * self.mean) / (self.elements - 1))

    @property
    def l1_norm(self) -> float:
        return self.sum_magnitudes

    @property
    def l2_norm(self) -> float:
        return math.sqrt(self.sum_squares)

    @property
    def amax(self) -> float:
        return max(0.0, -self.min, self.max)

    @property
    def dynamic_range(self) -> float:
        """In powers of two, from the least magnitude that is not zero to the largest."""
        return math.log2(self.amax / self.least_magnitude) if self.amax else 0.0

    @property
    def underflow(self) -> float:
        """The share of the elements that were not zero, and became it."""
        return self._share(self.underflows)

    @property
    def saturation(self) -> float:
        """The share of the elements that were clipped to the largest code."""
        return self._share(self.saturations)

    @property
    def mse(self) -> float:
        return self._share(self.squared_error)

    @property
    def error(self) -> float:
        """The L2 norm of the quantization error, relative to the tensor's."""
        return math.sqrt(self.squared_error / self.sum_squares) if self.sum_squares else 0.0


# By a layer's name and a probe.
Readings = dict[tuple[str, Probe], Statistics]


def add_reading(readings: Readings, key: tuple[str, Probe], statistics: Statistics) -> None:
    readings[key] = readings[key]._joined(statistics) if key in readings else statistics


class Logs:
    """A debugger's logs. Each stays at one address, so a plan or a graph can go on using it."""

    def __init__(self) -> None:
        self._logs: dict[tuple[tuple[str, ...], tuple[Probe, ...], torch.device], Log] = {}

    def get(self, names: Sequence[str], probes: Sequence[Probe], device: torch.device) -> Log | None:
        """That of a stage whose layers have these `names`."""
        key = tuple(names), tuple(dict.fromkeys(probes)), device
        if probes and key not in self._logs:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    f"inspect: {names[0]} is first measured while a CUDA graph is being captured, whose replays would "
                    "clear its statistics. Run it once before the capture, inside the same context."
                )
            with torch.inference_mode(False):
                shape = len(key[1]), len(names), len(Statistics._fields)
                self._logs[key] = Log(key[1], torch.zeros(shape, dtype=torch.float64, device=device))
        return self._logs.get(key)

    def clear(self) -> None:
        if self._logs:
            torch._foreach_zero_([log.records for log in self._logs.values()])

    def read(self) -> Readings:
        """Waits once for each device."""
        readings: Readings = {}
        for device in dict.fromkeys(device for _, _, device in self._logs):
            logs = [(key[0], log) for key, log in self._logs.items() if key[2] == device]
            records: Iterator[list[float]] = iter(torch.cat([log.records.flatten(0, 1) for _, log in logs]).tolist())
            for key in ((name, probe) for names, log in logs for probe in log.probes for name in names):
                if (statistics := Statistics(*next(records))).tensors:
                    add_reading(readings, key, statistics)
        return readings
