"""Traced in place of a pass: outlines it, and calls an operator. Dynamo follows this code, and export runs it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from narrowgauge._specs.outline import ModuleCall
from narrowgauge.torch import _autocast, _recompute, _recorder, _regions
from narrowgauge.torch._blocks_module import BlocksModule
from narrowgauge.torch._call import RandomStates, autocast_dtype
from narrowgauge.torch._plans import Description, Inputs, Slots
from narrowgauge.torch._tracing import handles, outlining
from narrowgauge.torch._tracing.dynamo import evaluate, is_exporting, watch, with_side_effects
from narrowgauge.torch._tracing.running import member_at
from narrowgauge.torch._tracing.shapes import Formula
from narrowgauge.torch.tensor._stand_in import StandIn
from narrowgauge.torch.tensor.quantized_tensor import INNER, QuantizedTensor

Tensors = Sequence[torch.Tensor]

# Of the contexts that the graph itself has entered. Only Dynamo's picture of this list is ever filled.
_open_modes: list[_autocast.Mode] = []


def run_pass(call: Description, spec: Any, written: int | None = None) -> Slots:
    tensors = [holder[key] for holder, key in zip(call._holders, call._keys, strict=True)]
    described = call.op, call._names, spec, written, tensors, torch.is_grad_enabled()
    outline, numbers, formulas = evaluate(outlining.outline_pass, *described)
    sizes = _sizes(formulas, tensors, numbers)
    if written is None:
        return tuple(torch.ops.narrowgauge.run(outline, tensors, numbers, sizes))
    changed = tensors.pop(written)
    return (torch.ops.narrowgauge.run_in_place(outline, changed, tensors, numbers, sizes),)


def run_module(module: BlocksModule, inputs: Inputs, is_first_microbatch: Any, options: Slots, part: int) -> Slots:
    names, x = inputs.names, inputs.tensors[0]
    microbatch = None if is_first_microbatch is None else bool(is_first_microbatch)
    call = ModuleCall((), mode_for(module), autocast_dtype(x), torch.is_grad_enabled(), microbatch, options, part)
    if is_exporting() or not (watch(_is_followed, module) or evaluate(outlining.needs_module, module, names, call, x)):
        sources = evaluate(outlining.find_sources, module, names, call, x)
        tensors = [*inputs.tensors, *[_source(module, source, x.device) for source in sources]]
        outline, numbers, formulas = evaluate(outlining.outline_frozen, module, names, call, tensors)
        return tuple(torch.ops.narrowgauge.run(outline, tensors, numbers, _sizes(formulas, tensors, numbers)))
    parameters = evaluate(outlining.find_parameters, module, names, call, x)
    tensors = [*inputs.tensors, *[_parameter(module, path, name) for path, name in parameters]]
    outline, numbers, formulas = evaluate(outlining.outline_call, module, names, call, tensors)
    sizes = _sizes(formulas, tensors, numbers)
    return tuple(torch.ops.narrowgauge.run_module(outline, module._handle, tensors, numbers, sizes))


def _is_followed(_: BlocksModule) -> bool:
    """Whether something around the graph keeps track of modules' passes: a checkpoint, offloading or a capture."""
    return _regions.find() is not None or _recorder.current.recorder is not None


def _source(module: torch.nn.Module, source: Any, device: torch.device) -> torch.Tensor:
    if source is None:
        return RandomStates()[device]
    return source if isinstance(source, torch.Tensor) else _parameter(module, *source)


def _parameter(module: Any, path: Sequence[str], name: str, codes: str = "") -> torch.Tensor:
    tensor: torch.Tensor = getattr(member_at(module, path), name)
    if isinstance(tensor, DTensor):
        tensor = tensor.to_local()
    if codes:
        return torch.ops.export.access_subclass_inner_tensor(tensor, INNER + codes)  # type: ignore[no-any-return]
    return StandIn.apply(tensor) if isinstance(tensor, QuantizedTensor) else tensor  # type: ignore[no-untyped-call]


def _sizes(formulas: Sequence[Formula], tensors: Tensors, numbers: Sequence[int]) -> list[int]:
    given = [size for tensor in tensors for size in tensor.shape] + [*numbers] if any(f[0] for f in formulas) else []
    sizes = []
    for factors, size, over in formulas:
        for factor in factors:
            size *= given[factor]
        sizes.append(size // over)
    return sizes


def mode_for(owner: Any) -> _autocast.Mode:
    return _open_modes[-1] if _open_modes else watch(_recompute.next_mode, owner)


def enter_autocast(mode: _autocast.Mode) -> None:
    if (mode.reducing is not None or not _open_modes) and not is_exporting():
        torch.ops.narrowgauge.enter_autocast(evaluate(_number_of, mode), not _open_modes)
    with_side_effects(_push, mode)


def leave_autocast(updates: bool) -> None:
    with_side_effects(_pop)
    if updates and not (_open_modes or is_exporting()):
        torch.ops.narrowgauge.leave_autocast(torch.is_grad_enabled())


def _number_of(mode: _autocast.Mode) -> int:
    return handles.refer_to(mode).position


def _push(mode: _autocast.Mode) -> None:
    _open_modes.append(mode)


def _pop() -> None:
    _open_modes.pop()
