"""Runs a module's pass in a checkpointed region, so that a later run repeats it bit for bit and changes no state.

The first run leaves its description, which holds the recipe, the training mode and the use of the weight cache. A
later run takes that in place of whatever holds by then.
"""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from narrowgauge.torch import _autocast, _offloaded, _regions, _scaling
from narrowgauge.torch._compiler import compiled_as
from narrowgauge.torch._regions import Place
from narrowgauge.torch._repeats import LookUp

if TYPE_CHECKING:
    from narrowgauge.torch._blocks import Blocks

_Value = TypeVar("_Value")


class Record(NamedTuple):
    blocks: "Blocks"
    options: Any  # Those of the call.
    look_ups: list[LookUp]  # One for each slot after the call's own.
    ends_region: bool
    # A reentrant checkpoint has a backward() of its own. Gradients' scales wait for the end of the outermost one.
    backward_run: _scaling.BackwardRun | None = None


@compiled_as(lambda key, value: value)
def as_at_first(key: Hashable, value: _Value) -> _Value:
    """Returns `value`, which must be true. In a later run, it returns the one that the first run gave here."""
    place = _regions.find()
    if place is None:
        return value
    value = place.take(key) or value
    place.leave(key, value)
    return value


def _mode_in_graph(owner: Hashable) -> _autocast.Mode:
    from narrowgauge.torch._tracing import calls

    return calls.mode_for(owner)


@compiled_as(_mode_in_graph)
def mode_for(owner: Hashable) -> _autocast.Mode:
    """That of the enclosing `autocast`, for an `owner` that needs it before its pass. A later run gets the first's."""
    return as_at_first((owner, "mode"), _autocast.current.mode)


def next_mode(owner: Hashable) -> _autocast.Mode:
    """That in which the next pass of `owner` will run. Asking changes nothing."""
    place = _regions.find()
    records = place.repeated.upcoming(owner) if place and place.repeated else ()
    return next((record.blocks.mode for record in records if isinstance(record, Record)), _autocast.current.mode)


@_regions.outside_selection
def run_first(
    place: Place, owner: Hashable, blocks: "Blocks", inputs: Sequence[torch.Tensor], options: Any
) -> tuple[torch.Tensor, ...]:
    look_ups, held = blocks.look_ups(), []
    for index, look_up in enumerate(look_ups):
        if place.first_runs and (rule := blocks.repeats.get(len(inputs) + index)):
            tensor, look_ups[index] = rule(look_up)
        else:
            tensor = look_up()
        held.append(tensor)
    plan, slots = blocks.run((*inputs, *held), torch.is_grad_enabled())
    if _offloaded.current.layer is not None:  # The module holds these, so a copy would free nothing.
        _offloaded.keep_on_device(*held, *plan.weight_caches(slots))
    ends_region = blocks.leave_state(plan, slots, bool(plan.differentiated) or place.defers_gradients)
    place.leave(owner, Record(blocks, options, look_ups, ends_region))
    return blocks.results(plan, slots, ends_region)


@_regions.outside_selection
def run_again(
    place: Place, owner: Hashable, record: Record, inputs: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    blocks = record.blocks
    if place.repeats_reentrantly and blocks.backward_states and record.backward_run is None:
        record = record._replace(backward_run=_scaling.backward_run())
    place.leave(owner, record)
    plan, slots = blocks.run((*inputs, *[look_up() for look_up in record.look_ups]), torch.is_grad_enabled())
    return blocks.results(plan, slots, record.ends_region, record.backward_run)
