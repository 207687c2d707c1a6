"""The `narrowgauge` command.

A subcommand is a module of this package with `add_arguments(parser)` and `run(args) -> int`. The
first line of its docstring is its summary. Importing it must not import a framework, so that
`--help` works without one: `run` imports what it needs.
"""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from narrowgauge.cli.errors import UserError, describe

__all__ = ["main"]

_COMMANDS = ("train", "generate", "run", "bench", "doctor")

# The extra that installs each optional package.
_EXTRAS = {
    **dict.fromkeys(("torch", "numpy", "matplotlib", "safetensors", "tqdm"), "torch"),
    **dict.fromkeys(("huggingface_hub", "jinja2", "tokenizers", "transformers"), "huggingface"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="narrowgauge", description="FP8 training and inference, on any GPU or CPU.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return its exit status."""
    args = _parser().parse_args(argv)
    status = 1
    try:
        return int(args.run(args))
    except (UserError, OSError) as error:
        message = describe(error)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        message = f"{package} is not installed. Run: pip install 'narrowgauge[{_EXTRAS[package]}]'"
    except KeyboardInterrupt:
        message, status = "interrupted", 128 + signal.SIGINT
    # In one write, since the ranks of a run share the stream.
    sys.stderr.write(f"narrowgauge {args.command}: {' '.join(message.splitlines())}\n")
    return status
