"""A function of tensors that is run again and again: by a CUDA graph, or on the CPU by calling it."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

import torch

from narrowgauge.torch import _call
from narrowgauge.torch._plans import Plan
from narrowgauge.torch.graphs import _memory
from narrowgauge.torch.graphs._schedule import OP

Tensors = Sequence[torch.Tensor]
Function = Callable[[Tensors], Sequence[torch.Tensor | None]]


class Stage(Protocol):
    def __call__(self, tensors: Tensors) -> list[Any]:
        """The function's results for these inputs, which it does not change."""

    def recall(self) -> None:
        """The memory of the last results is about to be overwritten."""


class Host:
    """Makes stages on the CPU, which has no graphs."""

    def __init__(self, device: torch.device, pool: Any) -> None:
        self.device = device
        self.timeline = _memory.Timeline.of(pool)

    def preparing(self) -> contextlib.AbstractContextManager[None]:
        """The context for warming up and for making stages."""
        return contextlib.nullcontext()

    def release_cached_memory(self) -> None:
        pass

    def stage(self, function: Function, layouts: Tensors, lends: bool) -> Stage:
        return _Rerun(function, layouts, self.device)


class _Rerun:
    def __init__(self, function: Function, layouts: Tensors, device: torch.device) -> None:
        self._function, self._layouts, self._device = function, layouts, device

    def __call__(self, tensors: Tensors) -> list[Any]:
        with torch.inference_mode(False):
            pairs = zip(self._layouts, tensors, strict=True)
            results = self._function([_memory.allocate(like, self._device).copy_(x.detach()) for like, x in pairs])
            return [None if tensor is None else _memory.Result(tensor, True).take() for tensor in results]

    def recall(self) -> None:
        pass


class Cuda(Host):
    """Captures stages into one pool."""

    _failed: ClassVar[
        list[torch.cuda.CUDAGraph]
    ] = []  # PyTorch's allocator of pinned memory goes on referring to them.

    def __init__(self, device: torch.device, pool: Any, generators: list[torch.Generator]) -> None:
        if (allocator := torch.cuda.get_allocator_backend()) != "native":
            raise NotImplementedError(
                f"{OP}: PyTorch's allocator is {allocator}, whose graphs have no memory between replays. "
                "Take the backend out of PYTORCH_CUDA_ALLOC_CONF."
            )
        _Captured.abandoned.clear()
        self._pool = torch.cuda.graph_pool_handle() if pool is None else pool
        self._generators = generators  # Besides the default one.
        super().__init__(device, self._pool)

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            torch.cuda.synchronize()
            try:
                with torch.cuda.stream(_side_stream(self.device)):
                    yield
            finally:
                torch.cuda.synchronize()

    def release_cached_memory(self) -> None:
        """The pool cannot use what the warm-up has freed, and nothing can be released during a capture."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def stage(self, function: Function, layouts: Tensors, lends: bool) -> Stage:
        plans: list[Plan] = []
        _call.observers.append(plans.append)
        try:
            with self._capturing() as graph:
                inputs = [_memory.allocate(layout, self.device) for layout in layouts]
                written = function(inputs)
        finally:
            _call.observers.remove(plans.append)
        results = [None if tensor is None else _memory.Result(tensor, lends) for tensor in written]
        return _Captured(graph, [*map(_memory.borrow, inputs)], results, plans)

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Unlike `torch.cuda.graph`, it leaves PyTorch in working order when a capture fails."""
        with _without_collection():
            graph = self._begin(self._pool)
            try:
                yield graph
            except BaseException:
                with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # It may be empty.
                    self._end(graph)
                raise
            self._end(graph)

    def _begin(self, pool: Any) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        for generator in self._generators:
            graph.register_generator_state(generator)
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # Other threads may go on loading data.
        return graph

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA has given the capture up, and PyTorch's allocator and generators do not know.
            self._failed.append(graph)
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.device.index, self._pool)
                torch._C._cuda_releasePool(self.device.index, self._pool)
            with warnings.catch_warnings(action="ignore"):
                self._begin(None).capture_end()
            raise


class _Captured:
    """Its inputs lie in the pool too, so they take memory only for as long as the function needs them."""

    abandoned: ClassVar[list[torch.cuda.CUDAGraph]] = []

    def __init__(
        self, graph: torch.cuda.CUDAGraph, inputs: Tensors, results: list[_memory.Result | None], plans: list[Plan]
    ) -> None:
        self._graph, self._inputs, self._results = graph, inputs, results
        self._plans = plans  # They own what cuDNN's launches refer to.

    def __call__(self, tensors: Tensors) -> list[Any]:
        for static, tensor in zip(self._inputs, tensors, strict=True):
            static.copy_(tensor.detach())
        self._graph.replay()
        return [result and result.take() for result in self._results]

    def recall(self) -> None:
        for result in filter(None, self._results):
            result.recall()

    def __del__(self, is_capturing: Callable[[], bool] = torch.cuda.is_current_stream_capturing) -> None:
        """A graphed module is in a cycle, so it may be collected in a caller's capture, which freeing it would end."""
        if is_capturing():
            self.abandoned.append(self._graph)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Graphs share memory only if they were captured on one stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Collecting another graph would end the capture."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


def for_device(device: torch.device, pool: Any, generators: list[torch.Generator]) -> Host:
    return Cuda(device, pool, generators) if device.type == "cuda" else Host(device, pool)
