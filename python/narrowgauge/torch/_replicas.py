"""Completes the gradients of the parameters that all tensor-parallel ranks have."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist

from narrowgauge.torch import _ranks
from narrowgauge.torch._main_grad import main_grad_of


@torch.no_grad()
def sum_sequence_parallel_gradients(model: torch.nn.Module, tp_group: Any = None) -> None:
    """Sums across `tp_group`, by default all ranks, the gradients of the parameters marked `sequence_parallel`.

    Each rank has computed those from its own tokens or heads alone. Call it once a step, after the last backward
    pass. It takes one collective for each dtype. A `main_grad` is summed in place of a `grad`.
    """
    group = _ranks.group_or_world("sum_sequence_parallel_gradients", "tp_group", tp_group)
    if _ranks.ranks_of(group) is None:
        return
    marked = {}
    for module in model.modules():
        marks = getattr(module, "_marks", {})  # They outlast a parameter that is replaced.
        for name, parameter in module.named_parameters(recurse=False):
            if getattr(parameter, "sequence_parallel", marks.get(name, {}).get("sequence_parallel")):
                marked[id(parameter)] = parameter
    by_dtype: dict[torch.dtype, list[torch.Tensor]] = defaultdict(list)
    for parameter in marked.values():
        gradient: Any = parameter.grad if (main_grad := main_grad_of(parameter)) is None else main_grad
        if gradient is not None:
            by_dtype[gradient.dtype].append(gradient.to_local() if hasattr(gradient, "to_local") else gradient)
    for gradients in by_dtype.values():
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat, group=group)
        sums = flat.split_with_sizes([gradient.numel() for gradient in gradients])
        torch._foreach_copy_(gradients, [part.view_as(like) for part, like in zip(sums, gradients, strict=True)])
