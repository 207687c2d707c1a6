"""`m_splits`: how many consecutive rows of a matrix fall to each expert."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from narrowgauge import _arguments, _specs
from narrowgauge.torch._compiler import is_tracing

Counts = Sequence[int] | torch.Tensor


def on_host(op: str, m_splits: Any, experts: int) -> tuple[int, ...]:
    """Checked counts. Reading a tensor that is on a GPU waits for that."""
    if isinstance(m_splits, torch.Tensor) and m_splits.is_meta:
        raise ValueError(f"{op}: m_splits is on the meta device. Pass counts that have values.")
    values = m_splits.tolist() if isinstance(m_splits, torch.Tensor) else m_splits
    try:
        counts = tuple(values if is_tracing() else map(operator.index, values))
    except TypeError:
        raise TypeError(f"{op}: m_splits is {values!r}. Pass a list or a tensor of {experts} integers.") from None
    if len(counts) != experts:
        raise ValueError(f"{op}: m_splits has {len(counts)} counts, but num_gemms is {experts}. Pass one for each.")
    if is_tracing():  # To compare symbols with each other would tie the graph to their order.
        return tuple([_arguments.count(op, "a count in m_splits", count) for count in counts])
    if (least := min(counts)) < 0:
        _arguments.count(op, f"m_splits[{counts.index(least)}]", least)
    return counts


def check_total(op: str, counts: Sequence[int], x: torch.Tensor, name: str = "m_splits") -> None:
    rows = math.prod(x.shape[:-1])
    if sum(counts) != rows:
        raise ValueError(
            f"{op}: {name} adds up to {sum(counts)}, but there are {rows} rows. Pass counts that add up to {rows}."
        )


def describe(counts: tuple[int, ...], x: torch.Tensor, add: Callable[[str, torch.Tensor], int]) -> _specs.RowCounts:
    """Sends the counts to the device of `x` without waiting, so that one plan serves any."""
    if is_tracing():
        return _specs.RowCounts(add("m_splits", torch.tensor(counts, dtype=torch.int64, device="cpu").to(x.device)))
    if not x.is_cuda:
        return _specs.RowCounts(add("m_splits", torch.tensor(counts, dtype=torch.int64, device="cpu")))
    if torch.cuda.is_current_stream_capturing():  # The graph would copy from host memory that is gone by then.
        return _specs.RowCounts(None, counts)
    pinned = torch.tensor(counts, dtype=torch.int64, device="cpu", pin_memory=True)
    return _specs.RowCounts(add("m_splits", pinned.to(x.device, non_blocking=True)))
