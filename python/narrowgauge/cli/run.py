"""Run a program with narrowgauge in place of Transformer Engine, subquadratic-ops and causal-conv1d.

The program replaces this process, and finds their import paths on PYTHONPATH, as does every Python that it starts.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

from narrowgauge.cli.errors import UserError
from narrowgauge.compat import _FOLDER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="a script, or a command such as torchrun")


def run(args: argparse.Namespace) -> int:
    command = _command(args.module, args.program)
    path = os.pathsep.join(filter(None, (str(_FOLDER), os.environ.get("PYTHONPATH"))))
    os.execvpe(command[0], command, os.environ | {"PYTHONPATH": path})


def _command(module: list[str] | None, program: list[str]) -> list[str]:
    if module:
        return [sys.executable, "-m", *module, *program]  # argparse cuts the arguments at a "--".
    if module is not None or not program:
        raise UserError("there is nothing to run. Pass a script, -m and a module, or a command such as torchrun.")
    if not program[0].endswith(".py") and shutil.which(program[0]):
        return program
    if not Path(program[0]).exists():
        raise UserError(f"'{program[0]}' is no file, and no command on PATH. For a module, pass -m {program[0]}.")
    return [sys.executable, *program]
