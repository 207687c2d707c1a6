"""The memory that graphs share, and what lies in it between replays.

Graphs are numbered as they are captured. A tensor that graph `born` wrote, and that was kept until graph `last` had
been captured, is safe from the graphs in `(born, last]`. Any other may have its memory for a temporary.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from narrowgauge._plans import span

next_position = itertools.count().__next__
FOREVER = math.inf


@dataclass(eq=False, slots=True)
class Lease:
    owner: object
    born: int
    last: float
    end: Callable[[], None]  # Called before a replay that may overwrite the contents.


class Timeline:
    """The leases of one pool."""

    _of_pools: ClassVar[weakref.WeakValueDictionary[Hashable, "Timeline"]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.leases: dict[Lease, None] = {}

    @classmethod
    def of(cls, pool: Hashable | None) -> "Timeline":
        return cls() if pool is None else cls._of_pools.setdefault(pool, cls())

    def add(self, lease: Lease) -> Lease:
        self.leases[lease] = None
        return lease

    def drop(self, lease: Lease) -> None:
        self.leases.pop(lease, None)

    def make_way(self, position: int) -> None:
        """For the graph at `position`."""
        self._end([lease for lease in self.leases if not lease.born < position <= lease.last])

    def evict(self, owner: object) -> None:
        self._end([lease for lease in self.leases if lease.owner is owner])

    def _end(self, leases: list[Lease]) -> None:
        for lease in leases:
            lease.end()
            del self.leases[lease]


def _in_storage(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=like.dtype, device=storage.device).set_(storage, 0, like.shape, like.stride())


def _bytes_spanned(tensor: torch.Tensor) -> int:
    return span(tensor.shape, tensor.stride()) * tensor.element_size() if tensor.numel() else 0


def layout_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor without memory, whose strides a copy of this one would have."""
    if hasattr(tensor, "_is_encoded"):  # Any operator would dequantize it.
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return torch.empty_like(tensor.detach(), device="meta")


def allocate(layout: torch.Tensor, device: torch.device) -> torch.Tensor:
    """It launches nothing. In deterministic mode, `torch.empty` would capture a kernel that fills it."""
    return _in_storage(torch.UntypedStorage(_bytes_spanned(layout), device=device), layout)


def borrow(tensor: torch.Tensor) -> torch.Tensor:
    """A view that does not keep the memory from later captures. It is valid for as long as the pool has a graph."""
    storage: Any = torch._C._construct_storage_from_data_pointer(
        tensor.data_ptr(), tensor.device, _bytes_spanned(tensor)
    )
    return _in_storage(storage, tensor)


def copy_out(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides."""
    return _in_storage(borrow(tensor).untyped_storage().clone(), tensor)


class Result:
    """A tensor that a graph writes. The caller may keep what it is given, as in eager mode.

    It is lent, which copies nothing, until the first time that the caller still has it when its memory is needed. Then
    the caller's tensors move to memory of their own, and from then on each replay returns a copy.
    """

    def __init__(self, written: torch.Tensor, may_lend: bool) -> None:
        self._view, self._address = borrow(written), written.data_ptr()
        self._storage = written.untyped_storage()
        self._lent: torch.Tensor | None = written
        if not may_lend or self._is_shared():  # The module may have it, or the backward pass.
            self._stop_lending()

    def take(self) -> torch.Tensor:
        return self._view.clone() if self._lent is None else self._lent.detach()

    def recall(self) -> None:
        if self._lent is None:
            return
        if self._lent.data_ptr() != self._address:  # The caller has resized it.
            self._stop_lending()
        elif self._is_shared():
            self._storage.resize_(self._storage.nbytes() + 1)  # This moves it, for every tensor that views it.
            self._stop_lending()

    def _is_shared(self) -> bool:
        return torch._C._storage_Use_Count(self._storage._cdata) > 2  # `_lent` and `_storage` count.

    def _stop_lending(self) -> None:
        self._lent = None
        del self._storage
