"""The description of `Linear::refill_cache` in src/layers/linear.h."""

from typing import NamedTuple

from narrowgauge._specs import Linear


class CacheRefillPass(NamedTuple):
    linear: Linear  # With a cache, and a recipe of its own.
    dtype: str
