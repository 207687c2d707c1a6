"""The cache of keys and values."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.attention.inference import (
    InferenceParams,
    KVCacheManager,
    NonPagedKVCacheManager,
    PagedKVCacheManager,
)

__all__ = ["InferenceParams", "KVCacheManager", "NonPagedKVCacheManager", "PagedKVCacheManager"]
__getattr__ = missing(__name__)
