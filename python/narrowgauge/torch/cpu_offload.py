"""Moves what layers save for backward to the host, and back in time, while other layers compute."""

import contextlib
import functools
import warnings
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree

from narrowgauge import _arguments
from narrowgauge.torch import _offloaded, _regions
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._offloaded import Layer, Link
from narrowgauge.torch.tensor import QuantizedTensorStorage

__all__ = ["ManualOffloadSynchronizer", "get_cpu_offload_context", "is_cpu_offload_enabled", "mark_not_offload"]

_OP = "get_cpu_offload_context"


def is_cpu_offload_enabled() -> bool:
    """Whether this thread is inside an enabled offload context."""
    return _offloaded.current.layer is not None


def mark_not_offload(*tensors: torch.Tensor | QuantizedTensorStorage | None) -> None:
    """Keeps these, and all that share their memory, on the device. Parameters and cached weights need no mark."""
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor | QuantizedTensorStorage | None):
            raise TypeError(f"mark_not_offload: an argument is of type {type(tensor).__name__}. Pass tensors.")
    _offloaded.keep_on_device(*tensors)


class _Context(contextlib.ContextDecorator):
    """Each entry is the next of `model_layers` layers, and after the last comes the first of another forward pass."""

    def __init__(self, model_layers: int, link: Link) -> None:
        self._model_layers, self._link = model_layers, link
        self._next = 0
        self._layers: dict[int, Layer] = {}

    @property
    def inside_context(self) -> bool:
        """Whether this thread is running one of its layers."""
        return any(layer is _offloaded.current.layer for layer in self._layers.values())

    def _before_forward(self, index: int) -> None:
        pass

    def _after_forward(self, index: int) -> None:
        pass

    @not_compiled
    def __enter__(self) -> Self:
        if is_cpu_offload_enabled():
            raise RuntimeError(f"{_OP}: its context is entered inside another. Enter it once around each layer.")
        if (place := _regions.find()) and (place.first_runs or place.repeated):
            raise RuntimeError(
                f"{_OP}: its context is entered inside a checkpointed function, which saves nothing to offload. "
                "Enter it around the call of checkpoint."
            )
        self._before_forward(self._next)
        self._layers[self._next] = _offloaded.current.layer = layer = Layer(self._link)
        self._hooks = torch.autograd.graph.saved_tensors_hooks(layer.pack, layer.unpack)
        self._hooks.__enter__()
        return self

    @not_compiled
    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._hooks.__exit__()
        _offloaded.current.layer = None
        index, self._next = self._next, 0 if error else (self._next + 1) % self._model_layers
        if error is None:
            self._after_forward(index)

    @not_compiled
    def synchronize(self, output: Any) -> Any:
        if is_cpu_offload_enabled():
            raise RuntimeError(f"{_OP}: its function is called inside its context. Call it on the output, afterwards.")
        return output


class _Scheduled(_Context):
    """The first `offloaded` layers go, each as late as leaves only `model_layers - offloaded` on the device."""

    def __init__(self, offloaded: int, model_layers: int, reloads_early: bool, link: Link) -> None:
        super().__init__(model_layers, link)
        self._offloaded, self._resident = offloaded, model_layers - offloaded
        self._reload_distance = self._resident - 1 + reloads_early
        self._last = 0

    def _before_forward(self, index: int) -> None:
        if index == 0:
            self._layers = {}  # The last pass's stay with its graph, whose backward may be still to come.
        if leaving := self._layers.get(index - self._resident):
            leaving.release()

    def _after_forward(self, index: int) -> None:
        self._last = index
        if index < self._offloaded:
            self._layers[index].start_offload()

    @not_compiled
    def synchronize(self, output: Any) -> Any:
        hook = functools.partial(self._before_backward, self._layers, self._last)
        for leaf in pytree.tree_leaves(super().synchronize(output)):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                leaf.grad_fn.register_prehook(hook)
        return output

    def _before_backward(self, layers: dict[int, Layer], index: int, _: object) -> None:
        self._next = 0  # Even if a forward pass was cut short.
        for earlier in range(index, index - self._reload_distance - 1, -1):
            if earlier in layers:
                layers[earlier].start_reload()


class ManualOffloadSynchronizer:
    """Says when each layer's saved tensors move. `layer_id` counts the context's entries, modulo `model_layers`."""

    def __init__(self, context: _Context) -> None:
        self._context = context

    def start_offload_layer(self, layer_id: int) -> None:
        """Starts the copies to the host, on the offload stream, after the work that is queued on the current one."""
        self._layer("start_offload_layer", layer_id, False).start_offload()

    def release_activation_forward_gpu_memory(self, layer_id: int) -> None:
        """Makes the current stream wait for those copies, and frees the device's."""
        self._layer("release_activation_forward_gpu_memory", layer_id, True).release()

    def start_reload_layer(self, layer_id: int) -> None:
        """Starts the copies back. Backward waits for each where it needs it, and starts any that were left out."""
        self._layer("start_reload_layer", layer_id, True).start_reload()

    def _layer(self, op: str, layer_id: int, has_started: bool) -> Layer:
        layers = self._context._layers
        if layer_id not in layers:
            raise ValueError(f"{op}: layer_id is {layer_id!r}, but the layers that have run are {list(layers)}.")
        if has_started and not layers[layer_id].has_started:
            raise RuntimeError(f"{op}: layer_id is {layer_id}, which is not offloaded. Call start_offload_layer first.")
        return layers[layer_id]


def _unchanged(output: Any) -> Any:
    return output


def get_cpu_offload_context(
    enabled: bool = False,
    num_layers: int | None = 1,
    model_layers: int = 1,
    offload_activations: bool = True,
    offload_weights: bool = False,
    double_buffering: bool = False,
    manual_synchronization: bool = False,
    retain_pinned_cpu_buffers: bool = False,
    offload_stream: torch.cuda.Stream | None = None,
) -> tuple[Any, ...]:
    """Returns a context to run each of `model_layers` layers in, and a function to pass each one's output through.

    What the first `num_layers` save for backward waits on the host. `double_buffering` brings each back one layer
    sooner. With `manual_synchronization` nothing moves unless a third result, a `ManualOffloadSynchronizer`, says so.
    `retain_pinned_cpu_buffers` keeps the host's buffers for the next step, and not PyTorch's cache of them.
    """
    if enabled and not (offload_activations or offload_weights):
        raise ValueError(f"{_OP}: offload_activations is False, so there is nothing to offload. Pass enabled=False.")
    if enabled and offload_weights:
        message = f"{_OP}: offload_weights is True, but weights stay on the device, as in Transformer Engine 2.11."
        warnings.warn(message, FutureWarning, stacklevel=2)
    if not (enabled and offload_activations):
        return (contextlib.nullcontext(), _unchanged, None)[: 3 if manual_synchronization else 2]

    model_layers = _arguments.count(_OP, "model_layers", model_layers, least=1)
    if not isinstance(offload_stream, torch.cuda.Stream | None):
        raise TypeError(f"{_OP}: offload_stream is {offload_stream!r}. Pass a torch.cuda.Stream or None.")
    link = Link(offload_stream, bool(retain_pinned_cpu_buffers))
    if manual_synchronization:
        context = _Context(model_layers, link)
        return context, context.synchronize, ManualOffloadSynchronizer(context)
    offloaded = _arguments.count(_OP, "num_layers", num_layers)
    if offloaded >= model_layers:
        raise ValueError(
            f"{_OP}: num_layers is {offloaded} and model_layers is {model_layers}, but backward needs the last layer "
            f"at once. Pass at most {model_layers - 1}, or manual_synchronization=True."
        )
    context = _Scheduled(offloaded, model_layers, bool(double_buffering), link)
    return context, context.synchronize
