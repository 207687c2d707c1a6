"""Joins C++ files that share their flags into a few, and prints those for CMake.

python scripts/join.py PREFIX FILE...

Half of a file's compilation goes to templates that its neighbours instantiate too. CMake's own unity builds would
need every private name to be unique, so this puts together only files that cannot see a difference.
"""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from cpp_names import COMMENT_OR_STRING, WORD, private_names

MOST_FILES = 24
# What a file says in such a line holds for the files after it too.
LASTING = re.compile(
    r"^(?:using (?:enum|namespace) |using [\w:]+;|#define |#undef |#pragma (?!omp|GCC unroll)).*", re.M
)


@dataclass
class Unit:
    lasting: set[str]
    files: list[Path] = field(default_factory=list)
    private_names: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)

    def has_room_for(self, other: "Unit") -> bool:
        clashes = self.private_names & other.words or self.words & other.private_names
        return len(self.files) < MOST_FILES and self.lasting == other.lasting and not clashes


def unit_of(file: Path) -> Unit:
    text = file.read_text()
    words = set(WORD.findall(COMMENT_OR_STRING.sub("", text)))
    return Unit(set(LASTING.findall(text)), [file], private_names(text), words)


def groups_of(files: list[Path]) -> list[list[Path]]:
    units: list[Unit] = []
    for new in map(unit_of, files):
        if unit := next((unit for unit in units if unit.has_room_for(new)), None):
            unit.files += new.files
            unit.private_names |= new.private_names
            unit.words |= new.words
        else:
            units.append(new)
    return [unit.files for unit in units]


def write(path: Path, files: list[Path]) -> Path:
    """An unchanged file keeps its time, and so its object."""
    text = "".join(f'#include "{file}"\n' for file in files)
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return path


def main() -> None:
    prefix, groups = sys.argv[1], groups_of([Path(file).resolve() for file in sys.argv[2:]])
    print(*(write(Path(f"{prefix}{number}.cpp"), files) for number, files in enumerate(groups)), sep=";", end="")


if __name__ == "__main__":
    main()
