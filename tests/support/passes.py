"""Records the native passes that run, to prove that a client's work reached our kernels."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from narrowgauge._plans import Description


class Pass(NamedTuple):
    op: str  # As in error messages: "Linear", "TransformerLayer", "FusedAdam".
    is_backward: bool
    scaling: str | None  # Of a forward pass's products, if they are quantized: "delayed", "current", "block"...


class Passes(list):
    def forward(self, op):
        """The scaling of each forward pass of `op`, which is None where it was not quantized."""
        return [each.scaling for each in self if each.op == op and not each.is_backward]

    def backward(self, op):
        """How many backward passes of `op` ran."""
        return sum(each.op == op and each.is_backward for each in self)


@contextmanager
def record_passes():
    """Gives a list that gains each pass that launches something, on any thread."""
    passes = Passes()

    def recording(method, is_backward):
        def run(description, *args, **kwargs):
            plan, slots = method(description, *args, **kwargs)
            if plan.steps:
                operand = getattr(getattr(description.spec, "recipe", None), "input", None)
                passes.append(Pass(description.op, is_backward, getattr(operand, "scaling", None)))
            return plan, slots

        return run

    methods = {"run": recording(Description.run, False), "run_after": recording(Description.run_after, True)}
    with mock.patch.multiple(Description, **methods):
        yield passes
