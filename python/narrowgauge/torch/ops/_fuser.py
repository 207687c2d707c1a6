"""Hands each run of operations to src/layers/chain.h as one pass, and calls the modules in between."""

from collections.abc import Sequence
from typing import Any

import torch

from narrowgauge._specs import chain
from narrowgauge.torch import _recompute
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._blocks_module import BlocksModule
from narrowgauge.torch._compiler import is_dynamo_compiling
from narrowgauge.torch._plans import plain
from narrowgauge.torch.ops._layout import Layout, extra_inputs, extra_outputs

Tensors = Sequence[torch.Tensor]


class _SharedGradient(torch.autograd.Function):
    """Returns `values` without a copy, and gives its gradient to `other` too.

    The results of a native pass are new tensors. This stands in for the copy where one would only repeat an argument.
    """

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return gradient, gradient


def _sharing_gradient(values: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if other.requires_grad and torch.is_grad_enabled():
        values = _SharedGradient.apply(values, other)  # type: ignore[no-untyped-call]
    return values


class Fuser(BlocksModule):
    """A module that runs operations: those that it holds, or itself.

    A member of a run has a `_stage(blocks)`, which describes it, or returns None if it would do nothing.
    """

    _layout: Layout | None = None

    def _run_container(self, container: torch.nn.Module, x: torch.Tensor, extras: Tensors) -> Any:
        layout: Layout | None
        if is_dynamo_compiling():  # Its own guards say when the graph is outdated.
            layout = Layout(container)
        elif (layout := self._layout) is None or not layout.is_current(container):
            layout = vars(self)["_layout"] = Layout(container)  # Setting an attribute would outdate it.
        self._check_extra_inputs(extras, layout.extra_inputs)
        results: list[torch.Tensor] = []
        for part, (members, is_run, first, count, has_outputs) in enumerate(layout.pieces):
            own = extras[first : first + count]
            if is_run:
                x, *outputs = self._run(members, part, x, own)
            elif has_outputs:
                x, *outputs = members[0](x, *own)
            else:
                x, outputs = members[0](x, *own), []
            results += outputs
        return (x, *results) if results else x

    def _check_extra_inputs(self, given: Tensors, expected: int) -> None:
        if len(given) != expected:
            raise ValueError(
                f"{self._op}: it was given {len(given)} extra inputs. Pass {expected} after the input, in the order "
                "of the operations that take them."
            )

    def _run(self, run: tuple[Any, ...], part: int, x: torch.Tensor, extras: Tensors) -> Tensors:
        """Returns the output and the extra outputs."""
        # Recomputation may have another mode, and tensors that are no longer one object.
        only_views, are_input = _recompute.as_at_first((self, "run"), (_only_views(run), [e is x for e in extras]))
        if only_views:
            return _views(run, x)
        inputs = self._inputs(x)
        # An extra output of the input is the input. The pass gives it a hollow twin, to take its gradient.
        passes_input_on = bool(extra_outputs(run[0]))
        # The gradient of an extra input at the end, likewise, is that of the output.
        shares_last = len(extras) > 0 and extra_inputs(run[-1]) > 0 and (run[-1].in_place or not are_input[-1])
        last = plain(run[-1]._op, "the extra input", extras[-1]) if shares_last else None
        slots = [
            0 if are_input[index] else inputs.add("the extra input", extra)
            for index, extra in enumerate(extras if last is None else extras[:-1])
        ]
        if last is not None:
            slots.append(inputs.add("the extra input", last.detach()))

        members = () if run[0] is self else run  # A module that described itself would close a cycle.
        y, *outputs = self._run_blocks(inputs, None, (members, tuple(slots)), (), part)
        if passes_input_on:
            outputs = [_sharing_gradient(inputs.tensors[0].detach(), outputs[0]), *outputs[1:]]
        if last is not None:
            y = _sharing_gradient(run[-1]._overwrite(extras[-1], y), y) if run[-1].in_place else y
            y = _sharing_gradient(y, last)
        return y, *outputs

    def _is_view(self) -> bool:
        """Whether, as a stage, it leaves the values and their gradient as they are. It then has a `_view(x)`."""
        return False

    def _describe_pass(self, blocks: Blocks, dtype: str | None, tf32: bool, *options: Any) -> tuple[Any, ...]:
        members, slots = options
        addends = iter(slots)
        stages = []
        run: tuple[Any, ...] = members or (self,)
        for index, member in enumerate(run):
            described: chain.Options | None
            if extra_inputs(member):
                described = chain.Add(next(addends))
            elif extra_outputs(member):
                described = chain.Output(hollow=index == 0)
            else:
                described = member._stage(blocks)
            if described is not None:
                stages.append(chain.stage(member._op, described))
        return chain.ChainPass(0, tuple(stages), blocks.mode.spec, dtype, tf32)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_layout": None}


def _only_views(run: tuple[Any, ...]) -> bool:
    return all(isinstance(member, Fuser) and member._is_view() for member in run)


def _views(run: tuple[Any, ...], x: torch.Tensor) -> Tensors:
    outputs = []
    for member in run:
        x = member._view(x)
        outputs += [x] * extra_outputs(member)
    return x, *outputs
