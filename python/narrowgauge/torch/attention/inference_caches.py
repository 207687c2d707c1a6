"""The cache managers: where each sequence's keys and values lie. `InferenceParams` checks their arguments."""

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping

import torch

from narrowgauge._specs import KvCache
from narrowgauge._specs.kv_cache import CacheAppendPass, CacheMovePass
from narrowgauge.torch._call import refuse_transforms
from narrowgauge.torch._module import resolve_device
from narrowgauge.torch._plans import Description

OP = "InferenceParams"

# A number of tokens for each of some sequences, by their ids.
Counts = Mapping[Hashable, int]


class CacheFullError(RuntimeError):
    """A step needs more sequences, tokens or pages than the cache has room for. Nothing has changed."""


def device_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A buffer that can be written both inside and outside `torch.inference_mode`."""
    with torch.inference_mode(False):
        return torch.zeros(shape, dtype=dtype, device=device)


def upload(values: "array[int]", buffer: torch.Tensor) -> None:
    """Queues a copy to an INT32 buffer. It is staged in pinned memory, so the host need not wait."""
    source = torch.frombuffer(values, dtype=torch.int32).view_as(buffer)
    buffer.copy_(source.pin_memory() if buffer.is_cuda else source, non_blocking=True)


class KVCacheManager:
    """The base of a `custom_cache_manager`.

    `cache[layer_number]` is a layer's keys and values, and `sequences` each sequence's length. A paged manager also
    has a `page_table`, INT32 [max_batch_size, pages of each], with its rows in the order of the step.
    """

    page_table: torch.Tensor | None = None

    def __init__(self) -> None:
        self.cache: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.sequences: OrderedDict[Hashable, int] = OrderedDict()

    def reset(self) -> None:
        """Forgets every sequence, and keeps the memory."""
        self.sequences = OrderedDict()

    def allocate_memory(self, layer_number: int) -> None:
        """Makes `cache[layer_number]`."""
        raise self._lacks("allocate_memory")

    def pre_step(self, step_dict: Counts) -> OrderedDict[Hashable, int]:
        """Makes room for a step, and returns its sequences with the lengths that they will have. Others leave."""
        self.sequences = self._after(step_dict)
        return self.sequences

    def step(
        self,
        layer_number: int,
        new_k: torch.Tensor,
        new_v: torch.Tensor,
        cu_new_seqlens: torch.Tensor,
        cu_cached_seqlens: torch.Tensor,
        qkv_format: str,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Stores a layer's new tokens, and returns the keys and values to attend to."""
        raise self._lacks("step")

    def rollback(self, rejected: Counts) -> OrderedDict[Hashable, int]:
        """Forgets the last tokens of some sequences, and returns the lengths of all."""
        raise self._lacks("rollback")

    def _after(self, step_dict: Counts) -> OrderedDict[Hashable, int]:
        before = self.sequences
        return OrderedDict([(sequence, before.get(sequence, 0) + new) for sequence, new in step_dict.items()])

    def _lacks(self, method: str) -> NotImplementedError:
        return NotImplementedError(
            f"{OP}: custom_cache_manager is {type(self).__name__}, which has no {method}(). Define one."
        )


class NativeCacheManager(KVCacheManager):
    """A cache that the library's own kernel appends to, which a layer therefore does within its pass."""

    def __init__(
        self, rows: int, positions: int, num_heads: int, head_dim_k: int, head_dim_v: int | None, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.head_dim_k = head_dim_k
        self.head_dim_v = head_dim_k if head_dim_v is None else head_dim_v
        self.dtype = dtype
        self.device = resolve_device(None)
        self._leading = rows, positions, num_heads

    def allocate_memory(self, layer_number: int) -> None:
        keys, values = (
            device_zeros((*self._leading, size), self.dtype, self.device) for size in (self.head_dim_k, self.head_dim_v)
        )
        self.cache[layer_number] = keys, values

    def step(
        self,
        layer_number: int,
        new_k: torch.Tensor,
        new_v: torch.Tensor,
        cu_new_seqlens: torch.Tensor,
        cu_cached_seqlens: torch.Tensor,
        qkv_format: str,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        refuse_transforms(OP)
        call = Description(OP)
        call.spec = CacheAppendPass(
            call.add("new_k", new_k.detach()),
            call.add("new_v", new_v.detach()),
            qkv_format,
            call.add("cu_new_seqlens", cu_new_seqlens),
            call.add("cu_cached_seqlens", cu_cached_seqlens),
            self._describe(call, layer_number),
        )
        call.run(call.gather())
        keys, values = self.cache[layer_number]
        if self.page_table is not None or qkv_format == "thd":
            return keys, values
        batch = new_k.shape[qkv_format.index("b")]
        return keys[:batch], values[:batch]

    def rollback(self, rejected: Counts) -> OrderedDict[Hashable, int]:
        for sequence, count in rejected.items():
            self.sequences[sequence] -= count
        return self.sequences

    def _describe(self, call: Description, layer_number: int) -> KvCache:
        keys, values = self.cache[layer_number]
        return KvCache(
            call.add("key_cache", keys),
            call.add("value_cache", values),
            call.add_optional("page_table", self.page_table),
        )


_SPARE_ROW = -1


def _ordered_moves(sources: dict[int, tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    """From the (source, length) that each row is to get, moves that overwrite no row before it is read."""
    unread = {source for source, _ in sources.values()}
    for row in sorted(sources, key=unread.__contains__):
        if row in sources and row in unread:  # Every chain is done, so this is a cycle. Open it.
            reader, length = next((other, length) for other, (source, length) in sources.items() if source == row)
            yield row, _SPARE_ROW, length
            sources[reader] = _SPARE_ROW, length
        free = row
        while free in sources:
            source, length = sources.pop(free)
            yield source, free, length
            free = source


class NonPagedKVCacheManager(NativeCacheManager):
    """Keeps the step's i-th sequence in row i of [max_batch_size, max_seqlen, heads, head size].

    A sequence whose place in the step changes, as when an earlier one leaves, is copied to its new row.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_seqlen: int,
        num_heads: int,
        head_dim_k: int,
        dtype: torch.dtype,
        head_dim_v: int | None = None,
    ) -> None:
        super().__init__(max_batch_size, max_seqlen, num_heads, head_dim_k, head_dim_v, dtype)
        self.max_batch_size = max_batch_size
        self.max_seqlen = max_seqlen
        # A cycle takes one move more than it has rows.
        self._moves = device_zeros((max_batch_size * 3 // 2, 3), torch.int32, self.device)

    def pre_step(self, step_dict: Counts) -> OrderedDict[Hashable, int]:
        rows = {sequence: row for row, sequence in enumerate(self.sequences)}
        sources = {
            row: (rows[sequence], self.sequences[sequence])
            for row, sequence in enumerate(step_dict)
            if rows.get(sequence, row) != row and self.sequences[sequence] > 0
        }
        if sources:
            self._move_rows(sources)
        return super().pre_step(step_dict)

    def _move_rows(self, sources: dict[int, tuple[int, int]]) -> None:
        moves = array("i", itertools.chain.from_iterable(_ordered_moves(sources)))
        moves.extend([0] * (self._moves.numel() - len(moves)))
        upload(moves, self._moves)
        for layer_number in self.cache:
            call = Description(OP)
            call.spec = CacheMovePass(call.add("the moves", self._moves), self._describe(call, layer_number))
            call.run(call.gather())


class PagedKVCacheManager(NativeCacheManager):
    """Hands out the pages of [total_num_pages, page_size, heads, head size] as sequences grow. No token ever moves."""

    page_table: torch.Tensor

    def __init__(
        self,
        total_num_pages: int,
        page_size: int,
        num_heads: int,
        head_dim_k: int,
        dtype: torch.dtype,
        max_batch_size: int,
        max_seqlen: int,
        head_dim_v: int | None = None,
    ) -> None:
        super().__init__(total_num_pages, page_size, num_heads, head_dim_k, head_dim_v, dtype)
        self.total_num_pages = total_num_pages
        self.page_size = page_size
        self.max_batch_size = max_batch_size
        self.max_seqlen = max_seqlen
        self.max_pages_per_seq = self._pages_for(max_seqlen)
        self.page_table = device_zeros((max_batch_size, self.max_pages_per_seq), torch.int32, self.device)
        self._host_table = array("i", [0]) * self.page_table.numel()
        self.free_pages = list(reversed(range(total_num_pages)))  # The last is the next to be used.
        self.allocated_pages: dict[Hashable, array[int]] = {}

    def reset(self) -> None:
        super().reset()
        self.free_pages = list(reversed(range(self.total_num_pages)))
        self.allocated_pages = {}

    def pre_step(self, step_dict: Counts) -> OrderedDict[Hashable, int]:
        lengths = self._after(step_dict)
        needed = [self._pages_for(length) for length in lengths.values()]
        if sum(needed) > self.total_num_pages:
            raise CacheFullError(
                f"{OP}: the step's sequences need {sum(needed)} pages of {self.page_size} tokens, but total_num_pages "
                f"is {self.total_num_pages}. Leave a sequence out of step_dict, or make a larger cache."
            )
        changed = list(lengths) != list(self.sequences)
        if changed:
            for sequence in [sequence for sequence in self.allocated_pages if sequence not in lengths]:
                self.free_pages.extend(reversed(self.allocated_pages.pop(sequence)))
            self.allocated_pages = {sequence: self.allocated_pages.get(sequence, array("i")) for sequence in lengths}
        for pages, count in zip(self.allocated_pages.values(), needed, strict=True):
            while len(pages) < count:
                pages.append(self.free_pages.pop())
                changed = True
        if changed:
            self._upload_table()
        self.sequences = lengths
        return lengths

    def rollback(self, rejected: Counts) -> OrderedDict[Hashable, int]:
        lengths = super().rollback(rejected)
        for sequence in rejected:
            pages = self.allocated_pages[sequence]
            while len(pages) > self._pages_for(lengths[sequence]):
                self.free_pages.append(pages.pop())
        return lengths

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _upload_table(self) -> None:
        """Entries past a sequence's pages go stale, and nothing reads through them."""
        for row, pages in enumerate(self.allocated_pages.values()):
            first = row * self.max_pages_per_seq
            self._host_table[first : first + len(pages)] = pages
        upload(self._host_table, self.page_table)
