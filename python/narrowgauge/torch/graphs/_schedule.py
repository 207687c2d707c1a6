"""The order in which graphs will be replayed, which is the order to capture them in."""

import enum
import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from numbers import Real
from typing import Any, NamedTuple

from narrowgauge import _arguments

OP = "make_graphed_callables"


class Work(enum.Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHT_GRADIENTS = "weight gradient"


class Schedule(NamedTuple):
    callables: list[int]  # Which one each sample is for.
    steps: list[tuple[Work, int]]  # Each with its sample.


def in_sequence(callables: int) -> Schedule:
    """Each callable has one sample, and feeds the next."""
    return interleaved([1, -1], callables, callables)


def interleaved(order: Sequence[float], layers_per_chunk: int | Sequence[int] | None, callables: int) -> Schedule:
    """A pipeline's schedule. Samples are listed by chunk, then by microbatch, then by layer."""
    entries = [_read_entry(index, entry) for index, entry in enumerate(order)]
    chunks, microbatches = _count(entries)
    sizes = _chunk_sizes(layers_per_chunk, chunks, callables)
    starts = [0, *accumulate(sizes)]
    # Weight gradients that the order does not place may be asked for at any time before its end.
    placed = Counter(entries)
    for chunk in range(chunks):
        entries += [(Work.WEIGHT_GRADIENTS, chunk)] * (microbatches - placed[Work.WEIGHT_GRADIENTS, chunk])

    done: Counter[tuple[Work, int]] = Counter()
    steps = []
    for work, chunk in entries:
        first = starts[chunk] * microbatches + done[work, chunk] * sizes[chunk]
        samples = range(first, first + sizes[chunk])
        steps += [(work, sample) for sample in (samples if work is Work.FORWARD else reversed(samples))]
        done[work, chunk] += 1
    layers = [range(starts[chunk], starts[chunk + 1]) for chunk in range(chunks) for _ in range(microbatches)]
    return Schedule([layer for chunk in layers for layer in chunk], steps)


def _read_entry(index: int, entry: Any) -> tuple[Work, int]:
    """The work, and its chunk counted from 0."""
    if isinstance(entry, Real) and not isinstance(entry, bool) and 1 <= abs(value := float(entry)) < math.inf:
        chunk, fraction = divmod(abs(value), 1)
        if fraction == 0:
            return Work.FORWARD if value > 0 else Work.BACKWARD, int(chunk) - 1
        if fraction == 0.5 and value < 0:
            return Work.WEIGHT_GRADIENTS, int(chunk) - 1
    raise ValueError(
        f"{OP}: _order[{index}] is {_arguments.show(entry)}. Count chunks from 1, and pass c for the forward pass of "
        "chunk c, -c for its backward pass, or -c - 0.5 for its delayed weight gradients."
    )


def _count(entries: list[tuple[Work, int]]) -> tuple[int, int]:
    """The chunks and the microbatches."""
    if not entries:
        raise ValueError(f"{OP}: _order is empty. Pass the order of the passes, or None.")
    needs = {Work.BACKWARD: Work.FORWARD, Work.WEIGHT_GRADIENTS: Work.BACKWARD}
    done: Counter[tuple[Work, int]] = Counter()
    for index, (work, chunk) in enumerate(entries):
        done[work, chunk] += 1
        if work in needs and done[work, chunk] > done[needs[work], chunk]:
            raise ValueError(
                f"{OP}: _order[{index}] is a {work.value} pass of chunk {chunk + 1}, which has no {needs[work].value} "
                "pass to follow. Put that first."
            )
    chunks, microbatches = 1 + max(chunk for _, chunk in entries), max(done.values())
    for chunk in range(chunks):
        for work in (Work.FORWARD, Work.BACKWARD):
            if done[work, chunk] != microbatches:
                raise ValueError(
                    f"{OP}: _order has {microbatches} microbatches, but {done[work, chunk]} {work.value} passes of "
                    f"chunk {chunk + 1}. Give each chunk one for each microbatch."
                )
    return chunks, microbatches


def _chunk_sizes(given: int | Sequence[int] | None, chunks: int, callables: int) -> list[int]:
    each = callables // chunks if given is None else given
    listed = each if isinstance(each, Sequence) else [each] * chunks
    sizes = [_arguments.count(OP, "_num_layers_per_chunk", size) for size in listed]
    if len(sizes) != chunks or sum(sizes) != callables:
        raise ValueError(
            f"{OP}: _num_layers_per_chunk is {given!r}, but _order has {chunks} chunks and modules has {callables} "
            f"callables. Pass {chunks} counts that add up to {callables}."
        )
    return sizes
