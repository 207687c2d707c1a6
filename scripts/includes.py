"""Checks that C++ includes point one way, in the order of docs/architecture.md. .importlinter has Python's."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# What each folder may include, apart from itself. The public headers stand alone, and only the C API knows them.
MAY_INCLUDE = {
    "include/narrowgauge": [],
    "src/core": [],
    "src/runtime": ["src/core"],
    "src/ops": ["src/core", "src/runtime"],
    "src/layers": ["src/core", "src/runtime", "src/ops"],
    "src/bindings": ["src/core", "src/runtime", "src/ops", "src/layers"],
    "src/c_api": ["src/core", "src/runtime", "src/ops", "src/layers", "include/narrowgauge"],
}
SUFFIXES = {".c", ".cpp", ".cu", ".cuh", ".h"}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')


def folder_of(file: Path, root: Path) -> str:
    return "/".join(file.resolve().relative_to(root).parts[:2])


def faults_of(file: Path, root: Path) -> Iterator[str]:
    own, place = folder_of(file, root), file.relative_to(root)
    if own not in MAY_INCLUDE:
        yield f"{place}: {own} has no place in the order. Give it one in scripts/includes.py."
        return
    for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1):
        if match := INCLUDE.match(line):
            candidates = (base / match[1] for base in (file.parent, root / "src", root / "include"))
            header = next(filter(Path.is_file, candidates), None)
            if header and (other := folder_of(header, root)) not in [own, *MAY_INCLUDE[own]]:
                yield f"{place}:{number}: {own} may not include {other} ({match[1]}). Move what they share down."


def faults(root: Path) -> list[str]:
    files = [file for top in ("include", "src") for file in sorted((root / top).rglob("*")) if file.suffix in SUFFIXES]
    return [fault for file in files for fault in faults_of(file, root)]


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]).resolve() if sys.argv[1:] else ROOT)) or None)
