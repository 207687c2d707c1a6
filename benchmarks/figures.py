"""Brings the charts and the tables of docs/performance.md and README.md up to date with benchmarks/hopper.json.

python benchmarks/figures.py
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
USUAL_GPU = "H100"

Rows = dict[str, dict[str, Any]]

BYTES_PER_MS = 3.0e9  # What a device copy reaches on an H100.
FLOP_PER_MS = 720e9  # And cuBLASLt in BF16. TF32 has half the rate.
MATRIX = 8192 * 14336
SIGNAL = 2 * 4096 * 8192


def attention_flop(batch: int, length: int, width: int) -> int:
    """Seven products, each of half the scores."""
    return 7 * batch * length**2 * width


# Milliseconds. Bare numbers are the least time that the row's products and attention have been seen to take.
TRANSFORMER_FLOORS = {
    "layer-large-delayed": 10.0,
    "layer-large-current": 10.0,
    "block-layer-large": 12.5,
    "layer-large-bf16": 16.9,
    "layer-medium-delayed": 2.9,
    "layer-small-delayed": 0.52,
    "graphed-layer-small": 0.52,
    "host-linear": None,
    "quantize-delayed": 4 * MATRIX / BYTES_PER_MS,
    "block-quantize": 4 * MATRIX / BYTES_PER_MS,
    "mxfp8-quantize": (4 + 2 / 32) * MATRIX / BYTES_PER_MS,
    "nvfp4-quantize": (5 + 2 / 16) * MATRIX / BYTES_PER_MS,
    "attention-causal": attention_flop(8, 4096, 32 * 128) / FLOP_PER_MS,
    "attention-window": 3.4,
    "attention-decode": 4 * 32 * 8192 * 8 * 128 / BYTES_PER_MS,
    "attention-tiled": attention_flop(8, 4096, 32 * 128) / FLOP_PER_MS,
    "attention-fp32": 3 * attention_flop(2, 4096, 16 * 64) / (FLOP_PER_MS / 2),
    "experts-few-delayed": 5.2,
    "experts-few-block": 5.2,
    "experts-many-delayed": 1.55,
}

# Forward and backward read a signal three times and write it twice, and pass over a filter three times. A mixer
# passes three times over its input, which is three signals, and twice over its result.
CONVOLUTION_BYTES = {
    "conv-k4-first": 10 * 4 * SIGNAL,
    "conv-k4-last": 10 * 4 * SIGNAL,
    **{f"conv-k{taps}": 10 * SIGNAL for taps in (7, 32, 128, 256)},
    "conv-b2b-k7": 22 * SIGNAL,
    "conv-b2b-k128": 22 * SIGNAL,
    "conv-modal-mixer": 22 * SIGNAL,
    "conv-modal-filter": 8 * 4096 * 8192,
    "conv-fft-1k": 10 * SIGNAL + 12 * 4096 * 1024,
    "conv-fft-8k": 10 * SIGNAL + 12 * 4096 * 8192,
    "conv-fft-128k": 22 * SIGNAL,
    "conv-fft-1m": 22 * SIGNAL,
    "conv-fft-packed": 10 * 4 * SIGNAL + 12 * 1024 * 16384,
    "conv-fft-2d": (20 * 8 + 12) * 768 * 64 * 64,
    "conv-rearrange": 4 * SIGNAL,
}
CONVOLUTION_FLOORS: dict[str, float | None] = {name: size / BYTES_PER_MS for name, size in CONVOLUTION_BYTES.items()}
FLOORS = TRANSFORMER_FLOORS | CONVOLUTION_FLOORS
CHARTS = {"docs/transformer.svg": TRANSFORMER_FLOORS, "docs/convolutions.svg": CONVOLUTION_FLOORS}

# The README's names for rows.
HEADLINES = {
    "4096": "layer-large-delayed",
    "2048": "layer-medium-delayed",
    "768": "layer-small-delayed",
    "Causal convolution, 128 taps": "conv-k128",
    "Hyena's short mixer": "conv-b2b-k7",
    "Hyena's long mixer": "conv-modal-mixer",
    "FFT convolution, 8,192 taps": "conv-fft-8k",
}


def read_rows() -> Rows:
    return {row["id"]: row for row in json.loads((ROOT / "benchmarks" / "hopper.json").read_text())["rows"]}


def other_gpu(row: dict[str, Any]) -> str:
    """What follows the name of a row that was not measured on the usual GPU."""
    return "" if USUAL_GPU in row["device"] else f", on an {row['device'].split()[1]}"


def reference_cells(first: str, rows: Rows) -> dict[str, str]:
    """By column, for the line of docs/performance.md that starts with this cell."""
    name = first.split(",")[0].strip("`")
    if name not in rows:
        return {}
    row, floor = rows[name], FLOORS[name]
    times = {"Our time": row["ms"], "Its time": row["baseline_ms"]} | ({"Floor": floor} if floor else {})
    ratio = row["baseline_ms"] / row["ms"]
    cells = {column: f"{ms:.{3 if ms < 1 else 2}f}" for column, ms in times.items()}
    return {"Row": f"`{name}`{other_gpu(row)}", "Ratio": f"{ratio:.{2 if ratio < 10 else 1}f}", "Floor": "None"} | cells


def headline_cells(first: str, rows: Rows) -> dict[str, str]:
    """The same for README.md."""
    if first not in HEADLINES:
        return {}
    row = rows[HEADLINES[first]]
    times = {
        **dict.fromkeys(("narrowgauge", "narrowgauge, FP8"), row["ms"]),
        **dict.fromkeys(("PyTorch", "Compiled PyTorch, BF16"), row["baseline_ms"]),
        "Memory's floor": FLOORS[row["id"]],
    }
    return {column: f"{ms:.{2 if ms < 1 else 1}f} ms" for column, ms in times.items() if ms}


PAGES = {"docs/performance.md": reference_cells, "README.md": headline_cells}


def rewrite(page: str, cells_of: Callable[[str, Rows], dict[str, str]], rows: Rows) -> str:
    """The page with new figures in each table that has a column for our time."""
    lines: list[str] = []
    header: list[str] = []
    for line in page.split("\n"):
        cells = [cell.strip() for cell in line.split("|")[1:-1]] if line.startswith("|") else []
        header = (header or cells) if cells else []
        has_times = any(column.startswith(("Our time", "narrowgauge")) for column in header)
        if has_times and (new := cells_of(cells[0], rows)):
            line = f"| {' | '.join(new.get(column, cell) for column, cell in zip(header, cells, strict=True))} |"
        lines.append(line)
    return "\n".join(lines)


def draw(floors: dict[str, float | None], rows: Rows, picture: Path) -> None:
    """Each row beside its baseline and its floor."""
    import matplotlib.pyplot as plt

    labels = [name + other_gpu(rows[name]) for name in floors]
    ours, baselines = ([rows[name][key] for name in floors] for key in ("ms", "baseline_ms"))
    marks = [[ms for ms in times if ms] for times in zip(floors.values(), ours, baselines, strict=True)]
    known = {label: floor for label, floor in zip(labels, floors.values(), strict=True) if floor}

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "narrowgauge", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 0.75 + len(floors) / 4), layout="constrained")
    axes.hlines(labels, list(map(min, marks)), list(map(max, marks)), color="0.85", zorder=0)
    axes.scatter(list(known.values()), list(known), marker="|", s=120, color="black", label="Floor")
    axes.scatter(baselines, labels, facecolors="none", edgecolors="0.4", label="Baseline")
    axes.scatter(ours, labels, s=18, color="tab:blue", label="narrowgauge")
    axes.set(xscale="log", xlabel=f"Milliseconds on an {USUAL_GPU}")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(picture, metadata={"Date": None})


def main() -> None:
    rows = read_rows()
    for path, cells_of in PAGES.items():
        (ROOT / path).write_text(rewrite((ROOT / path).read_text(), cells_of, rows))
    for path, floors in CHARTS.items():
        draw(floors, rows, ROOT / path)


if __name__ == "__main__":
    main()
