"""The parts of a step that need more than a rank's shards: the gradients' norm, Muon's matrices and the clip."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from narrowgauge._specs import optimizer as specs
from narrowgauge.torch import _ranks
from narrowgauge.torch._data_parallel.layouts import Layout, is_dtensor, local
from narrowgauge.torch._plans import Description


def local_gradient(gradient: Any, param: Any) -> Any:
    """Tensor parallelism can leave a replicated parameter a gradient that is still to be summed."""
    if is_dtensor(gradient) and is_dtensor(param) and gradient.placements != param.placements:
        gradient = gradient.redistribute(placements=param.placements)
    gradient = local(gradient)
    return gradient.wait() if hasattr(gradient, "wait") else gradient


class _Norm:
    """That of a list of tensors."""

    def __init__(self, op: str, count: int) -> None:
        self._description = Description(op, ["a gradient"] * count)
        self._description.spec = specs.NormTensorsPass(tuple(range(count)), False, None, None)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        plan, slots = self._description.run(tuple(tensors))
        norm: torch.Tensor = plan.results(slots)[0]
        return norm


class GradientNorm:
    """Counts each element once, and is the same on every rank: it is the norm of the ranks' norms, in their order."""

    def __init__(self, op: str, layouts: Sequence[Layout], pipelines: Sequence[dist.ProcessGroup]) -> None:
        self._pipelines = pipelines  # They come last, since stages may have parameters of different kinds.
        alike: dict[tuple[dist.ProcessGroup, ...], list[int]] = {}
        for place, layout in enumerate(layouts):
            alike.setdefault(layout.groups + ((layout.experts,) if layout.experts else ()), []).append(place)
        self._kinds = [(groups, places, _Norm(op, len(places))) for groups, places in alike.items()]
        self._of_ranks, self._of_kinds = _Norm(op, 1), _Norm(op, len(alike))

    def __call__(self, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        norms = [
            self._across(groups, measure([gradients[place] for place in places]))
            for groups, places, measure in self._kinds
        ]
        return self._across(self._pipelines, self._of_kinds(norms))[0]

    def _across(self, groups: Sequence[dist.ProcessGroup], norm: torch.Tensor) -> torch.Tensor:
        for group in groups:
            _ranks.all_gather(everyones := norm.new_empty(group.size()), norm, group)
            norm = self._of_ranks([everyones])
        return norm


class Direction(NamedTuple):
    """A rank's part of a matrix's momentum, which becomes its part of the step."""

    values: torch.Tensor
    layout: Layout
    iteration: specs.NewtonSchulz

    def orthogonalize(self, op: str) -> None:
        description = Description(op, ["a matrix"])
        description.spec = specs.OrthogonalizePass(0, self.iteration)
        plan, slots = description.run((self.layout.gathered(self.values),))
        self.values.copy_(self.layout.part_of(plan.results(slots)[0]))


class ShardedClip(NamedTuple):
    """The QK clip of the DTensor `holder[key]`, whose shards may cut through heads."""

    holder: Any
    key: Any
    max_logit: torch.Tensor
    spec: specs.QkClip

    def run(self, op: str) -> None:
        tensor = self.holder[self.key]
        layout, description = Layout(tensor, None), Description(op, ["a projection", "max_logit"])
        description.spec = self.spec
        whole = layout.gathered(local(tensor).detach())
        description.run((whole, self.max_logit))
        local(tensor).copy_(layout.part_of(whole))
