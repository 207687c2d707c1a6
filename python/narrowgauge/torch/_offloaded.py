"""What one layer has saved for backward, on its way to pinned memory and back.

The unit that travels is a range of a storage. So views of one tensor, such as packed queries, keys and values, make
one trip, and each comes back with its strides and its alignment.
"""

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from narrowgauge._plans import next_power_of_two, span
from narrowgauge.torch.tensor import QuantizedTensor, QuantizedTensorStorage, restore_from_saved

_LEAST_BYTES = 4096  # Of a range that is worth a copy.
_PIECE_BYTES = 64 << 20  # PyTorch rounds each pinned allocation up to a power of two.
_ALIGNMENT = 64  # That of any new allocation.
_STAYS = "_narrowgauge_stays"


@dataclass
class _Thread(threading.local):
    layer: "Layer | None" = None  # The one whose context is open.


current = _Thread()


def keep_on_device(*tensors: Any) -> None:
    """The mark is on the storage, so that it holds for every view."""
    for tensor in tensors:
        codes = tensor._codes if isinstance(tensor, QuantizedTensor) else tensor
        if isinstance(codes, QuantizedTensorStorage):
            keep_on_device(*codes._tensors().values())
        elif _has_own_memory(tensor):
            setattr(tensor.untyped_storage(), _STAYS, True)


def _has_own_memory(tensor: Any) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and tensor.numel() > 0
    )


def _outlives_the_step(tensor: torch.Tensor) -> bool:
    """Parameters, and the leaves that their gradients' accumulators hold."""
    base = tensor if tensor._base is None else tensor._base
    return isinstance(base, torch.nn.Parameter) or (base.is_leaf and base.requires_grad)


class Link:
    """The side streams, and the pinned buffers that are retained between steps."""

    def __init__(self, stream: torch.cuda.Stream | None, retains: bool) -> None:
        self._streams = {} if stream is None else {stream.device: stream}
        self._retains = retains
        self._free: dict[tuple[torch.device, int], list[torch.Tensor]] = defaultdict(list)

    def stream(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        return self._streams[device]

    def take(self, device: torch.device, size: int) -> torch.Tensor:
        """A buffer of at least that size. Each serves one device, whose side stream orders its uses."""
        size = next_power_of_two(size)
        if self.retains(device) and (free := self._free[device, size]):
            return free.pop()
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")

    def give_back(self, device: torch.device, buffers: list[torch.Tensor]) -> None:
        for buffer in buffers:
            self._free[device, len(buffer)].append(buffer)

    def retains(self, device: torch.device) -> bool:
        """What a capture allocates belongs to its graph, which may outlive this object."""
        return self._retains and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


class _Range:
    """Bytes of one storage, in pieces on the host."""

    def __init__(self, link: Link, storage: torch.UntypedStorage, begin: int, end: int) -> None:
        self._link, self._device, self._size = link, storage.device, end - begin
        self._lead = (storage.data_ptr() + begin) % _ALIGNMENT
        self.origin = begin - self._lead  # Where in the old storage the new one starts.
        self._reloaded: torch.Tensor | None = None
        self._copy: tuple[torch.cuda.Event, torch.cuda.Stream] | None = None  # In flight, and who must wait for it.
        self._pieces: list[torch.Tensor] = []
        self._is_retained = link.retains(self._device)
        whole = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
        with self._aside():
            for piece in whole[begin:end].split(_PIECE_BYTES):
                self._pieces.append(link.take(self._device, len(piece)))
                self._pieces[-1][: len(piece)].copy_(piece, non_blocking=True)

    def _aside(self) -> AbstractContextManager[None]:
        return self._on_side_stream() if self._device.type == "cuda" else contextlib.nullcontext()

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        main, side = torch.cuda.current_stream(self._device), self._link.stream(self._device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            yield
        self._copy = side.record_event(), main

    def wait(self) -> None:
        """Orders the copy in flight before what follows here, and before any new use of the memory."""
        if self._copy is not None:
            (done, main), self._copy = self._copy, None
            for stream in {main, torch.cuda.current_stream(self._device)}:
                stream.wait_event(done)

    def reload(self) -> torch.Tensor:
        """The memory is the current stream's: the allocator would keep the side stream's in a pool of its own."""
        if self._reloaded is None:
            self._reloaded = torch.empty(self._lead + self._size, dtype=torch.uint8, device=self._device)
            with self._aside():
                for piece, host in zip(self._reloaded[self._lead :].split(_PIECE_BYTES), self._pieces, strict=True):
                    piece.copy_(host[: len(piece)], non_blocking=True)
        return self._reloaded

    def __del__(self) -> None:
        if self._copy is not None:
            done, main = self._copy
            main.wait_event(done)
        if self._is_retained:
            self._link.give_back(self._device, self._pieces)


class _Saved:
    """One tensor that autograd has saved. It is on the device, on the host, or both while it is being copied."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # A result refers to the node that holds this. A leaf must stay itself, since sharding swaps its data.
        self.tensor: torch.Tensor | None = tensor if tensor.is_leaf and tensor.requires_grad else tensor.detach()
        self.range: _Range | None = None
        self._version, self._shape, self._dtype = tensor._version, tensor.shape, tensor.dtype
        self._was_changed = False

    def bounds(self) -> tuple[int, int]:
        """In bytes of its storage."""
        assert self.tensor is not None
        self._strides, self._begin = self.tensor.stride(), int(self.tensor.storage_offset()) * self._dtype.itemsize
        return self._begin, self._begin + span(self._shape, self._strides) * self._dtype.itemsize

    def release(self) -> None:
        if self.tensor is not None and self.range is not None:
            self.range.wait()
            self._was_changed, self.tensor = self.tensor._version != self._version, None

    def restore(self) -> torch.Tensor:
        if self._was_changed or (self.tensor is not None and self.tensor._version != self._version):
            raise RuntimeError(  # PyTorch leaves this check to whoever has saved-tensor hooks.
                f"get_cpu_offload_context: a tensor of shape {list(self._shape)} was saved for backward, and then "
                "changed in place. Change a copy of it."
            )
        if self.tensor is not None:
            return self.tensor
        assert self.range is not None
        memory = self.range.reload()
        self.range.wait()
        offset = (self._begin - self.range.origin) // self._dtype.itemsize
        view = torch.empty(0, dtype=self._dtype, device=memory.device)
        return view.set_(memory.untyped_storage(), offset, self._shape, self._strides)


class _SavedQuantized:
    def __init__(self, tensor: QuantizedTensor, layer: "Layer") -> None:
        parts, self._hollow = tensor._codes.prepare_for_saving()
        self._parts = [layer.pack(part) for part in parts]
        self._kind, self._arguments = type(tensor), (tensor._quantizer, tensor.shape, tensor.dtype, tensor.device)

    def restore(self) -> torch.Tensor:
        (codes,) = restore_from_saved([self._hollow], [part.restore() for part in self._parts])
        return self._kind(codes, *self._arguments)


class Layer:
    """One forward pass of one layer. Autograd owns what it saved, so backward frees that as it goes."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._candidates: list[weakref.ref[_Saved]] = []
        self.has_started = False

    def pack(self, tensor: torch.Tensor) -> _Saved | _SavedQuantized:
        stays = _outlives_the_step(tensor)
        if isinstance(tensor, QuantizedTensor) and not stays:
            return _SavedQuantized(tensor, self)
        saved = _Saved(tensor)
        if not stays and _has_own_memory(tensor):
            self._candidates.append(weakref.ref(saved))
        return saved

    @staticmethod
    def unpack(saved: _Saved | _SavedQuantized) -> torch.Tensor:
        return saved.restore()

    def _living(self) -> list[_Saved]:
        return [saved for reference in self._candidates if (saved := reference()) is not None]

    def start_offload(self) -> None:
        self.has_started = True
        by_storage: dict[torch.UntypedStorage, list[_Saved]] = defaultdict(list)
        for saved in self._living():
            if saved.range is None and saved.tensor is not None:
                by_storage[saved.tensor.untyped_storage()].append(saved)
        for storage, views in by_storage.items():
            begins, ends = zip(*[saved.bounds() for saved in views], strict=True)
            begin, end = min(begins), max(ends)
            # A storage that is too short has been freed by its owner, which will fill it again.
            if end - begin >= _LEAST_BYTES and end <= storage.nbytes() and not hasattr(storage, _STAYS):
                moved = _Range(self._link, storage, begin, end)
                for saved in views:
                    saved.range = moved

    def release(self) -> None:
        for saved in self._living():
            saved.release()

    def start_reload(self) -> None:
        """Last saved, first needed."""
        for saved in reversed(self._living()):
            if saved.range is not None and saved.tensor is None:
                saved.range.reload()
