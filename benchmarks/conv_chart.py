"""Draws the convolution rows of a results file, each beside its baseline and its floor.

python benchmarks/conv_chart.py benchmarks/hopper.json docs/convolutions.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

BYTES_PER_MS = 3.0e9  # What a device copy reaches on an H100.
SIGNAL = 2 * 4096 * 8192

# Forward and backward read a signal three times and write it twice, and pass over a filter three times. A mixer
# passes three times over its input, which is three signals, and twice over its result.
LEAST_BYTES = {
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


def main(results: Path, picture: Path) -> None:
    rows = {row["id"]: row for row in json.loads(results.read_text())["rows"]}
    names = list(LEAST_BYTES)
    floors = [LEAST_BYTES[name] / BYTES_PER_MS for name in names]
    ours, baselines = ([rows[name][key] for name in names] for key in ("ms", "baseline_ms"))

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "narrowgauge", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 5), layout="constrained")
    axes.hlines(names, floors, list(map(max, ours, baselines)), color="0.85", zorder=0)
    axes.scatter(floors, names, marker="|", s=120, color="black", label="Floor: the least bytes at 3.0 TB/s")
    axes.scatter(baselines, names, facecolors="none", edgecolors="0.4", label="Baseline")
    axes.scatter(ours, names, s=18, color="tab:blue", label="narrowgauge")
    axes.set(xscale="log", xlabel=f"Milliseconds on {rows[names[0]]['device']}")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
