"""Runs clang-tidy on every C and C++ file of a build, several files at a time.

python scripts/tidy.py BUILD_FOLDER JOBS

Nearly all of clang-tidy's time goes to the headers that a file includes, so files with the same flags are joined into
batches. Only a batch's silence counts. One that draws any message is halved, and only the messages about a single file
are reported.
"""

import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from cpp_names import COMMENT_OR_STRING, QUALIFIED, WORD, private_names

ROOT = Path(__file__).resolve().parent.parent
MOST_FILES = 24
IGNORED_FLAGS = "-O", "-fsanitize", "-fno-sanitize", "-fsyntax-only"


@dataclass
class Batch:
    flags: list[str]
    files: list[Path] = field(default_factory=list)
    private_names: set[str] = field(default_factory=set)
    other_words: set[str] = field(default_factory=set)

    def take(self, file: Path, flags: list[str]) -> bool:
        """Adds `file`, unless it and another might mean different things by a name, even after `text_of`."""
        text = file.read_text()
        names = private_names(text)
        code = COMMENT_OR_STRING.sub("", text)
        words = set(WORD.findall(code)) - names | set(QUALIFIED.findall(code))  # Those that cannot be renamed.
        clashes = names & self.other_words or words & self.private_names or "main" in words & self.other_words
        if flags != self.flags or len(self.files) == MOST_FILES or clashes:
            return False
        self.files.append(file)
        self.private_names |= names
        self.other_words |= words
        return True


def numbered(text: str, names: set[str], number: int) -> str:
    tokens = re.compile(f"{COMMENT_OR_STRING.pattern}|{WORD.pattern}")
    return tokens.sub(lambda token: f"{token[0]}{number}" if token[0] in names else token[0], text)


def text_of(files: list[Path]) -> str:
    """The files in turn, without the lines that include what an earlier one has, and with no private name twice."""
    lines: list[str] = []
    taken: set[str] = set()
    for number, text in enumerate(map(Path.read_text, files)):
        included, names = {line for line in lines if line.startswith("#include")}, private_names(text)
        lines += [line for line in numbered(text, names & taken, number).splitlines(True) if line not in included]
        taken |= names
    return "".join(lines)


def batches_of(build: Path) -> list[Batch]:
    batches: list[Batch] = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        if file.is_relative_to(build):
            continue
        words = [word for word in shlex.split(entry["command"]) if not word.startswith(IGNORED_FLAGS)]
        flags = [f"-I{file.parent}"] * file.is_relative_to(ROOT / "tests") + words[1 : words.index("-o")]
        if not any(batch.take(file, flags) for batch in batches):
            batches.append(Batch(flags))
            batches[-1].take(file, flags)
    return sorted(batches, key=lambda batch: -len(batch.files))


def tidy(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["clang-tidy", "--quiet", *arguments], capture_output=True, text=True, check=False)


def check(files: list[Path], flags: list[str], build: Path) -> bool:
    if len(files) == 1:
        result = tidy("-p", build, *files)
        if result.returncode != 0:
            print(result.stdout, result.stderr, flush=True)
        return result.returncode == 0
    joined = build / "tidy" / "_".join(files[0].relative_to(ROOT).parts)
    joined.write_text(text_of(files))
    if tidy(f"--config-file={ROOT / '.clang-tidy'}", joined, "--", *flags).returncode == 0:
        return True
    middle = len(files) // 2
    return check(files[:middle], flags, build) & check(files[middle:], flags, build)


def headers_agree(flags: list[str], build: Path) -> bool:
    """Two types of one name link without a word, and then share each template that is instantiated with either."""
    headers = [
        header for folder in ("core", "runtime", "ops", "layers") for header in ROOT.glob(f"src/{folder}/**/*.h")
    ]
    together = build / "tidy" / "headers.cpp"
    together.write_text("".join(f'#include "{header}"\n' for header in sorted(headers)))
    result = tidy("--checks=-*,misc-definitions-in-headers", together, "--", *flags)
    print(result.stdout, end="")
    return result.returncode == 0


def main() -> int:
    build, jobs = Path(sys.argv[1]).resolve(), int(sys.argv[2])
    (build / "tidy").mkdir(exist_ok=True)
    batches = batches_of(build)
    with ThreadPoolExecutor(jobs) as pool:
        passed = list(pool.map(lambda batch: check(batch.files, batch.flags, build), batches))
    return 0 if headers_agree(batches[0].flags, build) and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
