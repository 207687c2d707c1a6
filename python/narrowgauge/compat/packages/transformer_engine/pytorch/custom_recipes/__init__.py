"""The reference recipes, written in plain PyTorch."""

from narrowgauge.compat._missing import missing

__getattr__ = missing(__name__)
