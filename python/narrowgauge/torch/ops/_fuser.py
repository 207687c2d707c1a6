"""Cuts a list of modules into runs, and hands each run to src/layers/chain.h as one pass."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from narrowgauge import _specs
from narrowgauge._specs import chain
from narrowgauge.torch._blocks import Blocks, BlocksModule
from narrowgauge.torch._module import is_fusable
from narrowgauge.torch._plans import plain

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


_share_gradient: Any = _SharedGradient.apply


def _is_stage(module: Any) -> bool:
    """Whether a run may do this module's work without calling it."""
    kind = type(module)
    return getattr(kind, "_fusable_forward", None) is kind.forward and is_fusable(module, kind)


def _count(module: Any, name: str) -> int:
    """Of its extra inputs or outputs."""
    return getattr(module, name) if isinstance(module, Fuser) and module._has_extras else 0


def _pieces(modules: Sequence[Any]) -> Iterator[tuple[int, int, bool]]:
    """The start and end of each run and of each other module, and whether it is a run."""
    start = 0
    for index, module in enumerate(modules):
        if not _is_stage(module):
            if start < index:
                yield start, index, True
            yield index, index + 1, False
            start = index + 1
        elif _count(module, "num_extra_inputs") and module.in_place:
            yield start, index + 1, True
            start = index + 1
    if start < len(modules):
        yield start, len(modules), True


class Fuser(BlocksModule):
    """A module that stands for a list of modules.

    Those that can be stages have a `_stage(blocks)`, which describes them, or returns None if they would do nothing.
    """

    _has_extras = False  # Whether it says how many extra inputs and outputs it has.

    def _members(self) -> list[Any]:
        raise NotImplementedError

    def _run_members(self, x: torch.Tensor, extra_inputs: Tensors) -> Any:
        members = self._members()
        counts = [_count(member, "num_extra_inputs") for member in members]
        self._check_extra_inputs(extra_inputs, sum(counts))
        extra_outputs: list[torch.Tensor] = []
        for start, end, is_run in _pieces(members):
            extras = extra_inputs[sum(counts[:start]) : sum(counts[:end])] if extra_inputs else ()
            if is_run:
                x, *outputs = self._run(tuple(members[start:end]), start, x, extras)
            elif _count(members[start], "num_extra_outputs"):
                x, *outputs = members[start](x, *extras)
            else:
                x, outputs = members[start](x, *extras), []
            extra_outputs += outputs
        return (x, *extra_outputs) if extra_outputs else x

    def _check_extra_inputs(self, given: Tensors, expected: int) -> None:
        if len(given) != expected:
            raise ValueError(
                f"{self._op}: it was given {len(given)} extra inputs. Pass {expected} after the input, in the order "
                "of the operations that take them."
            )

    def _run(self, run: tuple[Any, ...], start: int, x: torch.Tensor, extra_inputs: Tensors) -> Tensors:
        """The result and the extra outputs of the members from `start` on."""
        if all(isinstance(member, Fuser) and member._is_view() for member in run):
            return self._views(run, x)
        inputs = self._inputs(x)
        given, x = x, inputs.tensors[0]
        differentiable = torch.is_grad_enabled()

        # An extra output of the input is the input. The pass gives it a hollow twin, to take its gradient.
        passes_input_on = bool(_count(run[0], "num_extra_outputs"))
        has_twin = passes_input_on and differentiable and x.requires_grad
        # The gradient of the last extra input, likewise, is that of the result.
        last = plain(run[-1]._op, "the extra input", extra_inputs[-1]) if _count(run[-1], "num_extra_inputs") else None
        in_place = last is not None and run[-1].in_place
        shares = last is not None and (in_place or (differentiable and last.requires_grad and last is not x))
        slots = [
            0 if extra is given else inputs.add("the extra input", extra)
            for extra in extra_inputs[: -1 if shares else None]
        ]
        if last is not None and shares:
            slots.append(inputs.add("the extra input", last.detach()))

        options = start + passes_input_on, start + len(run), has_twin, tuple(slots)
        y, *outputs = self._run_blocks(inputs, None, options, () if run[0] is self else run, start)
        if has_twin:
            outputs[0] = _share_gradient(x.detach(), outputs[0])
        elif passes_input_on:
            outputs.insert(0, x)
        if last is not None and in_place:
            y = _share_gradient(run[-1]._overwrite(extra_inputs[-1], y), y)
        if shares:
            y = _share_gradient(y, last)
        return y, *outputs

    def _views(self, run: tuple[Any, ...], x: torch.Tensor) -> Tensors:
        outputs = []
        for member in run:
            x = member._view(x)
            outputs += [x] * _count(member, "num_extra_outputs")
        return x, *outputs

    def _is_view(self) -> bool:
        """Whether, as a stage, it leaves the values and their gradient as they are. It then has a `_view(x)`."""
        return False

    def _describe_pass(self, blocks: Blocks, dtype: str | None, tf32: bool, *options: Any) -> tuple[Any, ...]:
        start, end, has_twin, slots = options
        addends: Iterator[_specs.Slot] = iter(slots)
        stages = [chain.stage(self._op, chain.Output(hollow=True))] if has_twin else []
        for member in self._members()[start:end]:
            described = chain.Add(next(addends)) if _count(member, "num_extra_inputs") else member._stage(blocks)
            if described is not None:
                stages.append(chain.stage(member._op, described))
        return chain.ChainPass(0, tuple(stages), blocks.mode.spec, dtype, tf32)
