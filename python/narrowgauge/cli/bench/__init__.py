"""Time narrowgauge against plain PyTorch.

docs/performance.md describes the rows and the method.
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

from narrowgauge.cli.errors import UserError

Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prefixes", nargs="*", metavar="PREFIX", help="measure the rows whose ids start so (all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="replace the measured rows in this file")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="(cuda, which the sizes suit)")
    parser.add_argument("--commit", help="the commit to record (that of the checkout, if this is one)")
    parser.add_argument("--profile", action="store_true", help="also list the GPU kernels of each row")


def run(args: argparse.Namespace) -> int:
    import torch

    from narrowgauge.cli.bench import timing, workloads

    for prefix in args.prefixes:
        if not any(name.startswith(prefix) for name in workloads.ROWS):
            raise UserError(f"no row starts with '{prefix}'. The rows are {', '.join(workloads.ROWS)}.")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise UserError("there is no GPU. See `narrowgauge doctor`, or pass --device cpu.")
    if args.profile and args.device != "cuda":
        raise UserError("--profile lists GPU kernels, but --device is cpu. Leave one out.")
    rows = _read(args.json) if args.json else {}
    device = torch.device(args.device)
    context = {
        "device": torch.cuda.get_device_name() if args.device == "cuda" else "cpu",
        "commit": args.commit or _commit(),
        "torch": torch.__version__,
    }

    print(f"{'':22} {'ms':>9} {'baseline':>9} {'ratio':>6} {'spread':>7}   on {context['device']}")
    for name, build in workloads.ROWS.items():
        if not name.startswith(tuple(args.prefixes) or ""):
            continue
        torch.manual_seed(0)
        try:
            workload = build(device)
        except UserError as error:
            raise UserError(f"{name}: {error}") from error
        ours, baseline = timing.time_in_turn(workload.ours, workload.baseline, device)
        ms, baseline_ms = ours.ms / workload.units, baseline.ms / workload.units
        spread = max(ours.spread, baseline.spread)
        print(f"{name:22} {ms:9.3f} {baseline_ms:9.3f} {baseline_ms / ms:6.2f} {spread:7.1%}", flush=True)
        if args.json:
            figures = {"ms": round(ms, 4), "baseline_ms": round(baseline_ms, 4), "spread": round(spread, 3)}
            rows[name] = {"id": name} | figures | context
            _write(args.json, rows)
        for kernel_ms, launches, kernel in timing.kernel_times(workload.ours) if args.profile else ():
            print(f"{kernel_ms / workload.units:32.3f} {launches / workload.units:5.2g}x {kernel[:150]}")
        del workload  # Frees its memory before the next is built.
    return 0


def _read(path: Path) -> dict[str, Row]:
    if not path.parent.is_dir():
        raise UserError(f"--json is {path}, but {path.parent} is not a folder. Create it.")
    if not path.exists():
        return {}
    try:
        return {row["id"]: row for row in json.loads(path.read_text())["rows"]}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"--json is {path}, which exists and is not a results file. Name another.") from error


def _write(path: Path, rows: dict[str, Row]) -> None:
    draft = path.with_name(path.name + ".draft")
    draft.write_text('{"rows": [\n' + ",\n".join(f"  {json.dumps(row)}" for row in rows.values()) + "\n]}\n")
    draft.replace(path)


def _commit() -> str:
    """That of the checkout which tracks this file, with "-dirty" if it has changes."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(
            ["git", *arguments], cwd=Path(__file__).parent, text=True, stderr=subprocess.DEVNULL
        )

    try:
        git("ls-files", "--error-unmatch", Path(__file__).name)
        return git("describe", "--always", "--dirty", "--exclude=*").strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
