"""Time narrowgauge against plain PyTorch.

docs/performance.md describes the rows and the method.
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

from narrowgauge._files import write_atomically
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

    from narrowgauge.cli.bench import harness, timing, workloads

    for prefix in args.prefixes:
        if not any(name.startswith(prefix) for name in workloads.ROWS):
            raise UserError(f"no row starts with '{prefix}'. The rows are {', '.join(workloads.ROWS)}.")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise UserError("there is no GPU. See `narrowgauge doctor`, or pass --device cpu.")
    if args.profile and args.device != "cuda":
        raise UserError("--profile lists GPU kernels, but --device is cpu. Leave one out.")
    rows = _read(args.json) if args.json else {}
    device = torch.device(args.device)
    context: Row = {
        "device": torch.cuda.get_device_name() if args.device == "cuda" else "cpu",
        "commit": args.commit or _commit(),
        "torch": torch.__version__,
    }

    def build(name: str) -> harness.Workload:
        torch.manual_seed(0)
        try:
            return workloads.ROWS[name](device)
        except UserError as error:
            raise UserError(f"{name}: {error}") from error

    def measure(workload: harness.Workload) -> Row:
        ours, baseline = timing.time_in_turn(workload.ours, workload.baseline, device)
        return {
            "ms": round(ours.ms / workload.units, 4),
            "baseline_ms": round(baseline.ms / workload.units, 4),
            "spread": round(max(ours.spread, baseline.spread), 3),
        }

    def list_kernels(workload: harness.Workload) -> None:
        for ms, launches, kernel in timing.kernel_times(workload.ours):
            print(f"{ms / workload.units:9.3f} ms {launches / workload.units:5.2g}x {kernel[:150]}")

    names = [name for name in workloads.ROWS if name.startswith(tuple(args.prefixes) or "")]
    print(f"{'':22} {'ms':>9} {'baseline':>9} {'ratio':>6} {'spread':>7}   on {context['device']}")
    for name in names:
        row = rows[name] = Row(id=name) | measure(build(name)) | context
        ratio = row["baseline_ms"] / row["ms"]
        print(f"{name:22} {row['ms']:9.3f} {row['baseline_ms']:9.3f} {ratio:6.2f} {row['spread']:7.1%}", flush=True)
        if args.json:
            _write(args.json, rows)
    # Last, because the profiler slows every later launch of its process.
    for name in names if args.profile else ():
        print(f"\n{name}")
        list_kernels(build(name))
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
    lines = ",\n".join(f"  {json.dumps(row)}" for row in rows.values())
    write_atomically(path, f'{{"rows": [\n{lines}\n]}}\n'.encode())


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
