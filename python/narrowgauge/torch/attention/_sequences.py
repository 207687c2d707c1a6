"""Where the sequences of a batch lie, from `cu_seqlens_*`.

Offsets on a GPU are never read back, so that the host does not wait; the kernels clamp them to the tensors. Offsets
on the CPU are checked, whichever device computes, except in a compiled graph.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from narrowgauge import _arguments, _specs
from narrowgauge._plans import next_power_of_two
from narrowgauge._specs.outline import PowerOfTwo
from narrowgauge.torch._call import Call
from narrowgauge.torch._compiler import is_tracing
from narrowgauge.torch._plans import Inputs, plain


class Sequences(NamedTuple):
    """The arguments that describe the queries, or the keys."""

    side: str  # "q" or "kv"
    offsets: torch.Tensor
    padded_offsets: torch.Tensor | None
    max_seqlen: int | None
    has_gaps: bool | None  # `pad_between_seqs`

    def is_same(self, other: "Sequences") -> bool:
        return self.offsets is other.offsets and self.padded_offsets is other.padded_offsets

    def differs(self, other: "Sequences") -> bool:
        """As far as the host can see."""
        pairs = (self.offsets, other.offsets), (self._starts(), other._starts())
        return not is_tracing() and any(a.is_cpu and b.is_cpu and a.tolist() != b.tolist() for a, b in pairs)

    def check(
        self, op: str, tokens: torch.Tensor, axis: int, layout: str, scores: Mapping[str, Any], ranks: int
    ) -> int:
        """Returns the longest sequence's length, or a bound on it, or 0 if neither is known.

        `tokens` is the tensor that the sequences divide, of which each of `ranks` has one. `scores` are the call's mask
        and bias, by name, and `axis` is the one of theirs that these sequences index.
        """
        name, padded = f"cu_seqlens_{self.side}", self.padded_offsets
        self._check_arguments(op, name, layout)
        if not self.offsets.is_cpu or is_tracing() or tokens.ndim < 2:
            return 0 if self.max_seqlen is None else self.max_seqlen
        lengths = _differences(op, name, self.offsets)
        longest = max(lengths, default=0)
        if self.max_seqlen is not None and self.max_seqlen < longest:
            raise ValueError(
                f"{op}: max_seqlen_{self.side} is {self.max_seqlen}, but a sequence has {longest} tokens. Pass that "
                "or more."
            )
        if layout != "thd":
            _check_length(op, name, longest, tokens.shape[layout == "bshd"] * ranks)
            return longest
        _check_end(op, name, sum(lengths), len(tokens) * ranks)
        if padded is not None and padded.is_cpu:
            _check_starts(
                op, name, lengths, _differences(op, f"{name}_padded", padded), len(tokens) * ranks, self.has_gaps
            )
        if ranks > 1 and (starts := self._starts()).is_cpu:
            _check_chunks(op, name if starts is self.offsets else f"{name}_padded", starts, ranks)
        for scores_name, tensor in scores.items():
            _check_covers(op, scores_name, tensor, axis, longest)
        return longest

    def _check_arguments(self, op: str, name: str, layout: str) -> None:
        offsets, padded = self.offsets, self.padded_offsets
        _check_type(op, name, offsets)
        if padded is None:
            if self.has_gaps:
                raise ValueError(
                    f"{op}: pad_between_seqs is True, but {name}_padded is None. Pass where each sequence starts, in "
                    "the format 'thd'."
                )
            return
        if layout != "thd":
            raise ValueError(
                f"{op}: {name}_padded is {_arguments.show(padded)}, but in the format '{layout}' each sequence has "
                "its own row of the batch. Leave it out, or use 'thd'."
            )
        _check_type(op, f"{name}_padded", padded)
        if padded.shape != offsets.shape:
            raise ValueError(
                f"{op}: {name}_padded has {len(padded)} entries, and {name} has {len(offsets)}. Pass as many of each."
            )

    def describe(self, inputs: Inputs, layout: str, longest: int) -> _specs.Extents:
        op, name, device = inputs.op, f"cu_seqlens_{self.side}", inputs.tensors[0].device
        starts = cumulative = inputs.add(name, _on_device(op, name, self.offsets, device))
        if layout != "thd":
            return _specs.Extents(cumulative=cumulative)
        if (padded := self._starts_after_gaps()) is not None:
            starts = inputs.add(f"{name}_padded", _on_device(op, f"{name}_padded", padded, device))
        # A plan depends on this hint, so nearby lengths share one.
        hint: Any = PowerOfTwo(longest) if is_tracing() else longest and next_power_of_two(longest)
        return _specs.Extents(cumulative=cumulative, starts=starts, longest=hint)

    def starts_on(self, op: str, device: torch.device) -> torch.Tensor:
        """The row at which each packed sequence begins, and then the last one's end."""
        name = f"cu_seqlens_{self.side}"
        self._check_arguments(op, name, "thd")
        return _on_device(op, name, self._starts(), device)

    def positions(self, call: Call) -> _specs.Positions:
        """Those of packed tokens, for RoPE. Padding has none, so the angles need not cover it."""
        name = f"cu_seqlens_{self.side}"
        starts = call.add(name, self.starts_on(call.op, call.device))
        if self._starts_after_gaps() is None:
            return _specs.Positions(offsets=starts)
        lengths = call.add(name, _on_device(call.op, name, self.offsets, call.device))
        return _specs.Positions(offsets=starts, cu_lengths=lengths)

    def _starts(self) -> torch.Tensor:
        padded = self._starts_after_gaps()
        return self.offsets if padded is None else padded

    def _starts_after_gaps(self) -> torch.Tensor | None:
        """None if the sequences are known to follow each other."""
        return None if self.padded_offsets is self.offsets or self.has_gaps is False else self.padded_offsets


def _check_type(op: str, name: str, offsets: torch.Tensor) -> None:
    if plain(op, name, offsets).dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{op}: {name} has dtype {offsets.dtype}. Convert it to int32.")
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(f"{op}: {name} has shape {list(offsets.shape)}. Pass 0, and then the end of each sequence.")


def _differences(op: str, name: str, offsets: torch.Tensor) -> list[int]:
    values = offsets.tolist()
    if values[0] != 0:
        raise ValueError(f"{op}: {name}[0] is {values[0]}. Start the offsets at 0.")
    for index, (start, end) in enumerate(pairwise(values), 1):
        if end < start:
            raise ValueError(f"{op}: {name}[{index}] is {end}, after {start}. Pass offsets that never fall.")
    return [end - start for start, end in pairwise(values)]


def _check_length(op: str, name: str, longest: int, rows: int) -> None:
    if longest > rows:
        raise ValueError(
            f"{op}: {name} has a sequence of {longest} tokens, but the tensor's length is {rows}. Pass the running "
            "sum of the real lengths."
        )


def _check_end(op: str, name: str, end: int, tokens: int) -> None:
    if end > tokens:
        raise ValueError(f"{op}: {name} ends at {end}, but there are {tokens} tokens. Pass offsets within them.")


def _check_starts(op: str, name: str, lengths: list[int], rooms: list[int], tokens: int, has_gaps: bool | None) -> None:
    _check_end(op, f"{name}_padded", sum(rooms), tokens)
    for index, (length, room) in enumerate(zip(lengths, rooms, strict=True)):
        if length > room:
            raise ValueError(
                f"{op}: {name}_padded leaves {room} rows for sequence {index}, which has {length} tokens in {name}. "
                "Leave it that many or more."
            )
    if has_gaps is False and lengths[:-1] != rooms[:-1]:
        raise ValueError(
            f"{op}: pad_between_seqs is False, but {name}_padded leaves padding between sequences. Pass True or None."
        )


def _check_chunks(op: str, name: str, starts: torch.Tensor, ranks: int) -> None:
    for index, room in enumerate(_differences(op, name, starts)):
        if room % (2 * ranks):
            raise ValueError(
                f"{op}: by {name}, sequence {index} has {room} tokens, which do not divide into two chunks for each of "
                f"the {ranks} ranks of cp_group. Pad it to a multiple of {2 * ranks}, and pass the padded offsets too."
            )


def _check_covers(op: str, name: str, scores: Any, axis: int, longest: int) -> None:
    if isinstance(scores, torch.Tensor) and scores.ndim >= -axis and 1 != scores.shape[axis] < longest:
        raise ValueError(
            f"{op}: {name} has shape {list(scores.shape)}, but a sequence has {longest} tokens. Pass one that "
            "broadcasts to [sequences, heads, max_seqlen_q, max_seqlen_kv]."
        )


def _on_device(op: str, name: str, offsets: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As int32, and moved if they are on the CPU and `device` is a GPU."""
    if not offsets.is_cpu or device.type != "cuda":
        return offsets if offsets.dtype is torch.int32 else offsets.int()
    if not is_tracing() and torch.cuda.is_current_stream_capturing():
        raise ValueError(f"{op}: {name} is on the CPU, but a graph is being captured. Move it to {device}.")
    # The caller may change pinned memory before the transfer has read it, so that goes through a copy.
    return offsets.to(torch.int32, copy=True).to(device, non_blocking=True)
