"""Runs a script of steps through a cache, and compares each new token with one full pass over its sequence."""

import itertools
from typing import NamedTuple

import pytest
import torch

import narrowgauge.torch as ng

both_caches = pytest.mark.parametrize("paged", [False, True], ids=["contiguous", "paged"])
all_layouts = pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])

BATCH, CAPACITY, PAGE = 4, 22, 4


class Rollback(NamedTuple):
    rejected: dict


# Uneven prompts, plain decoding, a leaver before others, joiners, a new order, a sequence that sits a step out,
# rejected guesses across a page's edge, an id that comes back as a new sequence, and a sequence that fills its row.
SCRIPT = [
    {"a": 5, "b": 9, "c": 1},
    {"a": 1, "b": 1, "c": 1},
    {"b": 1, "c": 1, "d": 7},
    {"e": 2, "d": 1, "b": 0, "c": 3},
    {"c": 4, "e": 4, "d": 4, "b": 4},
    Rollback({"c": 3, "e": 6, "b": 1, "d": 0}),
    {"c": 2, "e": 1, "d": 1, "b": 1},
    {"a": 3, "b": 7},
]


def make_cache(device, paged, heads=2, size=16, dtype=torch.float32, kind=ng.InferenceParams, **options):
    """The paged one has fewer pages than SCRIPT ever uses, so it has to take them back."""
    pages = {"is_paged": True, "page_size": PAGE, "total_num_pages": 12} if paged else {}
    return kind(BATCH, CAPACITY, heads, size, dtype, device=device, **pages | options)


def batched(sequences, layout, spare=0):
    """With NaN for padding, and `spare` more rows and sequences of it."""
    if layout == "thd":
        return torch.cat([*sequences, sequences[0].new_full((spare, *sequences[0].shape[1:]), torch.nan)])
    shape = min(len(sequences) + spare, BATCH), max(map(len, sequences)) + spare, *sequences[0].shape[1:]
    batch = sequences[0].new_full(shape, torch.nan)
    for row, sequence in zip(batch, sequences, strict=False):
        row[: len(sequence)] = sequence
    return batch if layout == "bshd" else batch.transpose(0, 1).contiguous()


def unbatched(batch, layout, counts):
    if layout == "thd":
        return [batch[start:end] for start, end in itertools.pairwise(itertools.accumulate(counts, initial=0))]
    rows = batch if layout == "bshd" else batch.transpose(0, 1)
    return [row[:count] for row, count in zip(rows, counts, strict=False)]


@torch.no_grad()
def check_decoding(cache, layout, width, step, full_pass, script=SCRIPT, tolerance=2e-5, spare=0):
    """`step(x)` takes a batch of new tokens, and `full_pass(x)` one whole sequence, as [length, width] on the CPU."""
    histories = {}
    for counts in script:
        if isinstance(counts, Rollback):
            cache.rollback(counts.rejected)
            histories = {key: x[: len(x) - counts.rejected.get(key, 0)] for key, x in histories.items()}
            continue
        new = {key: torch.randn(count, width).to(cache.dtype) for key, count in counts.items()}
        histories = {key: torch.cat([histories.get(key, x[:0]), x]) for key, x in new.items()}
        cache.pre_step(counts)
        assert list(cache.sequences.items()) == [(key, len(x)) for key, x in histories.items()]

        out = step(batched(list(new.values()), layout, spare).to(cache.device)).cpu()

        for (key, x), rows in zip(histories.items(), unbatched(out, layout, counts.values()), strict=True):
            if counts[key]:
                expected = full_pass(x)[-counts[key] :].double()
                torch.testing.assert_close(rows.double(), expected, rtol=tolerance, atol=tolerance)
