"""Activation recomputation, random streams, and collectives along the first axis."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from narrowgauge.compat._missing import missing
from narrowgauge.torch import _autocast, _ranks, _regions
from narrowgauge.torch._plans import plain
from narrowgauge.torch.distributed import (
    CudaRNGStatesTracker,
    checkpoint,
    get_all_rng_states,
    prepare_te_modules_for_fsdp,
)
from narrowgauge.torch.tensor import Quantizer

__all__ = [
    "CudaRNGStatesTracker",
    "activation_recompute_forward",
    "checkpoint",
    "gather_along_first_dim",
    "get_all_rng_states",
    "get_distributed_rank",
    "get_distributed_world_size",
    "in_fp8_activation_recompute_phase",
    "is_fp8_activation_recompute_enabled",
    "prepare_te_modules_for_fsdp",
    "reduce_scatter_along_first_dim",
]
__getattr__ = missing(__name__)


@contextlib.contextmanager
def activation_recompute_forward(activation_recompute: bool = False, recompute_phase: bool = False) -> Iterator[None]:
    """Around both runs of a caller's own checkpoint. The second then has the first one's scales, and changes none."""
    with _regions.declared(bool(recompute_phase)) if activation_recompute else contextlib.nullcontext():
        yield
    if activation_recompute and recompute_phase and torch._C._current_graph_task_id() != -1:
        _autocast.current.reductions.clear()  # An `autocast` around it has no amax, and other ranks may not enter one.


def is_fp8_activation_recompute_enabled() -> bool:
    """Whether this is either run of a checkpoint, inside an enabled `autocast`."""
    return _autocast.current.mode.spec is not None and _regions.phase() is not None


def in_fp8_activation_recompute_phase() -> bool:
    """Whether this is a checkpoint's second run."""
    return _regions.phase() == "later"


def get_distributed_world_size(group: Any = None) -> int:
    group = _ranks.group_or_world("get_distributed_world_size", "group", group)
    return 1 if group is None else int(group.size())


def get_distributed_rank(group: Any = None) -> int:
    group = _ranks.group_or_world("get_distributed_rank", "group", group)
    return 0 if group is None else int(group.rank())


def gather_along_first_dim(
    inp: torch.Tensor, process_group: Any, async_op: bool = False, quantizer: Quantizer | None = None
) -> tuple[Any, dist.Work | None]:
    """The ranks' tensors joined, and the work to wait for if there is any. They travel unquantized."""
    size, whole, work = get_distributed_world_size(process_group), plain("gather_along_first_dim", "inp", inp), None
    if size > 1:
        part, whole = whole.detach().contiguous(), whole.new_empty(size * len(inp), *inp.shape[1:])
        work = _ranks.all_gather(whole, part, process_group, async_op and quantizer is None)
    return whole if quantizer is None else quantizer(whole), work


def reduce_scatter_along_first_dim(
    inp: torch.Tensor, tp_group: Any, async_op: bool = False
) -> tuple[torch.Tensor, dist.Work | None]:
    """This rank's rows of the sum of the ranks' tensors, and the work to wait for if there is any."""
    op, size = "reduce_scatter_along_first_dim", get_distributed_world_size(tp_group)
    inp = plain(op, "inp", inp)
    if size == 1:
        return inp, None
    if len(inp) % size:
        raise ValueError(f"{op}: inp has shape {list(inp.shape)}. Pad its first axis to a multiple of {size} ranks.")
    part = inp.new_empty(len(inp) // size, *inp.shape[1:])
    return part, _ranks.reduce_scatter(part, inp.detach().contiguous(), group=tp_group, async_op=async_op)
