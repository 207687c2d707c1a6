"""What torch.distributed.pipelining leaves out: that its ranks hold different layers of one model."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from narrowgauge.torch import _ranks

_STAGES = "torch.distributed.pipelining.stage"  # A process that has a stage has imported it.
_groups: weakref.WeakKeyDictionary[torch.nn.Module, dist.ProcessGroup] = weakref.WeakKeyDictionary()


def prepare_pipeline_stage(stage: Any) -> None:
    """Marks the layers of a `PipelineStage` as that stage's. Call it on every rank, before the first step.

    Amax reduction then never takes them for another stage's, and `max_grad_norm` covers all stages.
    """
    if _STAGES not in sys.modules or not isinstance(stage, sys.modules[_STAGES]._PipelineStageBase):
        raise TypeError(
            f"prepare_pipeline_stage: stage is of type {type(stage).__name__}. Pass a PipelineStage of "
            "torch.distributed.pipelining."
        )
    _groups[stage.submod] = stage.group or dist.group.WORLD  # type: ignore[assignment]
    for name in ("_prepare_forward_infra", "_prepare_backward_infra"):
        setattr(stage, name, _leaving_no_trace(stage.submod)(getattr(stage, name)))
    for module in stage.submod.modules():
        if hasattr(module, "_join_stage"):
            module._join_stage(stage.stage_index)
            if stage.dw_builder is None:
                stage.backward_weight_one_chunk = _refuse_second_backward


@contextlib.contextmanager
def _leaving_no_trace(part: torch.nn.Module) -> Iterator[None]:
    """To learn its shapes, a stage runs once on made-up values; in later releases of PyTorch, backward too.

    That must leave no amax, and its weight gradients must all go to autograd, which drops them.
    """
    from narrowgauge.torch._autocast import autocast

    options = "delay_wgrad_compute", "fuse_wgrad_accumulation"
    chosen = [(module, name) for module in part.modules() for name in options if getattr(module, name, False)]
    try:
        for module, name in chosen:
            setattr(module, name, False)
        with autocast(enabled=False):
            yield
    finally:
        for module, name in chosen:
            setattr(module, name, True)


def _refuse_second_backward(*_: Any, **__: Any) -> NoReturn:
    """PyTorch would fail on our nodes, which it has freed by then. Nor could a fused gradient be added only once."""
    raise NotImplementedError(
        "prepare_pipeline_stage: the stage's dw_builder is None, but this schedule puts off the weights' gradients. "
        "Build the layers with delay_wgrad_compute=True, and pass a dw_builder whose function calls backward_dw()."
    )


def pipelines_of(params: list[torch.Tensor]) -> list[dist.ProcessGroup]:
    """The groups whose other ranks have the rest of the model."""
    wanted = {*map(id, params)}
    groups = (group for module, group in _groups.items() if not wanted.isdisjoint(map(id, module.parameters())))
    return [group for group in dict.fromkeys(groups) if _ranks.ranks_of(group)]


def check_reduction(group: dist.ProcessGroup) -> None:
    """A stage that waits for the others in its forward pass would wait for ever, since they wait for its output."""
    if _STAGES not in sys.modules:
        return
    forward, frame = sys.modules[_STAGES]._PipelineStageBase.forward_one_chunk.__code__, sys._getframe()
    while frame.f_code is not forward:
        if frame.f_back is None:
            return
        frame = frame.f_back
    stages = dist.get_process_group_ranks(frame.f_locals["self"].group or dist.group.WORLD)
    if others := sorted({*stages} & {*dist.get_process_group_ranks(group)} - {dist.get_rank()}):
        raise ValueError(
            f"autocast: it ends inside a pipeline stage, but amax_reduction_group has the ranks {others} of other "
            "stages. Put it around the schedule's step(), or pass the group of one stage."
        )
