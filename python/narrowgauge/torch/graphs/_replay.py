"""One sample's graphs, and all that the host does around their replays."""

import contextlib
import copy
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge.torch import _amax_reduction, _autocast, _scaling
from narrowgauge.torch._blocks import OwedGradients, _versions
from narrowgauge.torch._call import refuse_transforms
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._main_grad import ADDED_TO_MAIN_GRAD, main_grad_of
from narrowgauge.torch._plans import plain
from narrowgauge.torch.graphs import _memory
from narrowgauge.torch.graphs._memory import FOREVER, Lease
from narrowgauge.torch.graphs._parameters import Addresses
from narrowgauge.torch.graphs._quantized import QuantizingStage
from narrowgauge.torch.graphs._sample import Sample
from narrowgauge.torch.graphs._schedule import Work
from narrowgauge.torch.graphs._signature import MICROBATCH
from narrowgauge.torch.graphs._stages import Host, Stage, Tensors


class Replay:
    """`modes` are those of the `autocast` contexts that it may be called in. Unless it `lends`, it returns copies."""

    def __init__(self, sample: Sample, backend: Host, modes: Collection[_autocast.Mode], lends: bool) -> None:
        self.op = sample.op
        self._sample, self._backend, self._timeline = sample, backend, backend.timeline
        self._modes, self._lends = modes, lends
        self._stages: dict[Work, Stage] = {}
        self._positions: dict[Work, int] = {}
        self._payments: list[_Payment] = []

        effects, parameters = sample.effects, sample.subject.parameters
        self._parameters = [*map(parameters.original, sample.used)]
        self._flagged = [*map(parameters.original, sample.flagged)]
        self._to_main_grad = [*map(parameters.original, effects.to_main_grad.values())]
        self._weights = tuple(map(parameters.original, effects.weights.values()))
        self._addresses = Addresses(self.op, parameters)
        self._inputs_with_gradient = [i for i, each in enumerate(sample.signature.tensors) if each.requires_grad]
        # A call outside any context is a region of its own.
        quantized = [mode for mode in effects.forward_states.values() if mode.spec]
        self._own_region = _region_in(quantized[0]) if quantized else contextlib.nullcontext()

    def capture(self, work: Work) -> None:
        """The schedule calls it once for each kind of work."""
        sample = self._sample
        self._positions[work] = _memory.next_position()
        if work is Work.FORWARD:
            self._stages[work] = QuantizingStage(self._backend, sample.forward, sample.input_layouts, self._lends)
        elif work is Work.BACKWARD and sample.gradient_layouts:
            self._stages[work] = QuantizingStage(self._backend, sample.backward, sample.gradient_layouts, self._lends)
        elif work is Work.WEIGHT_GRADIENTS:
            sample.effects.owed = [(module, _mapped(owed, _memory.borrow)) for module, owed in sample.effects.owed]

    def __call__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        sample, effects = self._sample, self._sample.effects
        tensors = sample.signature.read(args, kwargs)
        is_first = self._read_microbatch(kwargs.get(MICROBATCH))
        leaves = [*[tensors[index] for index in self._inputs_with_gradient], *self._parameters]
        self._check_conditions(leaves)
        sample.signature.check_apart(tensors, sample.changed_inputs)

        for cache in effects.caches.values():
            cache.update(is_first)
        results = self._run(Work.FORWARD, tensors)
        outputs = results[: len(sample.has_gradient)]
        for index, values in zip(sample.changed_inputs, results[len(outputs) :], strict=True):
            tensors[index].detach().copy_(values)  # As in the callable, autograd does not follow the change.

        differentiates = Work.BACKWARD in self._stages and torch.is_grad_enabled()
        ends_region = self._join_region(differentiates) if effects.forward_states else False
        if differentiates:
            flight = _Flight(self, is_first, ends_region, _versions(self._weights))
            last = FOREVER if sample.subject.retains_graph else self._positions[Work.BACKWARD]
            flight.lease = self._timeline.add(Lease(self, self._positions[Work.FORWARD], last, flight.overwrite))
            outputs = _apply((flight, outputs, sample.has_gradient), *leaves)
        return sample.returned(outputs)

    def backward(self, flight: "_Flight", upstream: Tensors) -> list[torch.Tensor | None]:
        sample, effects = self._sample, self._sample.effects
        self._addresses.check()
        self._check_weights(flight)
        if flight.is_first and self._to_main_grad:  # The graph adds to them.
            torch._foreach_zero_([grad for grad in map(main_grad_of, self._to_main_grad) if grad is not None])
        pairs = zip(upstream, sample.has_gradient, strict=True)
        gradients = self._run(Work.BACKWARD, [plain(self.op, "the incoming gradient", g) for g, has in pairs if has])
        if not sample.subject.retains_graph:
            self._timeline.drop(flight.lease)
            flight.fault = "its backward pass has already run. Capture it with retain_graph_in_backward=True"
        if self._flagged:
            self._tell_megatron(gradients)
        for module, owed in effects.owed:
            self._owe(module._owed_gradients, owed, flight)
        if effects.backward_states:
            _scaling.after_backward(effects.backward_states, flight.ends_region)
        return gradients

    @contextlib.contextmanager
    def in_its_mode(self) -> Iterator[None]:
        """Gives an eager call a replay's dtype, and its recipe unless it is in an `autocast` that one would refuse."""
        is_enclosed = bool(_autocast.current.outer_modes)
        with self._sample.subject.converting(), contextlib.ExitStack() as stack:
            if not is_enclosed:
                stack.enter_context(self._own_region)
            if not is_enclosed or self._knows(_autocast.current.mode):
                stack.enter_context(self._sample.subject.autocast)
            yield

    def owes_gradients(self) -> bool:
        return bool(self._payments)

    def backward_dw(self) -> None:
        """Pays what the oldest backward pass owes, unless its modules have been asked to."""
        for payment in [each for each in self._payments if each.flight is self._payments[0].flight]:
            payment()
            payment.queue.remove(payment)

    def reset(self) -> None:
        self._timeline.evict(self)
        self._stages.clear()
        self._sample.forget()

    def _run(self, work: Work, tensors: Tensors) -> list[Any]:
        stage, position = self._stages[work], self._positions[work]
        self._timeline.make_way(position)
        if self._lends:
            self._timeline.add(Lease(self, position, FOREVER, stage.recall))
        return stage(tensors)

    def _read_microbatch(self, value: Any) -> bool:
        if value is None and self._sample.subject.caches is None:
            return False
        if not isinstance(value, bool):
            raise ValueError(
                f"{self.op}: {MICROBATCH} is {_arguments.show(value)}. Pass True or False"
                + ("." if self._sample.subject.caches is None else ", by name, since cache_quantized_params is True.")
            )
        return value

    def _knows(self, mode: _autocast.Mode) -> bool:
        return mode in self._modes or any(vars(mode) == vars(other) for other in self._modes)

    def _check_conditions(self, leaves: Tensors) -> None:
        refuse_transforms(self.op)
        self._addresses.check()
        subject, region = self._sample.subject, _autocast.current
        mode = region.mode
        if not self._knows(mode) and region.outer_modes and self._sample.effects.follows_mode:
            raise ValueError(
                f"{self.op}: it is called {_describe(mode)}, but was captured {_describe(subject.autocast._mode)}. "
                "Give make_graphed_callables the same enabled, calibrating and recipe as autocast."
            )
        misses_gradients = not subject.differentiable and torch.is_grad_enabled()
        if misses_gradients and any(leaf.requires_grad for leaf in (*leaves, *subject.parameters.trained)):
            raise RuntimeError(
                f"{self.op}: gradients are on, but it was captured without them. Call it under torch.no_grad(), "
                "or capture it outside that."
            )

    def _check_weights(self, flight: "_Flight") -> None:
        """Autograd makes this check on saved tensors, but sees none of a graph's."""
        if (versions := _versions(self._weights)) != flight.versions:
            changed = next(w for w, a, b in zip(self._weights, versions, flight.versions, strict=True) if a != b)
            name = next(name for name, each in self._sample.subject.parameters.named.items() if each is changed)
            raise RuntimeError(
                f"{self.op}: {name} has been changed in place since the forward pass, and backward reads it. "
                "Step the optimizer after backward()."
            )

    def _join_region(self, differentiates: bool) -> bool:
        """Leaves the scales to be updated as eager passes do. Returns whether this is the region's first pass."""
        region, effects = _autocast.current, self._sample.effects
        with contextlib.nullcontext() if region.outer_modes else self._own_region:
            region.forward_states.update(effects.forward_states)
            if not (differentiates and effects.backward_states):
                return False
            is_first, region.awaits_first_pass = region.awaits_first_pass, False
            return is_first

    def _tell_megatron(self, gradients: list[torch.Tensor | None]) -> None:
        """Its hooks wait for a gradient, and ignore it."""
        flagged = set(map(id, self._flagged))
        for index, parameter in enumerate(self._parameters, len(self._inputs_with_gradient)):
            if id(parameter) in flagged:
                setattr(parameter, ADDED_TO_MAIN_GRAD, True)
                if gradients[index] is None:
                    gradients[index] = torch.empty_like(parameter)

    def _owe(self, queue: deque[Any], owed: OwedGradients, flight: "_Flight") -> None:
        blocks = copy.copy(owed.blocks)
        blocks.is_first_microbatch = flight.is_first
        weights = [[*map(self._sample.subject.parameters.original, parts)] for parts in owed.weights]
        payment = _Payment(flight, queue, owed._replace(blocks=blocks, weights=weights))
        born, last = self._positions[Work.BACKWARD], self._positions[Work.WEIGHT_GRADIENTS]
        payment.lease = self._timeline.add(Lease(self, born, last, payment.move_out))
        self._payments.append(payment)
        queue.append(payment)


def _describe(mode: _autocast.Mode) -> str:
    return f"{'calibrating' if mode.calibrating else 'under'} {mode.recipe!r}" if mode.recipe else "unquantized"


def _mapped(owed: OwedGradients, function: Any) -> OwedGradients:
    kept = tuple([None if tensor is None else function(tensor) for tensor in owed.kept])
    return owed._replace(kept=kept, versions=_versions(kept))


class _Payment:
    """A module's delayed weight gradients: one native call on the graphs' memory, which adds to `.grad` in place."""

    lease: Lease

    def __init__(self, flight: "_Flight", queue: deque[Any], owed: OwedGradients) -> None:
        self.flight, self.queue, self._owed = flight, queue, owed

    def __call__(self) -> None:
        self._owed()
        self.flight.replay._timeline.drop(self.lease)
        self.flight.replay._payments.remove(self)

    def move_out(self) -> None:
        self._owed = _mapped(self._owed, _memory.copy_out)


class _Flight:
    """A forward pass that awaits its backward one."""

    lease: Lease

    def __init__(self, replay: Replay, is_first: bool, ends_region: bool, versions: list[int]) -> None:
        self.replay, self.is_first, self.ends_region = replay, is_first, ends_region
        self.versions = versions  # Of the products' weights.
        self.fault: str | None = None

    def overwrite(self) -> None:
        self.fault = (
            "what its forward pass saved is gone, since a graph in its pool has been replayed out of order, or reset. "
            "Call graphs in the order of their capture, and pass _order to have several microbatches under way"
        )


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: tuple[_Flight, Tensors, Sequence[bool]], *_: torch.Tensor) -> Any:
        ctx.flight, outputs, has_gradient = request
        ctx.mark_non_differentiable(*[output for output, has in zip(outputs, has_gradient, strict=True) if not has])
        return tuple(outputs)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        flight: _Flight = ctx.flight
        op = flight.replay.op
        if torch.is_grad_enabled():
            raise _arguments.no_second_derivative(op)
        if flight.fault:
            raise RuntimeError(f"{op}: {flight.fault}.")
        return None, *flight.replay.backward(flight, upstream)


_apply: Any = super(torch.autograd.Function, _Node).apply  # As in `_call`.


def _region_in(mode: _autocast.Mode) -> _autocast.autocast:
    group = None if mode.reducing is None else _amax_reduction.group_named(mode.reducing.amax_group)
    return _autocast.autocast(recipe=mode.recipe, amax_reduction_group=group)
