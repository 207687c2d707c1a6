"""A differentiable pass and its autograd node."""

from typing import Any

import paddle

from narrowgauge import _arguments, _specs
from narrowgauge._plans import Slots
from narrowgauge.paddle._once import Once
from narrowgauge.paddle._parallel import using_generator
from narrowgauge.paddle._plans import Description, Plan
from narrowgauge.paddle._saved import Saved


def add_random_state(description: Description, place: Any) -> _specs.Slot:
    """Draws a key from Paddle's generator, on the device, so that a seed repeats a run."""
    return description.add("the random state", paddle._C_ops.randint(0, 2**31 - 1, [2], paddle.int64, place))


class Backward:
    """What a backward pass needs besides its gradients. It holds no activation, which recomputation would miss."""

    def describe(self, description: Description, results: int) -> _specs.BackwardPass:
        return _specs.BackwardPass(tuple(range(results)), ())

    def finish(self) -> None:
        """Called after the pass has run."""


class Call(Description):
    """One call of an op. Its first tensor decides the device."""

    def __init__(self, op: str, name: str, tensor: paddle.Tensor) -> None:
        super().__init__(op)
        self.add(name, tensor)
        self.place, self.shape = tensor.place, tensor.shape
        self.backward = Backward()

    def dropout(self, probability: float, training: bool, generator: str | None = None) -> _specs.Dropout | None:
        """`generator` names one in Paddle's tracker."""
        if not training or probability == 0:
            return None
        with using_generator(self.op, generator):
            return _specs.Dropout(float(probability), add_random_state(self, self.place))

    def __call__(self, spec: tuple[Any, ...]) -> tuple[paddle.Tensor, ...]:
        self.spec = spec
        plan, slots = self.run(self.gather(), paddle.is_grad_enabled())
        self._ran(plan, slots)
        if not plan.differentiated:
            return plan.results(slots)
        once = Once(self.op)
        results = tuple(_Node.apply(_Ran(self.op, plan, self.backward, slots), once, *plan.leaves(slots)))
        once.guard(*results)
        return results

    def _ran(self, plan: Plan, slots: Slots) -> None:
        """Called after the forward pass has run."""


class _Ran:
    """A forward pass. Paddle would take the tensors in a tuple for inputs of the node."""

    def __init__(self, op: str, plan: Plan, backward: Backward, slots: Slots) -> None:
        self.op, self.plan, self.backward, self.slots = op, plan, backward, slots


class _Node(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, ran: _Ran, once: Once, *inputs: paddle.Tensor) -> Slots:
        results = ran.plan.results(ran.slots)
        ctx.saved = Saved(ctx, ran.plan.kept(ran.slots), results)
        ctx.record = ran.op, ran.plan, ran.backward, once
        ctx.inner = [None if tensor.is_leaf else (tensor.shape, tensor.dtype) for tensor in inputs]
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: paddle.Tensor) -> Slots:
        op, earlier, backward, once = ctx.record
        once.is_spent = True
        if paddle.is_grad_enabled():
            raise _arguments.no_second_derivative(op)
        kept = ctx.saved.restore(op, ctx)
        description = Description(op)
        for gradient in upstream:
            description.add("the incoming gradient", gradient)
        description.spec = backward.describe(description, len(upstream))
        plan, slots = description.run_after(earlier, kept, description.gather())
        backward.finish()
        # Paddle takes None for a leaf's gradient, but crashes on it for any other tensor's.
        return tuple(
            paddle.zeros(*inner, device=plan.device) if gradient is None and inner else gradient
            for gradient, inner in zip(plan.gradients(slots), ctx.inner, strict=True)
        )
