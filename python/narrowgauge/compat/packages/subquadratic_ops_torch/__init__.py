"""The import paths of subquadratic-ops 0.3, served by narrowgauge. Each operator is in the submodule of its name."""

from narrowgauge.compat._missing import missing

__version__ = "0.3.1"
__getattr__ = missing(__name__)
