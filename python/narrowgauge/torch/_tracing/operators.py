"""The operators in `torch.ops.narrowgauge`. Each serves every pass: an outline says which.

`run`, `run_in_place`, `run_module`, `enter_autocast` and `leave_autocast` are what tracing records. To differentiate
them, or to keep their side effects in order, the compiler lowers them to the others.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._library.effects import EffectType
from torch.fx import traceback
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import CheckpointPolicy, _CachedTorchDispatchMode

from narrowgauge import _arguments
from narrowgauge._specs import text
from narrowgauge._specs.outline import Layout, Local, WholePass
from narrowgauge.torch import _autocast
from narrowgauge.torch._tracing import arenas, handles, layouts, planning, running, tickets

Tensors = list[torch.Tensor]

ops: Any = torch.ops.narrowgauge
_library: Any = torch.library.Library("narrowgauge", "DEF")
_PASS = "Tensor[] tensors, SymInt[] numbers, SymInt[] sizes"
_HOST = (torch.Tag.cudagraph_unsafe,)  # It has state on the host, which a replayed CUDA graph would not see.


def _define(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], tags: Any = (), ordered: bool = False
) -> None:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"narrowgauge::{name}", fake, lib=_library)
    if ordered:  # It is neither dropped, merged with its like nor moved past another such.
        _library._register_effectful_op(f"narrowgauge::{name}", EffectType.ORDERED)


def _define_lowering(schema: str, lowering: Callable[..., Any]) -> None:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, lowering, "CompositeImplicitAutograd")
    torch.fx.node.has_side_effect(getattr(ops, name).default)


def _empty(declared: Sequence[Layout], sizes: Sequence[Any], device: torch.device) -> Tensors:
    shapes = layouts.shapes_of(declared, sizes)
    return [layouts.empty(layout, shape, device) for layout, shape in zip(declared, shapes, strict=True)]


def _outputs(outline_text: str, sizes: Sequence[Any], device: torch.device) -> Tensors:
    return _empty(running.read(outline_text).outputs, sizes, device)


def _run(outline_text: str, tensors: Tensors, numbers: list[int], sizes: list[int]) -> Tensors:
    outputs = running.run_pass(outline_text, None, tensors, numbers)
    return running.as_declared(running.read(outline_text), outputs, sizes)


def _run_with_gradients(outline_text: str, tensors: Tensors, numbers: list[int], sizes: list[int]) -> Tensors:
    wanted = tuple([slot for slot, t in enumerate(tensors) if t.requires_grad]) if torch.is_grad_enabled() else ()
    if not wanted:
        with torch._C._AutoDispatchBelowAutograd():
            outputs: Tensors = ops.run.default(outline_text, tensors, numbers, sizes)
            return outputs
    outline = running.read(outline_text)
    if outline.differentiation and outline.differentiation.wanted == wanted:
        return [*_differentiable(outline_text, None, numbers, sizes, *tensors)]
    if isinstance(outline.work, WholePass) and outline.work.backward is None:
        return [*_undifferentiable(outline_text, numbers, sizes, *tensors)]
    key = outline_text, wanted, tuple(map(planning.meta_of, tensors)), tuple(numbers)
    is_symbolic = any(isinstance(size, torch.SymInt) for t in tensors for size in (*t.shape, *t.stride(), *numbers))
    differentiated = (_differentiated.__wrapped__ if is_symbolic else _differentiated)(*key)
    return [*_differentiable(differentiated, None, numbers, sizes, *tensors)]


@functools.lru_cache(maxsize=1024)
def _differentiated(outline_text: str, wanted: tuple[int, ...], metas: Any, numbers: Any) -> str:
    """A loaded program does not say in advance which tensors will require gradients."""
    outline: Any = running.read(outline_text)
    with planning.untraced():
        survey = planning.Survey(outline.op, outline.names, outline.work.spec, metas, wanted, numbers)
        differentiation = survey.differentiation(range(len(metas)), outline.work.backward)
    return text.to_text(outline._replace(differentiation=differentiation), handles.refer_to)


def _run_in_place(
    outline_text: str, written: torch.Tensor, tensors: Tensors, numbers: list[int], sizes: list[int]
) -> torch.Tensor:
    work: Any = running.read(outline_text).work
    tensors.insert(work.written, written)
    (result,) = _run(outline_text, tensors, numbers, sizes)
    if not written.is_inference():
        torch.autograd.graph.increment_version(written)
    return result


def _run_module(
    outline_text: str, module: torch.Tensor, tensors: Tensors, numbers: list[int], sizes: list[int]
) -> Tensors:
    if running.read(outline_text).differentiation is not None:
        return [*_differentiable(outline_text, module, numbers, sizes, *tensors)]
    return _forward_by_ticket(outline_text, module, [tensor.detach() for tensor in tensors], numbers, sizes, False)


def _mark_beginning(mode: int, is_outermost: bool) -> None:
    """Of a context that is outermost in its graph, or reduces amax. Each pass carries its own mode."""
    _autocast.begin(handles.object_of(Local(mode)), is_outermost)


def _mark_end(grad_enabled: bool) -> None:
    """Of a context that is outermost in its graph."""
    if not _autocast.current.outer_modes:
        with torch.set_grad_enabled(grad_enabled):
            _autocast.update_scales()


def _lower_mark(name: str, *arguments: Any) -> None:
    with _never_recomputed():
        getattr(ops, name).default(*arguments)


@contextlib.contextmanager
def _never_recomputed() -> Iterator[None]:
    """Takes what is traced within it out of the enclosing checkpointed region, since it has side effects."""
    tracing: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    last = tracing and next(iter(reversed(tracing.tracer.graph.nodes)), None)
    yield
    for node in reversed(tracing.tracer.graph.nodes) if tracing else ():
        if node is last:
            break
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        node.meta.pop("ac_graph_id", None)


def _gradients(outline_text: str, sizes: Sequence[Any], device: torch.device) -> Tensors:
    declared = [gradient.layout for gradient in running.differentiation_of(running.read(outline_text)).gradients]
    return _empty(declared, sizes, device)


def _fake_run_forward(outline_text: str, tensors: Tensors, numbers: Any, sizes: Sequence[Any]) -> Tensors:
    arena: Any = running.differentiation_of(running.read(outline_text)).arena
    device = tensors[0].device
    return [*_outputs(outline_text, sizes, device), *[arenas.empty(fixed, device) for fixed in arena.saved]]


def _fake_take(
    outline_text: str, ticket: Any, tensors: Any, sizes: Sequence[Any], device: torch.device, gradients: bool
) -> Tensors:
    if gradients:
        return _gradients(outline_text, sizes, device)
    outputs = _outputs(outline_text, sizes, device)
    return outputs if running.read(outline_text).differentiation is None else [*outputs, tickets.blank()]


def _forward_by_ticket(
    outline_text: str, handle: Any, tensors: Any, numbers: Any, sizes: Any, repeats: bool
) -> Tensors:
    with _never_recomputed():
        ticket = ops.start_forward.default(outline_text, handle, tensors, numbers, sizes, repeats)
    with contextlib.nullcontext() if repeats else _never_recomputed():
        taken: Tensors = ops.take.default(
            outline_text, ticket, tensors if repeats else [], sizes, tensors[0].device, False
        )
    return taken


def _is_checkpointed() -> bool:
    """Whether a region of the graph is being traced, or run again.

    Later releases keep its number in a mode, and not in the notes. They run it again with the first run's tickets.
    """
    return "ac_graph_id" in traceback.get_current_meta() or any(
        getattr(mode, "ac_graph_id", None) is not None or isinstance(mode, _CachedTorchDispatchMode)
        for mode in _get_current_dispatch_mode_stack()
    )


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outline_text: str, handle: Any, numbers: Any, sizes: Any, *tensors: torch.Tensor) -> Any:
        outline = running.read(outline_text)
        declared = running.differentiation_of(outline)
        if declared.arena:
            returned = ops.run_forward.default(outline_text, tensors, numbers, sizes)
        else:
            handle = tickets.blank() if handle is None else handle
            returned = _forward_by_ticket(outline_text, handle, tensors, numbers, sizes, _is_checkpointed())
        visible, outputs = (*tensors, *returned), returned[: len(outline.outputs)]
        ctx.save_for_backward(None if declared.arena else returned[-1], *[visible[place] for place in declared.kept])
        ctx.mark_non_differentiable(*outputs[outline.results :])
        ctx.outline_text, ctx.numbers = outline_text, numbers
        ctx.sizes = [size for each in declared.gradients for size in each.shape or tensors[each.parts[0].tensor].shape]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        outline_text, sizes = ctx.outline_text, ctx.sizes
        outline = running.read(outline_text)
        if torch.is_grad_enabled():
            raise _arguments.no_second_derivative(outline.op)
        (ticket, *kept), upstream = ctx.saved_tensors, upstream[: outline.results]
        if ticket is None:
            wholes = ops.run_backward.default(outline_text, kept, upstream, ctx.numbers, sizes)
        else:
            ticket = ops.start_backward.default(outline_text, ticket, kept, upstream, sizes)
            wholes = ops.take.default(outline_text, ticket, [], sizes, upstream[0].device, True)
        gradients: list[Any] = [None] * (len(ctx.needs_input_grad) - 4)
        for gradient, whole in zip(running.differentiation_of(outline).gradients, wholes, strict=True):
            for tensor, first_row, rows in gradient.parts:
                gradients[tensor] = whole.narrow(0, first_row, rows) if gradient.shape else whole
        return None, None, None, None, *gradients


class _Undifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outline_text: str, numbers: Any, sizes: Any, *tensors: torch.Tensor) -> Any:
        outline = running.read(outline_text)
        outputs = ops.run.default(outline_text, tensors, numbers, sizes)
        ctx.op = outline.op
        ctx.mark_non_differentiable(*outputs[outline.results :])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        raise NotImplementedError(
            f"{ctx.op}: it was exported with delayed scaling, stochastic rounding, quantized weights or delayed weight "
            "gradients, whose backward passes need the module. Run the program under no_grad, or train the module."
        )


_differentiable: Any = _Node.apply
_undifferentiable: Any = _Undifferentiable.apply


def _fake_run(outline_text: str, tensors: Tensors, numbers: Any, sizes: Sequence[Any]) -> Tensors:
    return _outputs(outline_text, sizes, tensors[0].device)


def _fake_ticket(*_: Any) -> torch.Tensor:
    return tickets.blank()


_define(f"run(str outline, {_PASS}) -> Tensor[]", _run, _fake_run)
_library.impl("run", _run_with_gradients, "Autograd")
_define(
    f"run_in_place(str outline, Tensor(a!) written, {_PASS}) -> Tensor",
    _run_in_place,
    lambda outline, written, *others: _fake_run(outline, *others)[0],
)
_define_lowering(f"run_module(str outline, Tensor module, {_PASS}) -> Tensor[]", _run_module)
_define_lowering("enter_autocast(int mode, bool is_outermost) -> ()", functools.partial(_lower_mark, "mark_beginning"))
_define_lowering("leave_autocast(bool grad_enabled) -> ()", functools.partial(_lower_mark, "mark_end"))

_define(f"run_forward(str outline, {_PASS}) -> Tensor[]", arenas.run_forward, _fake_run_forward)
_define(
    "run_backward(str outline, Tensor[] kept, Tensor[] upstream, SymInt[] numbers, SymInt[] sizes) -> Tensor[]",
    arenas.run_backward,
    lambda outline, kept, upstream, numbers, sizes: _gradients(outline, sizes, upstream[0].device),
)

# Inductor reads no tag of an ordered operator. It keeps these out of CUDA graphs because their first tensor and their
# result are on the host.
_define("mark_beginning(int mode, bool is_outermost) -> ()", _mark_beginning, lambda *_: None, _HOST, ordered=True)
_define("mark_end(bool grad_enabled) -> ()", _mark_end, lambda *_: None, _HOST, ordered=True)
_define(
    f"start_forward(str outline, Tensor module, {_PASS}, bool repeatable) -> Tensor",
    tickets.start_forward,
    _fake_ticket,
    _HOST,
    ordered=True,
)
_define(
    "start_backward(str outline, Tensor ticket, Tensor[] kept, Tensor[] upstream, SymInt[] sizes) -> Tensor",
    tickets.start_backward,
    _fake_ticket,
    _HOST,
    ordered=True,
)
_define(
    "take(str outline, Tensor ticket, Tensor[] tensors, SymInt[] sizes, Device device, bool gradients) -> Tensor[]",
    tickets.take,
    _fake_take,
    _HOST,
)
