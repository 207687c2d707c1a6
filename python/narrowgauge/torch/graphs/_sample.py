"""A callable on one sample's arguments, as the two functions of tensors that become its graphs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils import _pytree

from narrowgauge.torch import _autocast
from narrowgauge.torch._main_grad import ADDED_TO_MAIN_GRAD
from narrowgauge.torch.graphs import _memory
from narrowgauge.torch.graphs._caches import WeightCache
from narrowgauge.torch.graphs._effects import CacheKey, Effects, Snapshot
from narrowgauge.torch.graphs._parameters import Parameters
from narrowgauge.torch.graphs._randomness import RefusingRedraws
from narrowgauge.torch.graphs._schedule import OP
from narrowgauge.torch.graphs._signature import Signature
from narrowgauge.torch.graphs._stages import Tensors


@dataclass(frozen=True)
class Subject:
    """A callable, and the conditions that it is captured under."""

    name: str
    function: Callable[..., Any]
    defaults: Mapping[str, Any]
    parameters: Parameters
    autocast: _autocast.autocast
    caches: dict[CacheKey, WeightCache] | None
    device: torch.device
    dtype: torch.dtype | None  # That of PyTorch's autocast.
    differentiable: bool
    allow_unused_input: bool
    retains_graph: bool

    def converting(self) -> torch.autocast:
        """PyTorch's autocast. A cached conversion of a weight would be left out of the graph."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None, cache_enabled=False)


class Sample:
    """The warm-up finds out what the attributes say."""

    def __init__(self, subject: Subject, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.subject, self.op = subject, f"Graphed {subject.name}"
        self.signature = Signature(self.op, subject.defaults, args, kwargs)
        self.effects = Effects(subject.autocast._mode, subject.caches)
        self.input_layouts: list[torch.Tensor] = []
        self.gradient_layouts: list[torch.Tensor] = []  # Of the outputs that have one.
        self.has_gradient: list[bool] = []  # For each output that is a tensor.
        self.changed_inputs: list[int] = []  # Their new values follow the outputs.
        self.used: list[torch.Tensor] = []  # The stand-ins that the outputs depend on.
        self.flagged: list[torch.Tensor] = []  # Those whose gradient Megatron is told to find in main_grad.
        self._returned: tuple[list[Any], Any] = [], None  # The leaves and the tree, with `_TENSOR` for each tensor.
        self._inputs: list[torch.Tensor] = []
        self._edges: list[GradientEdge] = []

    def returned(self, outputs: Tensors) -> Any:
        """What the callable returns, with these as its tensors."""
        (leaves, tree), given = self._returned, iter(outputs)
        return _pytree.tree_unflatten([next(given) if leaf is _TENSOR else leaf for leaf in leaves], tree)

    def forward(self, tensors: Tensors) -> list[torch.Tensor]:
        subject = self.subject
        wanted = [subject.differentiable and each.requires_grad for each in self.signature.tensors]
        inputs = [tensor.detach().requires_grad_(wants) for tensor, wants in zip(tensors, wanted, strict=True)]
        versions = [tensor._version for tensor in inputs]
        args, kwargs = self.signature.with_tensors(inputs)
        with self._running(), torch.set_grad_enabled(subject.differentiable), subject.converting(), subject.autocast:
            leaves, tree = _pytree.tree_flatten(subject.function(*args, **kwargs))
            outputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
            self.has_gradient = [subject.differentiable and output.requires_grad for output in outputs]
            differentiated = [output for output, has in zip(outputs, self.has_gradient, strict=True) if has]
            self._edges = [*map(get_gradient_edge, differentiated)]
        self._check_changes(inputs)
        self._returned = [_TENSOR if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves], tree
        self._inputs = [tensor for tensor in inputs if tensor.requires_grad]
        self.gradient_layouts = [*map(_memory.layout_of, differentiated)]
        self.changed_inputs = [index for index, tensor in enumerate(inputs) if tensor._version != versions[index]]
        return [tensor.detach() for tensor in (*outputs, *[inputs[index] for index in self.changed_inputs])]

    def backward(self, upstream: Tensors) -> list[torch.Tensor | None]:
        """The gradients of the inputs that have one, and then of `used`."""
        subject, inputs, edges = self.subject, self._inputs, self._edges
        if not subject.retains_graph:
            self.forget()
        trained = subject.parameters.trained
        try:
            # On this thread, which has the recorder and is the one that captures.
            with self._running(), torch.autograd.set_multithreading_enabled(False):
                with torch.autocast(subject.device.type, enabled=False):
                    torch.autograd.backward(edges, upstream, retain_graph=subject.retains_graph)
                self.flagged = [leaf for leaf in trained if getattr(leaf, ADDED_TO_MAIN_GRAD, False)]
            # A reentrant checkpoint hides its parameters from the search of the autograd graph.
            used = {id(leaf) for leaf in self.used}
            self.used = [leaf for leaf in trained if id(leaf) in used or leaf.grad is not None]
            unread = {id(leaf) for leaf in self.flagged if not getattr(leaf, "zero_out_wgrad", False)}
            leaves = *inputs, *self.used
            return [None if leaf.grad is None or id(leaf) in unread else leaf.grad.detach() for leaf in leaves]
        finally:
            for leaf in (*inputs, *trained):
                leaf.grad = None

    def forget(self) -> None:
        """Frees what the last forward pass has saved."""
        self._inputs, self._edges = [], []

    def warm_up(self, tensors: Tensors, passes: int, snapshot: Snapshot) -> None:
        """Plans every pass and compiles its kernels, which a capture cannot always do."""
        device = self.subject.device
        self.input_layouts = [*map(_memory.layout_of, tensors)]
        self.effects.snapshot = snapshot
        try:
            for index in range(passes):
                pairs = zip(self.input_layouts, tensors, strict=True)
                self.forward([_memory.allocate(layout, device).copy_(x.detach()) for layout, x in pairs])
                if self._edges:
                    self._find_parameters()
                    upstream = [torch.ones_like(layout, device=device) for layout in self.gradient_layouts]
                    with contextlib.nullcontext() if index else RefusingRedraws(self.subject.name):
                        self._check_inputs_are_used(self.backward(upstream))
        finally:
            self.forget()
            self.effects.snapshot, self.effects.owed = None, []

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with self.subject.parameters.standing_in(), self.effects.recording():
            yield

    def _find_parameters(self) -> None:
        reached = {id(leaf): leaf for leaf in _leaves(self._edges)} | self.effects.weights
        self.used = [leaf for leaf in self.subject.parameters.trained if id(leaf) in reached]
        for leaf in (*self.used, *self._inputs):
            reached.pop(id(leaf), None)
        for stranger in reached.values():
            raise ValueError(
                f"{OP}: {self.subject.name} reads a tensor of shape {list(stranger.shape)} that requires a gradient, "
                "but is neither an argument nor one of its parameters. Pass it as an argument, or graph a "
                "torch.nn.Module that holds it."
            )

    def _check_changes(self, inputs: Tensors) -> None:
        for name, tensor in zip(self.signature.names, inputs, strict=True):
            if not tensor.is_leaf:
                raise NotImplementedError(
                    f"{OP}: {self.subject.name} writes values that require a gradient into {name}, but a graph copies "
                    "back only the values. Return them, or detach them."
                )

    def _check_inputs_are_used(self, gradients: list[torch.Tensor | None]) -> None:
        signature = self.signature
        names = [name for name, each in zip(signature.names, signature.tensors, strict=True) if each.requires_grad]
        for name, gradient in zip(names, gradients, strict=False):
            if gradient is None and not self.subject.allow_unused_input:
                raise ValueError(
                    f"{OP}: the sample for {name} requires a gradient, but no output of {self.subject.name} depends on "
                    "it. Detach it, or pass allow_unused_input=True."
                )


_TENSOR = object()


def _leaves(edges: Sequence[GradientEdge]) -> list[torch.Tensor]:
    waiting: list[Any] = [edge.node for edge in edges]
    seen = set(waiting)
    while waiting:
        found = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
        seen |= found
        waiting += found
    return [node.variable for node in seen if hasattr(node, "variable")]
