"""The `cp_*` options of attention, and what a call may ask of ranks that share its sequences."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from narrowgauge import _arguments, _specs
from narrowgauge._modes import Mode
from narrowgauge._specs.parallel import Context
from narrowgauge.torch import _amax_reduction, _ranks
from narrowgauge.torch._compiler import is_tracing
from narrowgauge.torch._context import read_groups
from narrowgauge.torch.attention._request import Request

_TYPES = "p2p", "all_gather", "a2a", "a2a+p2p"
_SHARE = "the share of [queries, batch, keys]"  # As in src/layers/context_attention.cpp.
_Sides = tuple[Any, Any]  # Of the queries, and of the keys.


class ContextParallelism(NamedTuple):
    """src/layers/context.h has the two levels. A level whose group has nothing to tell is None."""

    comm_type: str = "p2p"
    heads_group: Any = None
    keys_group: Any = None
    size: int = 1
    rank: int = 0

    def __deepcopy__(self, memo: object) -> "ContextParallelism":
        return self  # A module's copy is shared by the same ranks.

    @property
    def is_on(self) -> bool:
        return self.heads_group is not None or self.keys_group is not None

    def _groups(self) -> list[Any]:
        return [group for group in (self.heads_group, self.keys_group) if group is not None]

    def check_heads(self, op: str, queries: int, keys: int) -> None:
        """They are those of one tensor-parallel rank."""
        ranks = 1 if self.heads_group is None else self.heads_group.size()
        for name, heads in (("num_attention_heads", queries), ("num_gqa_groups", keys)):
            if heads % ranks:
                raise ValueError(
                    f"{op}: {name} leaves this rank {heads} heads, which cp_comm_type '{self.comm_type}' cannot divide "
                    f"among {ranks} ranks. Use 'p2p', or 'a2a+p2p' with a first group whose size divides {keys}."
                )

    def check_call(
        self, op: str, request: Request, layout: str, tokens: _Sides, cross: bool, angles: _Sides = (None, None)
    ) -> None:
        """`tokens` are tensors that have those of each side, and `angles` RoPE's. Every rank raises, or none."""
        queries, keys = tokens
        self._check_options(op, request, layout)
        packed = layout == "thd"
        if min(queries.ndim, keys.ndim) < 2:
            return  # The pass says what shape it takes.
        axis = int(layout == "bshd")
        shape = queries.shape[axis], 1 if packed else queries.shape[1 - axis], keys.shape[axis]
        try:
            self._check_lengths(op, request, layout, tokens, cross, angles)
        except ValueError:
            # Ranks with other lengths may find no fault. They are on their way to this comparison.
            if not is_tracing():
                _ranks.compare_across(self._groups(), op, _SHARE, queries.device, shape)
            raise

    def _check_options(self, op: str, request: Request, layout: str) -> None:
        if request.inference_params is not None:
            raise NotImplementedError(
                f"{op}: inference_params is given, but context-parallel ranks have no shared cache. Call "
                "set_context_parallel_group(None, None, None) first."
            )
        for name, tensor in (
            (request.names.tensor, request.attention_mask),
            ("core_attention_bias", request.core_attention_bias),
        ):
            if tensor is not None and layout == "thd":
                raise NotImplementedError(
                    f"{op}: {name} is {_arguments.show(tensor)}, but cp_group is set and the format is 'thd'. Use "
                    "'sbhd' or 'bshd'."
                )

    def _check_lengths(
        self, op: str, request: Request, layout: str, tokens: _Sides, cross: bool, angles: _Sides
    ) -> None:
        sequences = request.sequences(op, layout, cross)
        lengths = [tensor.shape[layout == "bshd"] for tensor in tokens]
        masks = request.padding_masks(op, cross)
        sides = zip(("queries", "keys"), tokens, lengths, sequences, masks, angles, strict=True)
        for side, tensor, length, offsets, mask, table in sides:
            if layout != "thd" and length % 2:
                raise ValueError(
                    f"{op}: the {side} have a length of {length} on each of the {self.size} ranks of cp_group, which "
                    f"is not two equal chunks. Pad the whole sequence to a multiple of {2 * self.size}."
                )
            longest = 0 if offsets is None else offsets.check(op, tensor, -1, layout, {}, self.size)
            if layout != "thd":
                _check_padding(op, request.names.tensor, mask, side, length * self.size)
                _check_angles(op, table, length * self.size)
            elif offsets is not None and offsets.offsets.is_cpu and not is_tracing():
                _check_angles(op, table, longest)
        if self.keys_group is None or not request.has_diagonal(op):
            return
        of_queries, of_keys = sequences
        differ = of_queries is not of_keys and (of_queries is None or of_keys is None or of_queries.differs(of_keys))
        differ = differ or masks[0] is not masks[1]
        if lengths[0] != lengths[1] or differ or (cross and of_queries and of_keys and not of_queries.is_same(of_keys)):
            raise ValueError(
                f"{op}: queries and keys have other lengths, cu_seqlens or padding masks, but cp_comm_type "
                f"'{self.comm_type}' needs the same under a causal mask, a window or ALiBi. Use 'a2a'."
            )

    def describe(self, op: str, mode: Mode, fp8: _specs.Fp8Attention | None) -> Context | None:
        if not self.is_on:
            return None
        if fp8 is not None and fp8.input.scaling == "delayed" and self.size > 1:
            self._check_scales(op, mode)
        return self._levels()

    def _levels(self) -> Context:
        heads, keys = _ranks.ranks_of(self.heads_group, self.keys_group), _ranks.ranks_of(self.keys_group)
        return Context(heads, keys, self.comm_type == "all_gather")

    def _check_scales(self, op: str, mode: Mode) -> None:
        """Codes that travel have one scale, so the ranks' histories must be the same."""
        if not _amax_reduction.covers(mode, self._groups()):
            raise ValueError(
                f"{op}: attention is in FP8, but DelayedScaling does not reduce amax across all of cp_group. Pass "
                "reduce_amax=True, and an amax_reduction_group that has those ranks."
            )

    def positions(self, positions: _specs.Positions) -> _specs.Positions:
        """RoPE's, for the rank's share."""
        return positions._replace(cp_size=self.size, cp_rank=self.rank)

    def dropout(self, dropout: _specs.Dropout | None) -> _specs.Dropout | None:
        """The ranks drop different elements, even from one seed, and the same sequences, even from several."""
        if dropout is None or self.size == 1:
            return dropout
        part, parts = self.rank * dropout.parts + dropout.part, self.size * dropout.parts
        return dropout._replace(part=part, parts=parts, context=self._levels() if dropout.path_probability else None)


def _check_padding(op: str, name: str, mask: Any, side: str, length: int) -> None:
    if isinstance(mask, torch.Tensor) and mask.ndim and mask.shape[-1] != length:
        raise ValueError(
            f"{op}: {name} has shape {list(mask.shape)}, but the ranks of cp_group share {length} {side}. Pass the "
            "padding mask of the whole sequences."
        )


def _check_angles(op: str, table: Any, length: int) -> None:
    """RoPE itself would raise only on the ranks that have the last positions."""
    if isinstance(table, torch.Tensor) and table.ndim and table.shape[0] < length:
        raise ValueError(
            f"{op}: rotary_pos_emb has {table.shape[0]} positions, but the ranks of cp_group share a sequence of "
            f"{length}. Pass the angles of the whole."
        )


def _members(groups: list[Any]) -> set[int]:
    return {rank for group in groups for rank in dist.get_process_group_ranks(group)}


def read_context(op: str, cp_group: Any, global_ranks: Any, stream: Any, comm_type: str) -> ContextParallelism:
    """The group tells its own ranks, and its back end has its own stream. So those two are only checked."""
    _arguments.choose(op, "cp_comm_type", comm_type, _TYPES)
    size, rank = read_groups(op, cp_group)
    if stream is not None and not isinstance(stream, torch.Stream | torch.cuda.Stream):
        raise TypeError(f"{op}: cp_stream is of type {type(stream).__name__}. Pass a CUDA stream, or None.")
    if cp_group is None:
        return ContextParallelism(comm_type)
    is_pair = isinstance(cp_group, list | tuple)
    if is_pair != (comm_type == "a2a+p2p"):
        raise ValueError(
            f"{op}: cp_comm_type is '{comm_type}', but cp_group is {'a pair' if is_pair else 'one group'}. Pass a pair "
            "of groups with 'a2a+p2p', and only then."
        )
    groups = [*cp_group] if is_pair else [cp_group]
    members = _members(groups)
    if is_pair and len(members) != groups[0].size() + groups[1].size() - 1:
        raise ValueError(
            f"{op}: cp_group has the ranks {[sorted(_members([group])) for group in groups]}. Pass two groups that "
            "have only this rank in common."
        )
    if global_ranks is not None and not (len(global_ranks) == size and members <= {*global_ranks}):
        raise ValueError(
            f"{op}: cp_global_ranks is {global_ranks}, but cp_group has {size} ranks, with {sorted(members)} among "
            "them. Pass its ranks, or None."
        )
    levels = groups if is_pair else [cp_group, None] if comm_type == "a2a" else [None, cp_group]
    heads, keys = (None if group is None or group.size() < _ranks.LEAST_RANKS else group for group in levels)
    return ContextParallelism(comm_type, heads, keys, size, rank)
