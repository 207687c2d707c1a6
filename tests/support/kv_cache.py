"""A call of `ng_kv_cache_append`, and the same by indexing one token at a time."""

import itertools

import torch

from support.bounds import assert_same_bits, bits
from support.c_api import KvCacheOptions
from support.layouts import laid_out, normal, state

CAPACITY, PAGE = 12, 3


def running(counts):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)


class Case:
    def __init__(self, form, paged, new, cached, heads=2, sizes=(8, 16), dtype=torch.bfloat16, layout="dense"):
        sequences, length = len(new), max(new, default=0) + 1
        self.new, self.cached = new, cached
        self.cu_new, self.cu_total = running(new), running(map(sum, zip(new, cached, strict=True)))
        self.starts = {"thd": self.cu_new, "padded thd": running(n + 2 for n in new)}.get(form)
        leading = (sequences, length) if self.starts is None else (1, int(self.starts[-1]) + 1)
        self.tokens = [laid_out(normal(*leading, heads, size, dtype=dtype), layout) for size in sizes]
        if form == "sbhd":
            self.tokens = [laid_out(tensor.transpose(0, 1), layout).transpose(0, 1) for tensor in self.tokens]
        pages = (sequences + 1) * CAPACITY // PAGE
        self.table = torch.randperm(pages, dtype=torch.int32).view(sequences + 1, -1) if paged else None
        leading = (pages, PAGE) if paged else (sequences + 1, CAPACITY)
        self.caches = [state(normal(*leading, heads, size, dtype=dtype), layout) for size in sizes]

    def expected(self):
        """Leaves out the tokens that have no place."""
        caches = [bits(cache).clone() for cache in self.caches]
        for sequence, (new, cached) in enumerate(zip(self.new, self.cached, strict=True)):
            for index, position in enumerate(range(cached, min(cached + new, CAPACITY))):
                source = (sequence, index) if self.starts is None else (0, self.starts[sequence] + index)
                place = sequence, position
                if self.table is not None:
                    place = self.table[sequence, position // PAGE], position % PAGE
                for cache, tokens in zip(caches, self.tokens, strict=True):
                    if position >= 0 and 0 <= place[0] < len(cache):
                        cache[place] = bits(tokens)[source]
        return caches

    def run(self, ng):
        options = KvCacheOptions(page_table=self.table, starts=self.starts)
        ng.kv_cache_append(*self.tokens, self.cu_new, self.cu_total, options, *self.caches)

    def check(self, ng):
        expected = self.expected()
        self.run(ng)
        for cache, wanted in zip(self.caches, expected, strict=True):
            assert_same_bits(bits(cache), wanted)
