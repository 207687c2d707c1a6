"""The passes that change a cache of keys and values: src/ops/kv_cache/kv_cache.h."""

from typing import NamedTuple

from narrowgauge._specs import KvCache, Slot


class CacheAppendPass(NamedTuple):
    keys: Slot
    values: Slot
    layout: str  # "bshd", "sbhd" or "thd"
    cumulative_new: Slot
    cumulative_total: Slot
    cache: KvCache


class CacheMovePass(NamedTuple):
    moves: Slot
    cache: KvCache
