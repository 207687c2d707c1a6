"""Cross entropy."""

import torch

from narrowgauge import _arguments, _specs
from narrowgauge.torch import _ranks
from narrowgauge.torch._call import Call

__all__ = ["parallel_cross_entropy"]


def parallel_cross_entropy(
    inp: torch.Tensor,
    target: torch.Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: object = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
) -> torch.Tensor:
    """The FP32 loss of logits `inp`, [..., classes], for each target; the logits are left unchanged.

    `reduce_loss` gives the mean over the targets that are not `ignore_idx`. Every call can be captured in a CUDA
    graph, which is what `is_cg_capturable` asks for.

    Rank r of `dist_process_group` has the r-th share of the classes. Targets count among all classes, and they and
    the loss are the same on every rank.
    """
    op = "parallel_cross_entropy"
    ranks = None
    if dist_process_group is not None:
        _ranks.check_group(op, "dist_process_group", dist_process_group)
        ranks = _ranks.ranks_of(dist_process_group)
    smoothing = _arguments.probability(op, "label_smoothing", label_smoothing)
    ignored = _arguments.count(op, "ignore_idx", ignore_idx, least=-(2**63))
    call = Call(op, "inp", inp)
    return call(_specs.CrossEntropyPass(0, call.add("target", target), smoothing, ignored, bool(reduce_loss), ranks))
