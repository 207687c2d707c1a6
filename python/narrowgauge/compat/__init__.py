"""Transformer Engine, subquadratic-ops and causal-conv1d, served by narrowgauge. See docs/migrating.md."""

import sys
from pathlib import Path

__all__ = ["enable"]

# Ordinary packages, with their distributions' metadata beside them. So one entry of the path serves imports,
# `importlib.metadata`, pickles and child processes alike, and nothing is patched. The metadata is in
# `.egg-info` folders, because scikit-build-core leaves every `.dist-info` folder out of a wheel.
_FOLDER = Path(__file__).resolve().parent / "packages"
_NAMES = (
    "transformer_engine",
    "transformer_engine_torch",
    "transformer_engine_jax",
    "subquadratic_ops_torch",
    "causal_conv1d",
)


def enable() -> None:
    """Makes the three libraries' import paths lead to narrowgauge, in this process and those that it forks or spawns.

    Call it before importing any of them, or a client that looks for them. It imports nothing itself.
    """
    for name in _NAMES:
        module = sys.modules.get(name)
        origin = getattr(module, "__file__", None)
        if module is not None and not (origin and Path(origin).resolve().is_relative_to(_FOLDER)):
            raise RuntimeError(
                f"narrowgauge.compat.enable: {name} is already imported, from {origin or 'no file'}, so nothing was "
                "changed. Call enable() before that import, or start the program with `narrowgauge run`."
            )
    sys.path[:] = [str(_FOLDER), *(entry for entry in sys.path if entry != str(_FOLDER))]
