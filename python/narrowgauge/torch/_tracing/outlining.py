"""Outlines passes while a graph is traced. The public functions run under `dynamo.evaluate`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from narrowgauge import _specs
from narrowgauge._specs import text
from narrowgauge._specs.outline import Member, ModuleCall, Outline, WholePass
from narrowgauge._specs.parallel import Ranks
from narrowgauge.torch import _inspection, _repeats, _weight_slots
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._blocks_module import BlocksModule
from narrowgauge.torch._call import RandomStates, allows_tf32
from narrowgauge.torch._main_grad import ADDED_TO_MAIN_GRAD
from narrowgauge.torch._onnx_mode import keeping_state, refuse_writes
from narrowgauge.torch._plans import Description
from narrowgauge.torch._tracing import handles, running
from narrowgauge.torch._tracing.planning import Meta, Survey, meta_of, without_symbols
from narrowgauge.torch._tracing.shapes import Formula

Tensors = Sequence[torch.Tensor]
# An outline's text, its symbolic integers, and the formulas of its outputs' sizes.
Outlined = tuple[str, Sequence[Any], Sequence[Formula]]


def outline_pass(
    op: str, names: Sequence[str], spec: Any, written: _specs.Slot | None, tensors: Tensors, grad_enabled: bool
) -> Outlined:
    """That of an op which has no linear stage."""
    if written is not None:
        refuse_writes(op, names[written])
    survey = Survey(op, names, spec, [*map(meta_of, tensors)], _wanted(tensors, grad_enabled))
    backward = _specs.BackwardPass(tuple(range(survey.results)), ())
    return _outlined_whole(survey, names, WholePass(spec, backward, written=written), handles.refer_to)


def _wanted(tensors: Tensors, grad_enabled: bool) -> list[int]:
    """An exported program leaves it to each run."""
    if not grad_enabled or torch.compiler.is_exporting():
        return []
    return [slot for slot, tensor in enumerate(tensors) if tensor.requires_grad]


def _outlined_whole(survey: Survey, names: Sequence[str], work: WholePass, replace: Callable[[Any], Any]) -> Outlined:
    slots = range(len(names))
    numbered, numbers = without_symbols(work)
    formulas = survey.formulas(slots, numbers)  # This comes first, since it may make sizes constant.
    differentiation = survey.with_arena(survey.differentiation(slots, work.backward)) if survey.wanted else None
    outline = Outline(survey.op, tuple(names), numbered, survey.outputs, survey.results, differentiation)
    return text.to_text(outline, replace), numbers, formulas


def needs_module(module: BlocksModule, names: Sequence[str], call: ModuleCall, x: torch.Tensor) -> bool:
    """Whether the pass reads or changes more than its inputs, its parameters and PyTorch's generator."""
    described = _Described(module, names, call, x)
    blocks = described.blocks
    others = (
        _place(blocks, slot)[0] for slot in range(len(names), len(blocks._names)) if slot not in blocks.parameters
    )
    return bool(
        _inspection.debuggers
        or (call.is_first_microbatch is not None and blocks.mode.spec)
        or blocks._needs_weights
        or blocks._stand_ins
        or any(map(callable, text.parts(blocks.spec)))
        or not all(isinstance(holder, RandomStates) for holder in others)
        or blocks._describe_backward(0, None)._holders
    )


def find_parameters(module: BlocksModule, names: Sequence[str], call: ModuleCall, x: torch.Tensor) -> list[Any]:
    """The path and the name of each that the pass reads."""
    return [*_Described(module, names, call, x).parameters.values()]


def outline_call(module: BlocksModule, names: Sequence[str], call: ModuleCall, tensors: Tensors) -> Outlined:
    """`tensors` are the inputs, and then the parameters."""
    described = _Described(module, names, call, tensors[0])
    blocks, slots = described.blocks, [*range(len(names)), *described.parameters]
    given = {slot: meta_of(t) for slot, t in zip(slots, tensors, strict=True) if slot not in blocks._stand_ins}
    metas = [given.get(slot) or described.meta(blocks, slot) for slot in range(len(blocks._names))]
    wanted = {slot for slot, tensor in zip(slots, tensors, strict=True) if call.grad_enabled and tensor.requires_grad}
    survey = Survey(blocks.op, blocks._names, blocks.spec, metas, wanted)
    differentiation = None
    if wanted:
        backward = blocks._describe_backward(survey.results, None)
        further = [described.meta(backward, slot) for slot in range(survey.results, len(backward._names))]
        differentiation = survey.differentiation(slots, backward.spec, further, described.in_main_grad())
        differentiation = differentiation._replace(outlives_backward=described.delays_gradients())
    options = text.mapped(call.options, described.member)
    parameters = tuple(described.parameters.values())
    call = call._replace(parameters=parameters, options=options, has_members=described.has_members)
    call, numbers = without_symbols(call)
    outline = Outline(blocks.op, tuple(names), call, survey.outputs, survey.results, differentiation)
    return text.to_text(outline, handles.refer_to), numbers, survey.formulas(slots, numbers)


def find_sources(module: BlocksModule, names: Sequence[str], call: ModuleCall, x: torch.Tensor) -> list[Any]:
    """For each slot after the inputs: a constant, None for a random state, or a parameter's path and name.

    After those comes the name of a quantized one's codes or scales.
    """
    described = _Described(module, names, call, x)
    return [described.source(slot) for slot in range(len(names), len(described.blocks._names))]


def outline_frozen(module: BlocksModule, names: Sequence[str], call: ModuleCall, tensors: Tensors) -> Outlined:
    """A pass that needs its module no more. `tensors` are the inputs, and then those of `find_sources`."""
    described = _Described(module, names, call, tensors[0])
    blocks = described.blocks
    survey = Survey(
        blocks.op, blocks._names, blocks.spec, [*map(meta_of, tensors)], _wanted(tensors, call.grad_enabled)
    )
    backward = blocks._describe_backward(survey.results, None)
    needs_state = backward._holders or blocks._stand_ins or described.delays_gradients()
    work = WholePass(blocks.spec, None if needs_state else backward.spec, described.records())

    def refuse(_: Any) -> Any:
        if any(isinstance(part, Ranks) for part in text.parts(work)):
            raise NotImplementedError(
                f"{blocks.op}: it communicates with other ranks, which an exported program cannot do. Export a model "
                "that has no tp_group, cp_group or collective."
            )
        raise NotImplementedError(
            f"{blocks.op}: the recipe has a quantizer that is written in Python, which an exported program cannot "
            "hold. Use a built-in recipe, or built-in quantizers."
        )

    return _outlined_whole(survey, blocks._names, work, refuse)


class _Described:
    """A module's pass as it would be without a weight cache, which changes nothing that a graph can see."""

    def __init__(self, module: BlocksModule, names: Sequence[str], call: ModuleCall, x: torch.Tensor) -> None:
        with running.Conditions(call, x), keeping_state(module):
            self.blocks = blocks = Blocks(module._op, names, x.device, None)
            blocks.spec = module._describe_pass(blocks, call.dtype, allows_tf32(x.dtype, call.dtype), *call.options)
        # By the identity of each module's dictionary of parameters.
        self._paths = {
            id(each._parameters): tuple(filter(None, path.split("."))) for path, each in module.named_modules()
        }
        self.parameters = {slot: (self._paths[id(owner)], name) for slot, (owner, name) in blocks.parameters.items()}
        self.has_members = False

    def member(self, option: Any) -> Any:
        if not isinstance(option, torch.nn.Module):
            return option
        self.has_members = True
        return Member(self._paths[id(option._parameters)])

    def meta(self, description: Description, slot: _specs.Slot) -> Meta:
        tensor = _held(description, slot)
        return Meta(torch.int64, (2,), (1,), self.blocks.device) if tensor is None else meta_of(tensor)

    def source(self, slot: _specs.Slot) -> Any:
        if slot in self.parameters:
            return self.parameters[slot]
        holder, key = _place(self.blocks, slot)
        if isinstance(holder, _weight_slots.Codes):
            return self._paths[id(holder._parameters)], holder._name, key
        if (tensor := _held(self.blocks, slot)) is None:
            return None
        is_history = any(getattr(part, "amax_history", None) == slot for part in text.parts(self.blocks.spec))
        return (tensor[:1] if is_history else tensor).detach().clone()  # A pass touches only a history's first row.

    def records(self) -> tuple[_specs.Slot, ...]:
        """The slots in which the pass records something, such as amax."""
        return tuple(slot for slot, rule in self.blocks.repeats.items() if rule is _repeats.discarded)

    def in_main_grad(self) -> list[_specs.Slot]:
        """The weights that get no gradient. Those that Megatron has marked get one that only wakes its hooks."""
        slots = [slot for product in self.blocks.products if product.to_main_grad for slot in product.weights]
        weights = {slot: owner.get(name) for slot, (owner, name) in self.blocks.parameters.items()}
        return [slot for slot in slots if not hasattr(weights[slot], ADDED_TO_MAIN_GRAD)]

    def delays_gradients(self) -> bool:
        return any(product.owed_gradients is not None for product in self.blocks.products)


def _place(description: Description, slot: _specs.Slot) -> tuple[Any, Any]:
    position = slot - len(description._names)
    return description._holders[position], description._keys[position]


def _held(description: Description, slot: _specs.Slot) -> torch.Tensor | None:
    """What a slot after the inputs holds now, or None if each run draws it."""
    holder, key = _place(description, slot)
    tensor: torch.Tensor | None = None if isinstance(key, torch.device) else holder[key]
    return tensor
