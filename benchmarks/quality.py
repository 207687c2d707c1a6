"""Trains one byte-level model under each recipe, on Python's standard library, and compares their held-out losses.

    python benchmarks/quality.py benchmarks/quality.json --plot docs/recipes-loss.svg

Each run is `narrowgauge train`'s default for a GPU, in a process of its own; all run side by side. The exit status is
1 if a recipe's mean over the seeds is further above BF16's than its limit.
"""

import argparse
import dataclasses
import itertools
import json
import multiprocessing
import statistics
import sys
import sysconfig
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from narrowgauge.cli.recipes import RECIPES
from narrowgauge.cli.train.data import Corpus
from narrowgauge.cli.train.settings import DEFAULTS, Settings
from narrowgauge.cli.train.tokens import Tokens
from narrowgauge.cli.train.trainer import Trainer

SEEDS = 0, 1
LIMITS = {"delayed": 0.015, "current": 0.015, "block": 0.015, "mxfp8": 0.015, "nvfp4": 0.03}
POINTS = 40  # In a curve. Each is the mean of the steps since the last.
# Distributions package these apart from the rest, or not at all.
NOT_THE_LIBRARY = {"dist-packages", "idlelib", "site-packages", "test"}

Record = dict[str, Any]


def standard_library() -> Corpus:
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(path for path in root.rglob("*.py") if path.relative_to(root).parts[0] not in NOT_THE_LIBRARY)
    return Corpus(root, Tokens(b"".join(path.read_bytes() for path in paths)), text_files=len(paths))


def train(settings: Settings) -> Record:
    torch.set_num_threads(1)
    trainer = Trainer(standard_library(), settings, torch.device("cuda"))
    for _ in range(settings.steps):
        trainer.step()
    bits = trainer.held_out_bits()
    curve = [round(float(part.mean()), 4) for part in np.array_split(trainer.losses(), POINTS)]
    print(f"{settings.recipe}, seed {settings.seed}: {bits:.4f} bits a byte", flush=True)
    return {"recipe": settings.recipe, "seed": settings.seed, "held_out_bits": round(bits, 4), "curve": curve}


def measure(steps: int) -> Record:
    start = time.perf_counter()
    settings = [
        dataclasses.replace(DEFAULTS["cuda"], recipe=recipe, seed=seed, steps=steps)
        for recipe, seed in itertools.product(RECIPES, SEEDS)
    ]
    with ProcessPoolExecutor(len(settings), multiprocessing.get_context("spawn")) as pool:
        runs = list(pool.map(train, settings))
    corpus = standard_library()
    return {
        "device": torch.cuda.get_device_name(),
        "python": sys.version.split()[0],
        "bytes": len(corpus.tokens),
        "sha256": corpus.tokens.sha256(),
        "steps": steps,
        "seconds": round(time.perf_counter() - start),
        "runs": runs,
    }


def of_recipe(results: Record, recipe: str, field: str) -> list[Any]:
    return [run[field] for run in results["runs"] if run["recipe"] == recipe]


def judge(results: Record) -> bool:
    """Prints each recipe's held-out bits a byte, and says whether all are within their limits."""
    means = {recipe: statistics.mean(of_recipe(results, recipe, "held_out_bits")) for recipe in RECIPES}
    excess = {recipe: mean / means["bf16"] - 1 for recipe, mean in means.items()}
    print(f"\n{results['bytes']:,} bytes, {results['steps']} steps, {results['seconds']} s on {results['device']}")
    for recipe, mean in means.items():
        seeds = " ".join(f"{bits:.4f}" for bits in of_recipe(results, recipe, "held_out_bits"))
        verdict = f"{excess[recipe]:+.2%}, limit {LIMITS[recipe]:.1%}" if recipe in LIMITS else ""
        print(f"{recipe:8} {seeds}  mean {mean:.4f}  {verdict}")
    return all(excess[recipe] <= limit for recipe, limit in LIMITS.items())


def plot(results: Record, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    curves = {recipe: np.mean(of_recipe(results, recipe, "curve"), axis=0) for recipe in RECIPES}
    steps = (np.arange(POINTS) + 0.5) * results["steps"] / POINTS
    settled = slice(POINTS // 10, None)  # The first steps fall from 8 bits, and would flatten the rest.
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loss, excess = figure.subplots(1, 2)
    for index, (recipe, curve) in enumerate(curves.items()):
        color = f"C{index - 1}" if index else "black"
        loss.plot(steps[settled], curve[settled], color=color, linewidth=1.2, label=recipe)
        excess.plot(steps[settled], 100 * (curve / curves["bf16"] - 1)[settled], color=color, linewidth=1.2)
    loss.set(xlabel="step", ylabel="training loss (bits a byte)")
    excess.set(xlabel="step", ylabel="above BF16 (%)")
    loss.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "narrowgauge"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("json", type=Path, help="where the results go")
    parser.add_argument("--plot", type=Path, metavar="SVG", help="draw the loss curves, as means over the seeds")
    parser.add_argument("--no-training", action="store_true", help="report the results that are there already")
    parser.add_argument(
        "--steps", type=int, default=DEFAULTS["cuda"].steps, help="(%(default)s, which the limits suit)"
    )
    args = parser.parse_args()
    if args.steps < POINTS:
        parser.error(f"--steps is {args.steps}. Pass {POINTS} or more.")
    if not args.no_training:
        if not torch.cuda.is_available():
            parser.error("there is no GPU. See `narrowgauge doctor`.")
        text = json.dumps(measure(args.steps))
        args.json.write_text(text.replace('{"recipe"', '\n  {"recipe"').replace(" \n", "\n") + "\n")
    results = json.loads(args.json.read_text())
    if args.plot:
        plot(results, args.plot)
    return int(not judge(results))


if __name__ == "__main__":
    sys.exit(main())
