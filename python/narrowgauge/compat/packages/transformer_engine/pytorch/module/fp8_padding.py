"""Fp8Padding."""

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

__all__ = ["Fp8Padding"]
__getattr__ = missing(__name__)


class Fp8Padding(ng.Fp8Padding):
    __doc__ = ng.Fp8Padding.__doc__
