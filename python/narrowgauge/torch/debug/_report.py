"""What `inspect` has found, with the layers ranked by quantization error."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from narrowgauge import _arguments
from narrowgauge.torch.debug._statistics import Statistics

IN_USE = "recipe"


class Row(NamedTuple):
    """One tensor of one layer. With a `format`, it is compared with its codes for the product `gemm`."""

    layer: str
    tensor: str
    gemm: str | None
    format: str | None
    statistics: Statistics


def _badness(row: Row) -> float:
    error = row.statistics.error
    return math.inf if math.isnan(error) else error


def _table(lines: Sequence[Sequence[str]], labels: int) -> str:
    """The first `labels` columns are aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < labels else cell.rjust(widths[i]) for i, cell in enumerate(line))
        for line in lines
    )


class Report:
    """Statistics as of one moment. `rows` has them all, and `str()` is a table of the ranking."""

    def __init__(self, rows: Sequence[Row], formats: Sequence[str]) -> None:
        self.rows = list(rows)
        self.formats = [IN_USE, *formats]
        self._by_key: Mapping[tuple[str | None, ...], Statistics] = {row[:4]: row.statistics for row in rows}

    def values(self, layer: str, tensor: str) -> Statistics:
        """Those of a tensor before it is quantized."""
        return self._find(layer, tensor, None, None)

    def quantization(self, layer: str, tensor: str, gemm: str | None = None, format: str = IN_USE) -> Statistics:
        """Those of an operand of `gemm`, which defaults to the first product that reads it."""
        return self._find(layer, tensor, gemm or ("dgrad" if tensor == "gradient" else "fprop"), format)

    def ranking(self, format: str = IN_USE) -> list[Row]:
        """Each layer's operand with the largest relative error, the largest first. NaN comes before all."""
        _arguments.choose("ranking", "format", format, self.formats)
        worst: dict[str, Row] = {}
        for row in sorted((row for row in self.rows if row.format == format), key=_badness, reverse=True):
            worst.setdefault(row.layer, row)
        return list(worst.values())

    def _find(self, *key: str | None) -> Statistics:
        if key not in self._by_key:
            of_layer = [" ".join(filter(None, row[1:4])) for row in self.rows if row.layer == key[0]]
            known = of_layer or list(dict.fromkeys(row.layer for row in self.rows))
            raise KeyError(f"Report: nothing was measured for {' '.join(filter(None, key))}. Choose from {known}.")
        return self._by_key[key]

    def __str__(self) -> str:
        tables = [self._ranking_table(format, rows) for format in self.formats if (rows := self.ranking(format))]
        return "\n\n".join(tables) or self._values_table()

    def _ranking_table(self, format: str, rows: Sequence[Row]) -> str:
        lines = [[f"layer ({format})", "worst operand", "error", "underflow", "saturation", "amax", "range"]]
        for layer, tensor, gemm, _, coded in rows:
            values = self.values(layer, tensor)
            shares = (f"{share:.2%}" for share in (coded.error, coded.underflow, coded.saturation))
            lines.append([layer, f"{tensor} in {gemm}", *shares, f"{values.amax:.3g}", f"2^{values.dynamic_range:.0f}"])
        return _table(lines, 2)

    def _values_table(self) -> str:
        lines = [["layer", "tensor", "min", "max", "mean", "std"]]
        for layer, tensor, _, _, values in self.rows:
            lines.append([layer, tensor, *(f"{getattr(values, name):.3g}" for name in lines[0][2:])])
        return _table(lines, 2)
