"""Fp8Unpadding."""

import narrowgauge.torch as ng
from narrowgauge.compat._missing import missing

__all__ = ["Fp8Unpadding"]
__getattr__ = missing(__name__)


class Fp8Unpadding(ng.Fp8Unpadding):
    __doc__ = ng.Fp8Unpadding.__doc__
