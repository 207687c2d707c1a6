"""A finished run's metrics.json and loss.png."""

import dataclasses
import io
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from narrowgauge.cli.train import folder
from narrowgauge.cli.train.layout import Layout
from narrowgauge.cli.train.settings import Settings


@dataclasses.dataclass(frozen=True)
class Metrics:
    """metrics.json. docs/training.md describes the fields."""

    tokens: int
    held_out_bits: float
    tokens_per_second: float
    held_out_tokens: int
    scored_tokens: int
    unit: str
    data: str
    device: str
    parameters: int
    settings: Settings
    ranks: Layout


def write(out: Path, metrics: Metrics, losses: Sequence[float]) -> None:
    encoded = json.dumps(dataclasses.asdict(metrics), indent=2) + "\n"
    folder.write(out / folder.METRICS, encoded.encode())
    image = io.BytesIO()
    _plot(metrics, losses).savefig(image, format="png", dpi=150)
    folder.write(out / folder.PLOT, image.getvalue())


def _plot(metrics: Metrics, losses: Sequence[float]) -> Figure:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    steps = np.arange(1, len(losses) + 1)
    window = len(losses) // 40
    if window > 1:
        axes.plot(steps, losses, color="C0", alpha=0.3, linewidth=0.6, label="training, each step")
        sums = np.cumsum([0.0, *losses])
        means = (sums[window:] - sums[:-window]) / window
        centres = steps[: len(means)] + (window - 1) / 2
        axes.plot(centres, means, color="C0", label=f"training, mean of {window} steps")
        # The first steps fall from 8 bits, and would flatten the rest of the curve.
        settled = [*losses[len(losses) // 20 :], metrics.held_out_bits]
        margin = 0.1 * (max(settled) - min(settled)) + 1e-3
        axes.set_ylim(min(settled) - margin, max(settled) + 3 * margin)
    else:
        axes.plot(steps, losses, color="C0", marker=".", label="training")
    axes.axhline(metrics.held_out_bits, color="C1", linestyle="--", label=f"held out: {metrics.held_out_bits:.3f}")
    settings = metrics.settings
    name = Path(metrics.data).name.encode("ascii", "replace").decode()
    axes.set_title(f"{name}: {metrics.parameters:,} parameters, {settings.precision}", parse_math=False, wrap=True)
    axes.set_xlabel(f"step ({settings.batch} × {settings.context} tokens)")
    axes.set_ylabel(f"loss (bits a {metrics.unit})")
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.25)
    axes.legend(loc="upper right")
    return figure
