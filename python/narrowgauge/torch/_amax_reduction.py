"""Delayed scaling across ranks: one all-reduce when a region ends, whichever layers each rank has run.

The ranks agree once on a place in one buffer for every module that any of them has. The buffer then carries the
region's forward amaxes and those of the backward passes before it, whose scales are first needed after it. So a
backward pass has no collective, and nothing depends on what a rank has run, or in which order.
"""

import gc
import itertools
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from narrowgauge import _arguments, _native
from narrowgauge._delayed_scaling import SLOTS
from narrowgauge._modes import Mode
from narrowgauge.torch import _pipeline, _ranks, _scaling
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._data_parallel.layouts import expert_share_of

if TYPE_CHECKING:
    from narrowgauge.torch._recipe_module import RecipeModule

_WAYS = tuple(SLOTS)
_modules: "weakref.WeakValueDictionary[int, RecipeModule]" = weakref.WeakValueDictionary()  # In order of construction.
_serials = itertools.count()
_newest = -1
_HAS_GROUPS = dist.is_available()


def enrol(module: "RecipeModule") -> None:
    """For each module that is made or copied, or is no longer what other ranks have taken it for."""
    global _newest
    if _modules.get(module._serial) is module:
        del _modules[module._serial]
    vars(module)["_serial"] = _newest = next(_serials)
    _modules[_newest] = module


def group_name(op: str, group: object) -> str | None:
    """That of an `amax_reduction_group`, or None if it has no other rank. Unlike a group, a name can be copied."""
    if group is not None and not (_HAS_GROUPS and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"{op}: amax_reduction_group is {_arguments.show(group)}. Pass a torch.distributed.ProcessGroup that holds "
            "this rank, or None for all ranks."
        )
    if not _HAS_GROUPS or (world := dist.GroupMember.WORLD) is None:
        return None
    chosen: Any = group or world
    return str(chosen.group_name) if chosen.size() >= _ranks.LEAST_RANKS else None


class _Identity(NamedTuple):
    """What makes modules of different ranks one."""

    kind: str
    products: int
    features: tuple[int | None, int | None]
    name: str | None
    sharing_ranks: int  # So a whole model that one rank also keeps shifts no ordinal of the one that they share.
    stage: int | None
    first_expert: int | None
    ordinal: int = 0  # Among the living modules that are equal in the rest.


def _identities() -> dict[_Identity, int]:
    """With the serial of each one's module."""
    seen: Counter[_Identity] = Counter()
    found = {}
    for serial, module in list(_modules.items()):
        features = getattr(module, "in_features", None), getattr(module, "out_features", None)
        experts = expert_share_of(module)
        place = module._sharing_ranks(), module._pipeline_stage, experts.first if experts else None
        alike = _Identity(module._op, module.fp8_meta["num_gemms"], features, getattr(module, "name", None), *place)
        found[alike._replace(ordinal=seen[alike])] = serial
        seen[alike] += 1
    return found


class _Exchange(NamedTuple):
    """What a reduction does, for as long as no module changes."""

    conditions: object
    rows: list[torch.Tensor]  # The newest of each history.
    places: list[torch.Tensor]  # Those rows' parts of the buffer.
    updates: list[_scaling.Update]
    has_outsiders: bool  # Modules that run under this group, and have no place.


class _Roster:
    """One group's buffer. Its first element tells whether any rank is content with the places that it has."""

    def __init__(self, group: dist.ProcessGroup, mode: Mode) -> None:
        self.mode = mode  # For the modules that have not run on this rank.
        self._agree(group)

    def _agree(self, group: dist.ProcessGroup) -> None:
        own, everyones = self._gather_identities(group)
        if any(theirs != everyones[0][0] for theirs, _ in everyones):
            gc.collect()  # A model that was dropped must not count on some ranks only.
            own, everyones = self._gather_identities(group)
        starts, size = {}, 1
        for identity in dict.fromkeys(identity for theirs, _ in everyones for identity in theirs):
            starts[identity] = size
            size += identity.products * sum(SLOTS.values())
        self._starts = {serial: starts[identity] for identity, serial in own.items()}
        on_gpu = any(wanted for _, wanted in everyones)
        self._buffer = torch.zeros(size, dtype=torch.float32, device="cuda" if on_gpu else "cpu")
        self._exchange: _Exchange | None = None
        self._newest = _newest

    def _gather_identities(self, group: dist.ProcessGroup) -> tuple[dict[_Identity, int], list[Any]]:
        own = _identities()
        states = (module.fp8_meta["scaling_fwd"] for module in list(_modules.values()) if self._ran_here(module))
        on_gpu = "cpu" not in dist.get_backend_config(group) or any(state.scale.is_cuda for state in states)
        everyones: list[Any] = [None] * group.size()
        dist.all_gather_object(everyones, (list(own), on_gpu), group)
        return own, everyones

    def _ran_here(self, module: "RecipeModule") -> bool:
        mode = module._delayed_mode
        return mode is not None and mode.amax_group == self.mode.amax_group and "scaling_fwd" in module.fp8_meta

    def reduce(self, group: dist.ProcessGroup, ways: Sequence[str]) -> None:
        exchange = self._prepared(ways)
        wants_places = exchange.has_outsiders or self._newest != _newest
        self._newest = _newest
        self._all_reduce(group, exchange, wants_places)
        # Only a rank that wants places waits for the answer. If all of them do, then all of them know it.
        if wants_places and not self._buffer[0].item():
            self._agree(group)
            exchange = self._prepared(ways)
            self._all_reduce(group, exchange, False)
        for update in exchange.updates:
            update.run()

    def _all_reduce(self, group: dist.ProcessGroup, exchange: _Exchange, wants_places: bool) -> None:
        self._buffer.zero_()
        self._buffer[0].fill_(not wants_places)
        if exchange.rows:
            torch._foreach_copy_(exchange.places, exchange.rows)
        # An overflow can leave a NaN amax. Infinity holds the scale just as it does, and is ordered.
        self._buffer.nan_to_num_(nan=torch.inf, posinf=torch.inf)
        dist.all_reduce(self._buffer, dist.ReduceOp.MAX, group)
        if exchange.rows:
            torch._foreach_copy_(exchange.rows, exchange.places)

    def _prepared(self, ways: Sequence[str]) -> _Exchange:
        conditions = _native.generation, self.mode, ways
        if self._exchange is None or self._exchange.conditions != conditions:
            self._exchange = self._prepare(conditions, ways)
        return self._exchange

    def _prepare(self, conditions: object, ways: Sequence[str]) -> _Exchange:
        rows, places, has_outsiders = [], [], False
        due: dict[str, list[_scaling.Due]] = {way: [] for way in ways}
        for serial, module in list(_modules.items()):
            start, ran = self._starts.get(serial), self._ran_here(module)
            if not ran and (start is None or module._delayed_mode is not None):
                continue  # It follows another group, or none.
            has_outsiders |= start is None
            recipe: Any = (module._delayed_mode or self.mode).delayed
            for way, state in module._states_for_reduction(recipe.amax_history_len, self._buffer.device).items():
                width = len(state.scale)
                if way in ways and (ran or state.scale.device == self._buffer.device):
                    due[way].append((state, recipe))
                    if start is not None:
                        rows.append(state.amax_history.data[0])
                        places.append(self._buffer[start : start + width])
                start = start and start + width
        updates = [_scaling.Update(due[way], way == "fwd", skips_idle=True) for way in ways]
        return _Exchange(conditions, rows, places, updates, has_outsiders)


_rosters: weakref.WeakKeyDictionary[Any, _Roster] = weakref.WeakKeyDictionary()


def group_named(name: Any) -> dist.ProcessGroup:
    return torch._C._distributed_c10d._resolve_process_group(name)


def covers(mode: Mode, groups: Sequence[dist.ProcessGroup]) -> bool:
    """Whether amax is reduced across all ranks of these groups, whose histories are then the same."""
    reducing = set() if mode.amax_group is None else {*dist.get_process_group_ranks(group_named(mode.amax_group))}
    return all({*dist.get_process_group_ranks(group)} <= reducing for group in groups)


@not_compiled
def reduce_and_update(mode: Mode) -> None:
    """Ends a region that has had a context in this mode."""
    group = group_named(mode.amax_group)
    _pipeline.check_reduction(group)
    with torch.no_grad():
        if group not in _rosters:
            _rosters[group] = _Roster(group, mode)
        roster = _rosters[group]
        roster.mode = mode
        roster.reduce(group, _WAYS)


@not_compiled
def update_gradient_scales(amax_reduction_group: dist.ProcessGroup | None = None) -> None:
    """Reduces the amaxes of the backward passes so far and updates their scales, as the next `autocast` would.

    Training does not need it. Call it on every rank of the group before you save or read the state, which is then the
    same on all of them.
    """
    name = group_name("update_gradient_scales", amax_reduction_group)
    if name is not None and (roster := _rosters.get(group := group_named(name))):
        with torch.inference_mode(False), torch.no_grad():
            roster.reduce(group, ("bwd",))


def update_all_gradient_scales(within: dist.ProcessGroup | None) -> None:
    """For every group that has reduced amax, and has no rank outside `within`."""
    if dist.is_available() and dist.is_initialized():
        ranks = set(dist.get_process_group_ranks(within or dist.group.WORLD))
        for group in [group for group in _rosters if group in dist.distributed_c10d._world.pg_group_ranks]:
            if ranks.issuperset(dist.get_process_group_ranks(group)):
                update_gradient_scales(group)
