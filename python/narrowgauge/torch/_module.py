"""The base of every module: parameters, placement, and whether a parent may fuse it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch.nn.modules import module as torch_module
from torch.utils._device import DeviceContext

from narrowgauge import _arguments, _native
from narrowgauge.torch._compiler import is_dynamo_compiling
from narrowgauge.torch._data_parallel.layouts import refuse_as_copies, split_modules
from narrowgauge.torch._data_parallel.swapping import Swapping
from narrowgauge.torch._loading import CheckedLoading
from narrowgauge.torch._sharding import Parallelism, read_parallelism, replica_marks

Device = torch.device | str | int | None
Initializer = Callable[[torch.Tensor], object]

_Kind = TypeVar("_Kind", bound=type)

DTYPES = torch.float32, torch.float16, torch.bfloat16


def resolve_device(device: Device) -> torch.device:
    """None is PyTorch's default device if one is set, and otherwise the GPU where there is one."""
    if device is not None:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    chosen = any(isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack())
    return torch.device("cuda") if torch.cuda.is_available() and not chosen else torch.get_default_device()


def check_warm_up_shape(op: str, seq_length: int | None, micro_batch_size: int | None) -> None:
    """Transformer Engine compiles for this shape in advance. No kernel of ours is compiled for a shape."""
    for name, value in (("seq_length", seq_length), ("micro_batch_size", micro_batch_size)):
        if value is not None:
            _arguments.count(op, name, value)


def is_fusable(child: torch.nn.Module, expected: type[torch.nn.Module]) -> bool:
    """Whether a parent may do this child's work in its own pass: nothing has replaced, wrapped or hooked it."""
    kind = type(child)
    return (
        kind is expected or (kind is getattr(kind, "_fusing_class", None) and isinstance(child, expected))
    ) and not (
        child._forward_pre_hooks
        or child._forward_hooks
        or child._backward_pre_hooks
        or child._backward_hooks
        or "forward" in child.__dict__
        or torch_module._has_any_global_hook()
    )


def initialize_weight(weight: torch.Tensor) -> None:
    torch.nn.init.normal_(weight, std=0.023)


def _outdating(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def changed(*args: Any, **kwargs: Any) -> Any:
        _native.outdate_descriptions()
        return method(*args, **kwargs)

    return changed


class WatchedDict(dict[str, Any]):
    """A dictionary whose entries passes are described from."""

    __setitem__ = _outdating(dict.__setitem__)
    __delitem__ = _outdating(dict.__delitem__)
    __ior__ = _outdating(dict.__ior__)
    clear = _outdating(dict.clear)
    pop = _outdating(dict.pop)
    popitem = _outdating(dict.popitem)
    setdefault = _outdating(dict.setdefault)
    update = _outdating(dict.update)


class WatchedModule(CheckedLoading):
    """A module whose attributes passes are described from.

    A parent does not fuse a subclass of its usual child, unless that is declared with `fuses=True`, which promises that
    it has the same `forward`. `_child_classes` are the subclasses that a module builds in place of its usual children.
    """

    _parallelism = Parallelism()
    _fusing_class: ClassVar[type | None] = None
    _child_classes: ClassVar[tuple[type, ...]] = ()

    def __init_subclass__(cls, fuses: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        if fuses:
            cls._fusing_class = cls

    def _child_class(self, usual: _Kind) -> _Kind:
        return next((kind for kind in self._child_classes if issubclass(kind, usual)), usual)  # type: ignore[return-value]

    def __setattr__(self, name: str, value: Any) -> None:
        # A hook may compute a weight within a graph. Any other change there is a graph break.
        is_computed = (
            is_dynamo_compiling() and type(value) is torch.Tensor and name in getattr(self, "_initializers", ())
        )
        if not is_computed and (name not in vars(self) or vars(self)[name] is not value):
            _native.outdate_descriptions()
        super().__setattr__(name, value)

    __delattr__ = _outdating(torch.nn.Module.__delattr__)
    register_parameter = _outdating(torch.nn.Module.register_parameter)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Gives this module and those inside it the group that `tp_size` has promised."""
        op = getattr(self, "_op", type(self).__name__)
        for module in self.modules():
            if isinstance(module, WatchedModule) and "_parallelism" in vars(module):
                module._parallelism = module._parallelism.with_group(op, tp_group)

    def _share_among_ranks(self, op: str, options: Mapping[str, Any]) -> Parallelism:
        """Reads the tensor-parallel options among a constructor's arguments."""
        self._parallelism = parallelism = read_parallelism(op, options)
        self.tp_size, self.sequence_parallel = parallelism.size, parallelism.sequence
        return parallelism

    @property
    def tp_group(self) -> Any:
        return self._parallelism.group

    @tp_group.setter
    def tp_group(self, group: Any) -> None:
        """Subclasses also assign it before they are initialized, and where they communicate by themselves."""
        if self._parallelism.size > 1:
            self.set_tensor_parallel_group(group)
        else:
            vars(self)["_parallelism"] = self._parallelism._replace(group=group)


class Module(Swapping, WatchedModule):
    """A module that can make its parameters again."""

    def __init__(self, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self._op = next(kind.__name__ for kind in type(self).__mro__ if kind.__module__.startswith("narrowgauge."))
        self._initializers: dict[str, Initializer] = {}
        self._marks: dict[str, dict[str, Any]] = {}  # By parameter: attributes that say how ranks share it.
        self._initial_device = resolve_device(device)
        self._initial_dtype = dtype or torch.get_default_dtype()
        _arguments.choose(self._op, "params_dtype", self._initial_dtype, DTYPES)

    def _add_parameter(self, name: str, shape: tuple[int, ...], initializer: Initializer | None) -> None:
        empty = torch.empty(shape, dtype=self._initial_dtype, device=self._initial_device)
        self.register_parameter(name, torch.nn.Parameter(empty))
        self._initializers[name] = initializer or initialize_weight
        if not empty.is_meta:
            self._initialize(name)

    def _mark(self, name: str, marks: dict[str, Any]) -> None:
        if (parameter := self._parameters.get(name)) is not None:
            self._marks[name] = marks
            vars(parameter).update(marks)
            if self._parallelism.size > 1:
                split_modules.add(self)

    def _begin_sharding(self, name: str, whole: torch.Tensor) -> None:
        shard: Any = self._parameters[name]
        if self._parallelism.size > 1 and shard.shape == whole.shape:  # A larger one knows of the other shards.
            refuse_as_copies(self._op, self, name, shard.device_mesh.mesh.flatten().tolist(), "fully_shard's mesh")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._parallelism.size > 1:
            split_modules.add(self)

    def _add_bias(self, name: str, size: int, present: bool) -> None:
        """A bias that is not present is an empty tensor, outside the state dict."""
        if present:
            self._add_parameter(name, (size,), torch.nn.init.zeros_)
        else:
            setattr(self, name, torch.empty(0, dtype=self._initial_dtype, device=self._initial_device))

    def _add_norm_parameters(self, prefix: str, shape: tuple[int, ...], zero_centered: bool, rms: bool) -> None:
        self._add_parameter(f"{prefix}weight", shape, torch.nn.init.zeros_ if zero_centered else torch.nn.init.ones_)
        if rms:
            self.register_parameter(f"{prefix}bias", None)
        else:
            self._add_parameter(f"{prefix}bias", shape, torch.nn.init.zeros_)

    def _mark_norm_parameters(self, prefix: str, is_partial: bool) -> None:
        for name in ("weight", "bias"):
            self._mark(prefix + name, replica_marks(is_partial))

    @torch.no_grad()
    def _initialize(self, name: str) -> None:
        self._initializers[name](getattr(self, name))

    def reset_parameters(self) -> None:
        """Initializes this module's own parameters. Any on the meta device move to the default one."""
        for name in self._initializers:
            parameter = getattr(self, name)
            if parameter.is_meta:
                real = torch.nn.Parameter(
                    torch.empty_like(parameter, device=resolve_device(None)), parameter.requires_grad
                )
                real.__dict__.update(parameter.__dict__)
                with self._renewing():
                    setattr(self, name, real)
            self._mark(name, self._marks.get(name, {}))  # `to_empty` drops them.
            self._initialize(name)
