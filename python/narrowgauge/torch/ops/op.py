"""The base classes of fusible operations."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch

from narrowgauge import _arguments
from narrowgauge._specs import chain
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._plans import require_tensor
from narrowgauge.torch.ops._fuser import Fuser, Tensors

__all__ = ["BasicOperation", "FusedOperation", "FusibleOperation", "OperationContext"]

Gradients = Iterable[torch.Tensor | None]


class OperationContext:
    """What an operation's forward pass leaves for its backward pass: tensors, and any attributes that it sets."""

    def __init__(self, requires_grad: bool = True) -> None:
        self.requires_grad = requires_grad
        self.to_save: tuple[torch.Tensor | None, ...] = ()
        self.saved_tensors: tuple[torch.Tensor | None, ...] | None = None

    def save_for_backward(self, *tensors: torch.Tensor | None) -> None:
        self.to_save = tensors


class _BackwardContext(OperationContext):
    """Reads through to the forward pass's, which the compiler does not let a backward pass change."""

    def __init__(self, forward: OperationContext, saved_tensors: tuple[torch.Tensor | None, ...]) -> None:
        super().__init__(forward.requires_grad)
        self._forward, self.saved_tensors = forward, saved_tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._forward, name)


class FusibleOperation(Fuser):
    """A module that `Sequential` may fuse with its neighbours.

    It is called with the input and then its extra inputs, and returns the output and then any extra outputs.
    """

    is_fused_op = False
    num_extra_inputs: int = 0
    num_extra_outputs: int = 0

    def __init__(self) -> None:
        super().__init__()
        self._op = type(self).__name__


class BasicOperation(FusibleOperation):
    """An operation that owns its parameters. Derive from it to write one in Python.

    Define `op_forward` and `op_backward`, or, for extra inputs or outputs, `fuser_forward` and `fuser_backward`.
    Neither is recorded by autograd, and both quantizers are None.
    """

    def op_forward(
        self,
        ctx: OperationContext,
        input_: torch.Tensor,
        *,
        prev_op_grad_output_quantizer: None,
        next_op_input_quantizer: None,
        **kwargs: Any,
    ) -> torch.Tensor:
        raise NotImplementedError(f"{self._op}: it has no op_forward in Python. Define one, or call the module.")

    def op_backward(self, ctx: OperationContext, grad_output: torch.Tensor) -> tuple[torch.Tensor, Gradients]:
        """Returns the gradient of the input, and those of `parameters()`."""
        raise NotImplementedError(f"{self._op}: it has no op_backward in Python. Define one.")

    def fuser_forward(
        self,
        basic_op_ctxs: list[OperationContext],
        input_: torch.Tensor,
        *,
        basic_op_extra_inputs: list[Tensors],
        prev_op_grad_output_quantizer: None,
        next_op_input_quantizer: None,
        basic_op_kwargs: list[dict[str, Any]],
    ) -> tuple[torch.Tensor, Sequence[Tensors]]:
        """Returns the output and the extra outputs. Each list, here and below, has one entry."""
        if self.num_extra_inputs or self.num_extra_outputs:
            raise NotImplementedError(
                f"{self._op}: it has extra inputs or outputs, which op_forward cannot pass. Define fuser_forward and "
                "fuser_backward."
            )
        output = self.op_forward(
            basic_op_ctxs[0],
            input_,
            prev_op_grad_output_quantizer=prev_op_grad_output_quantizer,
            next_op_input_quantizer=next_op_input_quantizer,
            **basic_op_kwargs[0],
        )
        return output, [()]

    def fuser_backward(
        self,
        basic_op_ctxs: list[OperationContext],
        grad_output: torch.Tensor,
        *,
        basic_op_grad_extra_outputs: list[Tensors],
    ) -> tuple[torch.Tensor, Sequence[Gradients], Sequence[Gradients]]:
        """Returns the gradients of the input, of the parameters, and of the extra inputs."""
        grad_input, grad_parameters = self.op_backward(basic_op_ctxs[0], grad_output)
        return grad_input, [grad_parameters], [()]

    def forward(self, input: torch.Tensor, *extra_inputs: torch.Tensor, **kwargs: Any) -> Any:
        self._check_extra_inputs(extra_inputs, self.num_extra_inputs)
        tensors = input, *extra_inputs, *self.parameters()
        requires_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        results = _PythonNode.apply(self, requires_grad, kwargs, *tensors)  # type: ignore[no-untyped-call]
        return results if self.num_extra_outputs else results[0]


def _counted(op: BasicOperation, what: str, tensors: Gradients, expected: int) -> tuple[torch.Tensor | None, ...]:
    found = tuple(tensors)
    if len(found) != expected:
        raise ValueError(f"{op._op}: it returned {len(found)} {what}. Return {expected}.")
    return found


class _PythonNode(torch.autograd.Function):
    """Its tensors are the input, the extra inputs and the parameters."""

    @staticmethod
    def forward(
        ctx: Any, op: BasicOperation, requires_grad: bool, kwargs: dict[str, Any], *tensors: torch.Tensor
    ) -> tuple[torch.Tensor | None, ...]:
        context = OperationContext(requires_grad)
        output, (extra_outputs,) = op.fuser_forward(
            [context],
            tensors[0],
            basic_op_extra_inputs=[tensors[1 : 1 + op.num_extra_inputs]],
            prev_op_grad_output_quantizer=None,
            next_op_input_quantizer=None,
            basic_op_kwargs=[kwargs],
        )
        ctx.save_for_backward(*context.to_save)
        context.to_save = ()
        ctx.op, ctx.context, ctx.parameters = op, context, len(tensors) - 1 - op.num_extra_inputs
        return output, *_counted(op, "extra outputs", extra_outputs, op.num_extra_outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor, *grad_extra_outputs: torch.Tensor) -> Any:
        op, context = ctx.op, _BackwardContext(ctx.context, ctx.saved_tensors)
        grad_input, (of_parameters,), (of_extra_inputs,) = op.fuser_backward(
            [context], grad_output, basic_op_grad_extra_outputs=[grad_extra_outputs]
        )
        return (
            *(None, None, None, grad_input),
            *_counted(op, "gradients of extra inputs", of_extra_inputs, op.num_extra_inputs),
            *_counted(op, "gradients of parameters", of_parameters or [None] * ctx.parameters, ctx.parameters),
        )


class NativeOperation(BasicOperation):
    """One of the library's own, which is a stage of a native pass."""

    def __init_subclass__(cls) -> None:
        if cls.op_forward is not BasicOperation.op_forward or cls.fuser_forward is not BasicOperation.fuser_forward:
            cls.forward = BasicOperation.forward  # type: ignore[method-assign]

    def forward(self, input: torch.Tensor, *extra_inputs: torch.Tensor) -> Any:  # type: ignore[override]
        self._check_extra_inputs(extra_inputs, self.num_extra_inputs)
        results = self._run((self,), 0, input, extra_inputs)
        return tuple(results) if self.num_extra_outputs else results[0]

    _fusable_forward: ClassVar[Callable[..., Any]] = forward

    def _stage(self, blocks: Blocks) -> chain.Options | None:
        return None

    def _view(self, x: torch.Tensor) -> torch.Tensor:
        require_tensor(self._op, "the input", x)
        return x


class FusedOperation(FusibleOperation):
    """Several operations under one name. It has no parameters of its own, and its parts fuse with its neighbours."""

    is_fused_op = True

    def __init__(self, basic_ops: Iterable[FusibleOperation]) -> None:
        super().__init__()
        self.basic_ops = torch.nn.ModuleList(basic_ops)
        if not self.basic_ops or not all(isinstance(op, FusibleOperation) for op in self.basic_ops):
            raise ValueError(
                f"{self._op}: basic_ops is {_arguments.show([type(op).__name__ for op in self.basic_ops])}. Pass one "
                "or more fusible operations."
            )
        parts: list[Any] = list(self.basic_ops)
        self.num_extra_inputs = sum(op.num_extra_inputs for op in parts)
        self.num_extra_outputs = sum(op.num_extra_outputs for op in parts)

    def forward(self, input: torch.Tensor, *extra_inputs: torch.Tensor) -> Any:
        return self._run_container(self.basic_ops, input, extra_inputs)

    _fusable_forward: ClassVar[Callable[..., Any]] = forward
