"""The modules behind a callable: stand-ins for their parameters, and the addresses that a graph holds of them."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree

from narrowgauge.torch._main_grad import ADDED_TO_MAIN_GRAD, main_grad_of
from narrowgauge.torch._weights import WeightsModule

Getter = Callable[[], torch.Tensor | None]


def modules_behind(function: Any) -> list[torch.nn.Module]:
    """A module itself, a method's, or those that a function names or has been given."""
    if isinstance(function, torch.nn.Module):
        return [function]
    if inspect.ismethod(function):
        return modules_behind(function.__self__)
    if isinstance(function, functools.partial):
        found = [modules_behind(function.func), function.args, function.keywords]
    elif inspect.isfunction(function):
        found = [*inspect.getclosurevars(function)[:2]]
    else:
        return []
    return [value for value in _pytree.tree_leaves(found) if isinstance(value, torch.nn.Module)]


class Parameters:
    """Warm-up and capture differentiate stand-ins, which share the parameters' memory and attributes.

    The parameters' own gradients and hooks then see nothing of them. Nor does their accumulator, which may belong to a
    stream that a capture cannot wait for.
    """

    def __init__(self, roots: list[torch.nn.Module]) -> None:
        whole = roots[0] if len(roots) == 1 else torch.nn.ModuleList(roots)
        self.modules = dict(whole.named_modules())
        self._places = []
        for prefix, module in self.modules.items():
            if isinstance(module, WeightsModule):
                module._quantize_materialized()
            held = module._parameters
            self._places += [(_join(prefix, name), held, name) for name in held if held[name] is not None]
        self.named = dict(whole.named_parameters())
        self._stand_ins = {id(p): torch.nn.Parameter(p.detach(), p.requires_grad) for p in self.named.values()}
        self._originals = {id(self._stand_ins[id(p)]): p for p in self.named.values()}
        self.trained = [self._stand_ins[id(p)] for p in self.named.values() if p.requires_grad]

    def original(self, stand_in: torch.Tensor) -> torch.Tensor:
        """Any other tensor is its own."""
        return self._originals.get(id(stand_in), stand_in)

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        originals = [held[name] for _, held, name in self._places]
        try:
            for (_, held, name), original in zip(self._places, originals, strict=True):
                held[name] = stand_in = self._stand_ins[id(original)]
                vars(stand_in).update(vars(original))
                if hasattr(original, ADDED_TO_MAIN_GRAD):
                    setattr(stand_in, ADDED_TO_MAIN_GRAD, False)
            yield
        finally:
            for (_, held, name), original in zip(self._places, originals, strict=True):
                held[name] = original

    def written_in_place(self) -> list[torch.Tensor]:
        """What a pass may change: buffers, tensors that are attributes, and `main_grad`."""
        found = [value for each in self.modules.values() for value in (*each._buffers.values(), *vars(each).values())]
        found += map(main_grad_of, self.named.values())
        return [value for value in found if type(value) is torch.Tensor and value.layout == torch.strided]

    def getters(self) -> dict[str, Getter]:
        """By name, each tensor of the modules whose address a graph may hold."""
        getters: dict[str, Getter] = {}
        for label, held, name in self._places:
            getters[label] = get = functools.partial(held.get, name)
            parameter: Any = held[name]
            for part in parameter._codes._tensors() if hasattr(parameter, "_codes") else ():
                getters[f"{label}.{part}"] = _then(get, _attribute(part))
            if main_grad_of(parameter) is not None:
                getters[f"{label}.main_grad"] = _then(get, main_grad_of)
        for prefix, module in self.modules.items():
            getters |= {_join(prefix, name): functools.partial(module._buffers.get, name) for name in module._buffers}
            if hasattr(module, name := "running_max_logit"):
                getters[_join(prefix, name)] = functools.partial(getattr, module, name)
            meta = getattr(module, "fp8_meta", {})
            for way in meta.keys() & {"scaling_fwd", "scaling_bwd"}:
                # A new history comes with every new scale.
                label = _join(prefix, f"fp8_meta[{way!r}].amax_history")
                getters[label] = _then(functools.partial(meta.get, way), _attribute("amax_history"))
        return getters


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _attribute(name: str) -> Callable[[Any], Any]:
    return lambda holder: getattr(holder, name, None)


def _then(get: Callable[[], Any], part: Callable[[Any], Any]) -> Getter:
    return lambda: part(get())


class Addresses:
    """Notices a tensor that is no longer where a graph reads or writes it, and a module that has other children."""

    def __init__(self, op: str, parameters: Parameters) -> None:
        getters = parameters.getters()
        self._op, self._names, self._getters = op, list(getters), list(getters.values())
        self._prefixes = list(parameters.modules)
        self._children = [module._modules for module in parameters.modules.values()]
        self._captured_children = [*map(dict, self._children)]
        self._tensors = [*map(operator.call, self._getters)]  # Kept, so that no other object gets one's id.
        self._captured = self._read()

    def check(self) -> None:
        if self._children != self._captured_children:
            raise RuntimeError(
                f"{self._op}: the module {self._changed_child()} has been replaced, added or removed since the graph "
                "was captured. Call reset() and capture again."
            )
        if (now := self._read()) != self._captured:
            name = next(
                name for name, *pair in zip(self._names, now, self._captured, strict=True) if operator.ne(*pair)
            )
            raise RuntimeError(
                f"{self._op}: {name} has been replaced, moved, frozen or unfrozen since the graph was captured. "
                "Change tensors in place, as copy_() does, or call reset() and capture again."
            )

    def _changed_child(self) -> str:
        return next(
            _join(prefix, name)
            for prefix, now, before in zip(self._prefixes, self._children, self._captured_children, strict=True)
            for name in now | before
            if now.get(name, now) is not before.get(name, before)
        )

    def _read(self) -> list[tuple[int, int, bool] | None]:
        tensors = map(operator.call, self._getters)
        return [None if x is None else (x.requires_grad and id(x), x.data_ptr(), x.requires_grad) for x in tensors]
