"""What `make_graphed_callables` returns, or makes a module's `forward`."""

import warnings
from typing import Any

import torch

from narrowgauge.torch import _inspection, _recorder, _regions
from narrowgauge.torch._compiler import is_tracing, not_compiled
from narrowgauge.torch._products import ProductModule
from narrowgauge.torch.graphs import _microbatch
from narrowgauge.torch.graphs._replay import Replay
from narrowgauge.torch.graphs._sample import Subject
from narrowgauge.torch.graphs._signature import MICROBATCH


class Graphed:
    """Replays a callable's graphs.

    It calls the callable itself after `reset()`, after `train()` or `eval()` has changed the mode of any module in it,
    and in an export. So it does inside a checkpoint, under a debugger and in an outer capture, with a replay's results.
    """

    def __init__(self, subject: Subject, modules: list[torch.nn.Module], replay: Replay) -> None:
        self._function, self._takes_microbatch = subject.function, MICROBATCH in subject.defaults
        self._modules, self._members = modules, [member for module in modules for member in module.modules()]
        self._training = [member.training for member in self._members]
        self._caches_weights = subject.caches is not None
        self._on_gpu = subject.device.type == "cuda"
        self._replay: Replay | None = replay
        self._displaced: dict[str, Any] | None = None  # The attributes that it has taken from its module.

    @not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        replay = self._current_replay()
        if replay and not self._is_watched(replay):
            return replay(args, kwargs)
        is_first = kwargs.get(MICROBATCH) if self._takes_microbatch else kwargs.pop(MICROBATCH, None)
        if replay:
            with replay.in_its_mode(), _microbatch.imposed(is_first, self._caches_weights):
                return self._function(*args, **kwargs)
        with _microbatch.imposed(None if self._takes_microbatch or is_tracing() else is_first, self._caches_weights):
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
        """None if the callable no longer does what was captured, or is being exported."""
        if is_tracing() or [module.training for module in self._members] != self._training:
            return None
        return self._replay

    def _is_watched(self, replay: Replay) -> bool:
        """Whether something around the call has to see its passes: an outer capture, a debugger or a checkpoint."""
        in_outer_graph = _recorder.current.recorder or (self._on_gpu and torch.cuda.is_current_stream_capturing())
        if in_outer_graph or _inspection.debuggers:
            return True
        place = _regions.find()
        if place is None or not (place.first_runs or place.repeated):
            return False
        warnings.warn(
            f"{replay.op}: it is called inside a checkpoint, which can free none of a graph's memory, so it runs "
            "eagerly. Put the checkpoint inside the callable.",
            stacklevel=3,
        )
        return True

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other parameters, so it has no graphs."""
        return {**vars(self), "_replay": None}


_ATTRIBUTES = "forward", "backward_dw", "reset"
