"""Prints the requirements that pyproject.toml lists under the given names, one to a line.

A name is `build-system`, `dependencies`, an extra or a dependency group; one that is both an extra and a
group gives both. The pip that comes with Python 3.11 can read none of these without building the project.
"""

import sys
import tomllib
from pathlib import Path


def main(names: list[str]) -> None:
    settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))
    tables: list[dict[str, list[str]]] = [
        {"build-system": settings["build-system"]["requires"]},
        {"dependencies": settings["project"]["dependencies"]},
        settings["project"]["optional-dependencies"],
        settings["dependency-groups"],
    ]
    for name in names:
        found = [requirement for table in tables for requirement in table.get(name, [])]
        if not found:
            sys.exit(f"pyproject.toml lists no requirements under {name!r}.")
        print(*found, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
