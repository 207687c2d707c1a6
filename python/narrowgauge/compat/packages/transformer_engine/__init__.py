"""Transformer Engine 2.11's import paths, served by narrowgauge."""

import importlib
import importlib.util
from types import ModuleType

from narrowgauge.compat._missing import missing

__version__ = "2.11.0"

_FRAMEWORKS = {"common": "narrowgauge", "debug": "torch", "pytorch": "torch", "jax": "jax", "paddle": "paddle"}
_missing = missing(__name__)


def __getattr__(name: str) -> ModuleType:
    """A bare import exposes each front end whose framework is installed, but pays only for those that are used."""
    if name in _FRAMEWORKS and importlib.util.find_spec(_FRAMEWORKS[name]):
        return importlib.import_module(f"{__name__}.{name}")
    _missing(name)
