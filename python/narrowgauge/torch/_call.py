"""One forward pass and its autograd node."""

from typing import Any

import torch

from narrowgauge import _specs
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._plans import Arguments, Plan, Slots

_DTYPE_NAMES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}


class Call(Arguments):
    """A differentiable pass. Its first tensor decides the device."""

    def __init__(self, op: str, name: str, tensor: torch.Tensor) -> None:
        super().__init__(op)
        self.add_input(name, tensor)
        self.device = tensor.device

    def autocast_dtype(self) -> str | None:
        kind = "cuda" if self.tensors[0].is_cuda else "cpu"
        return _DTYPE_NAMES[torch.get_autocast_dtype(kind)] if torch.is_autocast_enabled(kind) else None

    def dropout(self, probability: float, training: bool) -> _specs.Dropout | None:
        """Draws the mask's key from PyTorch's generator, on the device, so that a seed repeats a run."""
        if not training or probability == 0:
            return None
        state = torch.randint(1 << 62, (2,), dtype=torch.int64, device=self.device)
        return _specs.Dropout(float(probability), self.add("the random state", state))

    def __call__(self, spec: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
        if torch.is_grad_enabled():
            # Autograd's cost grows with its inputs, so it is shown only those that want gradients.
            slots = tuple([slot for slot, tensor in enumerate(self.tensors) if getattr(tensor, "requires_grad", False)])
            if slots:
                apply = _Node.apply if torch._C._are_functorch_transforms_active() else _apply
                results: tuple[torch.Tensor, ...] = apply((self, spec, slots), *map(self.tensors.__getitem__, slots))
                return results
        return self.finish_forward(*self.run(spec), False)

    def finish_forward(self, plan: Plan, slots: Slots, differentiated: bool) -> tuple[torch.Tensor, ...]:
        # The node keeps this object, and must hold tensors only where saved-tensor hooks see them.
        self.tensors = []
        return tuple([slots[slot] for slot in plan.results])

    def describe_backward(self, arguments: Arguments) -> tuple[_specs.LinearBackward, ...]:
        return ()

    def finish_backward(self, plan: Plan, slots: Slots, gradients: dict[int, torch.Tensor]) -> None:
        """May add to the gradients that the node returns."""


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: tuple[Call, Any, tuple[int, ...]], *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        call, spec, differentiated = request
        plan, slots = call.run(spec, differentiated)
        ctx.save_for_backward(*[slots[slot] for slot in plan.kept])
        ctx.record = call, plan, differentiated
        return call.finish_forward(plan, slots, True)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        call, forward_plan, differentiated = ctx.record
        if torch.is_grad_enabled():
            raise NotImplementedError(
                f"{call.op}: create_graph is True, but there is no second derivative. Leave it out."
            )
        arguments = Arguments(call.op)
        spec = _specs.BackwardPass(
            tuple([arguments.add_input("the incoming gradient", gradient) for gradient in upstream]),
            call.describe_backward(arguments),
        )
        plan, slots = forward_plan.run_follower(spec, ctx.saved_tensors, arguments)
        gradients = plan.gradients(slots)
        call.finish_backward(plan, slots, gradients)
        return None, *map(gradients.get, differentiated)


# The C++ entry beneath `Function.apply`, whose Python half only serves torch.func and costs as much again.
_apply: Any = super(torch.autograd.Function, _Node).apply  # type: ignore[misc]
