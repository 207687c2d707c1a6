"""A differentiable pass and its autograd node."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack, is_grad_enabled
from torch.autograd import forward_ad

from narrowgauge import _arguments, _specs
from narrowgauge.torch._compiler import is_dynamo_compiling, not_compiled, only_inlined, runs_on_fakes
from narrowgauge.torch._plans import Description, Plan, Slots, plain

_DTYPE_NAMES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}

# Takes the forward plan, what it kept, and the incoming gradients; returns the outgoing ones.
Backward = Callable[[Plan, Slots, Slots], list[torch.Tensor | None]]

# Each is shown the plan of every forward pass that runs.
observers: list[Callable[[Plan], None]] = []


def autocast_dtype(x: torch.Tensor) -> str | None:
    """That of PyTorch's autocast, if it is on for the device of `x`."""
    kind = "cuda" if x.is_cuda else "cpu"
    return _DTYPE_NAMES[torch.get_autocast_dtype(kind)] if torch.is_autocast_enabled(kind) else None


def allows_tf32(dtype: torch.dtype, autocast: str | None) -> bool:
    """Whether products of such operands may round them, under that dtype of PyTorch's autocast."""
    return autocast is None and dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def goes_into_graph(op: str) -> bool:
    """Whether a pass is being compiled or exported.

    Other transforms are refused. They follow only PyTorch's own operators, and would silently leave a native pass out.
    """
    if not (forward_ad._current_level >= 0 or _are_functorch_transforms_active()):
        if is_dynamo_compiling():
            return True
        if not (_is_tracing() or _len_torch_dispatch_stack()):
            return False
        if runs_on_fakes():
            return True
        if not (_is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)):
            return False
    raise NotImplementedError(
        f"{op}: it cannot run under tracing, torch.func or forward-mode differentiation. Call it outside them."
    )


def refuse_transforms(op: str) -> None:
    """For work that no graph can hold either."""
    if goes_into_graph(op):
        raise NotImplementedError(f"{op}: it cannot be compiled or exported. Call it outside the graph.")


class RandomStates:
    """Each look-up draws a key from PyTorch's generator, on the device, so that a seed repeats a run."""

    def __getitem__(self, device: torch.device) -> torch.Tensor:
        return torch.randint(1 << 62, (2,), dtype=torch.int64, device=device)


def add_random_state(description: Description, device: torch.device) -> _specs.Slot:
    return description.add_held("the random state", RandomStates(), device)


class ForwardDescription(Description):
    device: torch.device

    def random_state(self) -> _specs.Slot:
        return add_random_state(self, self.device)

    def dropout(self, probability: float, training: bool, path_probability: float = 0.0) -> _specs.Dropout | None:
        if not training or probability == path_probability == 0:
            return None
        return _specs.Dropout(float(probability), self.random_state(), float(path_probability))


def describe_backward(op: str, results: int, spec: _specs.BackwardPass | None = None) -> Description:
    """Without a `spec`, the caller adds what its linear stages need, if it has any."""
    description = Description(op, ["the incoming gradient"] * results)
    description.spec = spec or _specs.BackwardPass(tuple(range(results)), ())
    return description


class Call(ForwardDescription):
    """One call of an op that has no linear stage. Its first tensor decides the device."""

    written: _specs.Slot | None = None  # Of the tensor that it changes in place, if there is one.

    def __init__(self, op: str, name: str, tensor: torch.Tensor) -> None:
        super().__init__(op)
        self.add(name, tensor)
        self.device = tensor.device

    def __call__(self, spec: tuple[Any, ...]) -> torch.Tensor:
        return self.results(spec)[0]

    @only_inlined
    def results(self, spec: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
        if goes_into_graph(self.op):
            from narrowgauge.torch._tracing import calls

            return calls.run_pass(self, spec, self.written)
        self.spec = spec
        plan, slots = self.run(self.gather(), is_grad_enabled())
        return connect(self.op, plan, slots, functools.partial(run_backward, self.op, None))


def run_backward(
    op: str, spec: _specs.BackwardPass | None, earlier: Plan, kept: Slots, upstream: Slots
) -> list[torch.Tensor | None]:
    """For a pass that reads nothing but what was kept and the incoming gradients."""
    plan, slots = describe_backward(op, len(upstream), spec).run_after(earlier, kept, upstream)
    return plan.gradients(slots)


def connect(op: str, plan: Plan, slots: Slots, backward: Backward, arguments: Slots = ()) -> tuple[torch.Tensor, ...]:
    """The results of a pass that has run, and then its reports, which have no gradient.

    `backward` must hold no tensor: saved-tensor hooks would miss it. Gradients go to `arguments`, if some slots only
    stand in for those.
    """
    for observe in observers:
        observe(plan)
    results: tuple[torch.Tensor, ...]
    if plan.differentiated:
        results = nodes.make(((op, plan, backward), slots), *plan.leaves(arguments or slots))
    else:
        results = plan.results(slots)
    return results + plan.reports(slots) if plan.reports else results


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: tuple[tuple[str, Plan, Backward], Slots], *_: torch.Tensor) -> Slots:
        record, slots = request
        ctx.record = record
        ctx.to_save = record[1].kept(slots)  # All that `save_for_backward` does.
        return record[1].results(slots)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, *upstream: torch.Tensor) -> Slots:
        op, plan, backward = ctx.record
        if is_grad_enabled():
            raise _arguments.no_second_derivative(op)
        upstream = tuple([plain(op, "the incoming gradient", gradient) for gradient in upstream])
        return None, *backward(plan, ctx.saved_tensors, upstream)


# What the engine calls. PyTorch's own only chooses between `backward` and `vjp`, anew each time.
_Node._backward_cls.apply = _Node.backward  # type: ignore[attr-defined]


class _Nodes(threading.local):
    """A compiled graph has a node of its own, and puts its own function here while it runs a pass."""

    # The C++ entry beneath `Function.apply`, whose Python half only serves torch.func and costs as much again.
    make: Any = super(torch.autograd.Function, _Node).apply


nodes = _Nodes()
