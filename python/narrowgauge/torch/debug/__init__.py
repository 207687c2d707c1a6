"""Finds the layers that quantization hurts, and tries them in other formats. See docs/debugging.md."""

from pathlib import Path

from narrowgauge.torch.debug._contexts import Inspector, disable_quantization, fake_quantization, inspect
from narrowgauge.torch.debug._report import Report, Row
from narrowgauge.torch.debug._statistics import Statistics

__all__ = [
    "FEATURE_DIR",
    "Inspector",
    "Report",
    "Row",
    "Statistics",
    "disable_quantization",
    "fake_quantization",
    "inspect",
]

# What `nvdlfw_inspect.api.initialize` takes as `feature_dirs`.
FEATURE_DIR = str(Path(__file__).with_name("features"))
