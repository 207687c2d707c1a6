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

from narrowgauge._specs import text
from narrowgauge._specs.outline import Differentiation, Local, Outline, WholePass
from narrowgauge.torch import _autocast
from narrowgauge.torch._tracing import handles, layouts, planning, running, tickets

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


def _outputs(outline_text: str, tensors: Tensors, sizes: Sequence[Any]) -> Tensors:
    declared = running.read(outline_text).outputs
    shapes = layouts.shapes_of(declared, sizes)
    return [layouts.empty(layout, shape, tensors[0].device) for layout, shape in zip(declared, shapes, strict=True)]


def _run(outline_text: str, tensors: Tensors, numbers: list[int], sizes: list[int]) -> Tensors:
    outputs = running.run_pass(outline_text, None, tensors, numbers)
    return running.as_declared(running.read(outline_text), outputs, sizes)


def _run_with_gradients(outline_text: str, tensors: Tensors, numbers: list[int], sizes: list[int]) -> Tensors:
    wanted = tuple([slot for slot, t in enumerate(tensors) if t.requires_grad]) if torch.is_grad_enabled() else ()
    if not wanted:
        with torch._C._AutoDispatchBelowAutograd():
            outputs: Tensors = ops.run.default(outline_text, tensors, numbers, sizes)
            return outputs
    work = running.read(outline_text).work
    if isinstance(work, WholePass) and work.backward is None:
        return [*_Undifferentiable.apply(outline_text, numbers, sizes, *tensors)]
    key = outline_text, wanted, tuple(map(planning.meta_of, tensors)), tuple(numbers)
    is_symbolic = any(isinstance(size, torch.SymInt) for t in tensors for size in (*t.shape, *t.stride(), *numbers))
    differentiated = (_differentiated.__wrapped__ if is_symbolic else _differentiated)(*key)
    return [*_Node.apply(differentiated, None, numbers, sizes, *tensors)]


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
        return [*_Node.apply(outline_text, module, numbers, sizes, *tensors)]
    with torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext(), _never_recomputed():
        outputs: Tensors = ops.forward.default(outline_text, module, tensors, numbers, sizes, False)
        return outputs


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
        node.meta.pop("recompute", None)
        node.meta.pop("ac_graph_id", None)


def _fake_forward(
    outline_text: str, module: Any, tensors: Tensors, numbers: Any, sizes: Sequence[Any], repeatable: bool
) -> Tensors:
    outputs = [] if repeatable else _outputs(outline_text, tensors, sizes)
    return outputs if running.read(outline_text).differentiation is None else [*outputs, tickets.blank()]


def _fake_backward(outline_text: str, ticket: Any, kept: Any, upstream: Tensors, sizes: Sequence[Any]) -> Tensors:
    declared = _differentiation(running.read(outline_text)).gradients
    shapes = layouts.shapes_of([gradient.layout for gradient in declared], sizes)
    return [layouts.empty(each.layout, shape, upstream[0].device) for each, shape in zip(declared, shapes, strict=True)]


def _differentiation(outline: Outline) -> Differentiation:
    assert outline.differentiation is not None, "only a pass that has a backward one makes a node"
    return outline.differentiation


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outline_text: str, module: Any, numbers: Any, sizes: Any, *tensors: torch.Tensor) -> Any:
        outline = running.read(outline_text)
        declared = _differentiation(outline)
        is_checkpointed = "ac_graph_id" in traceback.get_current_meta()
        with _never_recomputed():
            *outputs, ticket = ops.forward.default(outline_text, module, tensors, numbers, sizes, is_checkpointed)
        if is_checkpointed:
            *outputs, ticket = ops.take.default(outline_text, ticket, tensors, sizes)
        visible = *tensors, *outputs
        ctx.save_for_backward(ticket, *[visible[position] for position in declared.kept])
        ctx.mark_non_differentiable(*outputs[outline.results :])
        ctx.outline_text = outline_text
        ctx.sizes = [size for each in declared.gradients for size in each.shape or tensors[each.parts[0].tensor].shape]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        outline = running.read(ctx.outline_text)
        if torch.is_grad_enabled():
            raise NotImplementedError(
                f"{outline.op}: create_graph is True, but there is no second derivative. Leave it out."
            )
        ticket, *kept = ctx.saved_tensors
        wholes = ops.backward.default(ctx.outline_text, ticket, kept, upstream[: outline.results], ctx.sizes)
        gradients: list[Any] = [None] * (len(ctx.needs_input_grad) - 4)
        for gradient, whole in zip(_differentiation(outline).gradients, wholes, strict=True):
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


_define(f"run(str outline, {_PASS}) -> Tensor[]", _run, lambda outline, t, _, sizes: _outputs(outline, t, sizes))
_library.impl("run", _run_with_gradients, "Autograd")
_define(
    f"run_in_place(str outline, Tensor(a!) written, {_PASS}) -> Tensor",
    _run_in_place,
    lambda outline, written, tensors, numbers, sizes: _outputs(outline, tensors, sizes)[0],
)
_define_lowering(f"run_module(str outline, Tensor module, {_PASS}) -> Tensor[]", _run_module)
_define_lowering("enter_autocast(int mode, bool is_outermost) -> ()", functools.partial(_lower_mark, "mark_beginning"))
_define_lowering("leave_autocast(bool grad_enabled) -> ()", functools.partial(_lower_mark, "mark_end"))

_define("mark_beginning(int mode, bool is_outermost) -> ()", _mark_beginning, lambda *_: None, _HOST, ordered=True)
_define("mark_end(bool grad_enabled) -> ()", _mark_end, lambda *_: None, _HOST, ordered=True)
_define(
    f"forward(str outline, Tensor? module, {_PASS}, bool repeatable) -> Tensor[]",
    tickets.forward,
    _fake_forward,
    _HOST,
    ordered=True,
)
_define(
    "take(str outline, Tensor ticket, Tensor[] tensors, SymInt[] sizes) -> Tensor[]",
    tickets.take,
    lambda outline, ticket, tensors, sizes: [*_outputs(outline, tensors, sizes), tickets.blank()],
    _HOST,
)
_define(
    "backward(str outline, Tensor ticket, Tensor[] kept, Tensor[] upstream, SymInt[] sizes) -> Tensor[]",
    tickets.backward,
    _fake_backward,
    _HOST,
    ordered=True,
)
