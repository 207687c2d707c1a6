"""What `make_graphed_callables` returns, or makes a module's `forward`."""

import warnings
from typing import Any

import torch

from narrowgauge.torch import _inspection, _recorder, _regions
from narrowgauge.torch._compiler import is_tracing, not_compiled
from narrowgauge.torch._products import ProductModule
from narrowgauge.torch.graphs._replay import Replay
from narrowgauge.torch.graphs._sample import Subject
from narrowgauge.torch.graphs._signature import MICROBATCH


class Graphed:
    """Replays a callable's graphs.

    It calls the callable itself after `reset()`, after `train()` or `eval()` has changed the mode of one of its
    `modules`, inside a checkpoint, under a debugger, and while an outer graph is being captured or exported.
    """

    def __init__(self, subject: Subject, modules: list[torch.nn.Module], replay: Replay) -> None:
        self._function, self._takes_microbatch = subject.function, MICROBATCH in subject.defaults
        self._modules, self._training = modules, [module.training for module in modules]
        self._on_gpu = subject.device.type == "cuda"
        self._replay: Replay | None = replay
        self._displaced: dict[str, Any] | None = None  # The attributes that it has taken from its module.

    @not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if replay := self._current_replay():
            place = _regions.find()
            if place is None or not (place.first_runs or place.repeated):
                return replay(args, kwargs)
            warnings.warn(
                f"{replay.op}: it is called inside a checkpoint, which can free none of a graph's memory, so it runs "
                "eagerly. Put the checkpoint inside the callable.",
                stacklevel=2,
            )
        if not self._takes_microbatch:
            kwargs.pop(MICROBATCH, None)
        return self._function(*args, **kwargs)

    @not_compiled
    def backward_dw(self) -> None:
        """Computes the weight gradients that `delay_wgrad_compute` put off in the oldest backward pass."""
        if self._replay is not None and self._replay.owes_gradients():
            return self._replay.backward_dw()
        for module in torch.nn.ModuleList(self._modules).modules():
            if isinstance(module, ProductModule):
                ProductModule.backward_dw(module)

    def reset(self) -> None:
        """Frees the graphs, and gives a module its own `forward` back."""
        if self._replay is not None:
            self._replay.reset()
            self._replay = None
        if self._displaced is not None:
            attributes = vars(self._modules[0])
            for name in _ATTRIBUTES:
                attributes.pop(name, None)
            attributes.update(self._displaced)
            self._displaced = None

    def install(self) -> torch.nn.Module:
        """Becomes the `forward` of its one module, which is returned."""
        (module,) = self._modules
        attributes = vars(module)
        self._displaced = {name: attributes[name] for name in _ATTRIBUTES if name in attributes}
        attributes.update(forward=self.__call__, backward_dw=self.backward_dw, reset=self.reset)
        return module

    def _current_replay(self) -> Replay | None:
        in_outer_graph = _recorder.current.recorder or (self._on_gpu and torch.cuda.is_current_stream_capturing())
        if in_outer_graph or is_tracing() or _inspection.debuggers:
            return None
        return self._replay if [module.training for module in self._modules] == self._training else None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other parameters, so it has no graphs."""
        return {**vars(self), "_replay": None}


_ATTRIBUTES = "forward", "backward_dw", "reset"
