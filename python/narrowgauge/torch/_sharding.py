"""Tensor and sequence parallelism: the ranks that share a module, and what each holds of its parameters."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from narrowgauge import _arguments, _specs
from narrowgauge._modes import Mode
from narrowgauge._specs.parallel import Sharding
from narrowgauge.torch import _amax_reduction, _ranks, _symmetric
from narrowgauge.torch._overlap import Overlap, read_overlap


def shard_marks(axis: int) -> dict[str, Any]:
    """The attributes of a parameter that each rank has a share of."""
    return {"tensor_model_parallel": True, "partition_dim": axis, "partition_stride": 1}


def replica_marks(is_partial: bool) -> dict[str, Any]:
    """Those of a parameter that all ranks have, and whose gradients have to be summed if each `is_partial`."""
    return {"sequence_parallel": is_partial}


class Parallelism(NamedTuple):
    """A module's `tp_group`, `tp_size`, `sequence_parallel`, `ub_*` and `symmetric_ar_type` options."""

    group: Any = None
    size: int = 1
    sequence: bool = False
    overlap: Overlap = Overlap()
    symmetric: str | None = None

    def __deepcopy__(self, memo: object) -> "Parallelism":
        return self  # A module's copy is shared by the same ranks.

    def with_group(self, op: str, group: Any) -> "Parallelism":
        _ranks.check_group(op, "tp_group", group)
        if group is not None and group.size() != self.size:
            raise ValueError(
                f"{op}: tp_group has {group.size()} ranks, but tp_size is {self.size}. Build it with "
                f"tp_size={group.size()}, or pass a group of {self.size}."
            )
        return self._replace(group=group)

    def share(self, op: str, name: str, whole: int) -> int:
        if whole % self.size:
            raise ValueError(
                f"{op}: {name} is {whole}, which does not divide among the {self.size} ranks. Pass a multiple of "
                f"{self.size}."
            )
        return whole // self.size

    def require_parallel_mode(self, op: str, set_parallel_mode: bool) -> None:
        if self.size > 1 and not set_parallel_mode:
            raise ValueError(
                f"{op}: set_parallel_mode is False, but there are {self.size} tensor-parallel ranks. Pass True, or "
                "leave out tp_group and tp_size."
            )

    def keywords(self, ub_name: str | None = None) -> dict[str, Any]:
        """Those that give a child with products the same options."""
        gathers, scatters, scatters_gradient, _ = self.overlap
        return {
            "tp_group": self.group,
            "tp_size": self.size,
            "sequence_parallel": self.sequence,
            "ub_overlap_ag": gathers,
            "ub_overlap_rs": scatters,
            "ub_overlap_rs_dgrad": scatters_gradient,
        } | ({"ub_name": ub_name} if ub_name else {})

    def rank(self, op: str) -> int:
        if self.group is None and self.size > 1:
            raise RuntimeError(
                f"{op}: tp_size is {self.size}, but tp_group is None. Pass one, or call set_tensor_parallel_group()."
            )
        return 0 if self.size == 1 else int(self.group.rank())

    def describe(self, op: str, split: str | None, mode: Mode, ub_name: str | None = None) -> Sharding | None:
        """That of a product whose `parallel_mode` is `split`."""
        if split is None or self.size < _ranks.LEAST_RANKS:
            return None
        self.rank(op)
        if (ranks := _ranks.ranks_of(self.group, None, self.symmetric if split == "row" else None)) is None:
            return None
        if not self.sequence:
            return Sharding(ranks, split, False)
        self._check_scales(op, mode)
        overlap = self.overlap._replace(name=ub_name) if ub_name else self.overlap
        return Sharding(ranks, split, True, *overlap.pieces(op, split, self.size, mode.spec is not None))

    def _check_scales(self, op: str, mode: Mode) -> None:
        """Codes that are gathered have one scale, so the ranks' histories must be the same."""
        if mode.spec is None or mode.delayed is None or self.size == 1:
            return
        if not _amax_reduction.covers(mode, [self.group]):
            raise ValueError(
                f"{op}: sequence_parallel is True, but DelayedScaling does not reduce amax across all of tp_group. "
                "Pass reduce_amax=True, and an amax_reduction_group that has those ranks."
            )

    def dropout(self, op: str, dropout: _specs.Dropout | None) -> _specs.Dropout | None:
        """The same dropout, for the rank's share of the rows."""
        if dropout is None or not self.sequence:
            return dropout
        return dropout._replace(part=self.rank(op), parts=self.size)


def read_parallelism(op: str, options: Mapping[str, Any]) -> Parallelism:
    """From a constructor's arguments. A group gives its own size, where `tp_size` has been left out."""
    symmetric = options.get("symmetric_ar_type")
    _arguments.choose(op, "symmetric_ar_type", symmetric, (None, *_symmetric.METHODS, "nccl"))
    group, size = options.get("tp_group"), _arguments.count(op, "tp_size", options.get("tp_size", 1), least=1)
    _ranks.check_group(op, "tp_group", group)
    if group is not None and size == 1:
        size = group.size()
    sequence = bool(options.get("sequence_parallel")) and size >= _ranks.LEAST_RANKS
    overlap = read_overlap(options)
    if any(overlap[:3]) and size > 1 and not sequence:
        raise ValueError(
            f"{op}: sequence_parallel is False, but the ub_ options overlap its all-gathers and reduce-scatters. "
            "Pass True, or leave them out."
        )
    return Parallelism(None, size, sequence, overlap, None if symmetric == "nccl" else symmetric).with_group(op, group)
