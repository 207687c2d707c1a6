"""A run's optimizer, and which parameters it treats in which way."""

from typing import Any

import torch

from narrowgauge.cli.train.model import ByteModel
from narrowgauge.cli.train.settings import Settings
from narrowgauge.torch.optimizers import FusedAdam, Muon, MuonClip

_OPTIONS: dict[str, Any] = {"betas": (0.9, 0.95), "weight_decay": 0.1, "max_grad_norm": 1.0}


def _decays(name: str, parameter: torch.Tensor) -> bool:
    """Matrices do, but a mixer's filters do not: a log rate that is pulled towards zero forgets the past."""
    return parameter.ndim > 1 and ".mixer." not in name


def build(model: ByteModel, settings: Settings, replicas: Any = None) -> torch.optim.Optimizer:
    """`replicas` is the group of the ranks that have the same heads and other tokens."""
    matrices = {name: value for name, value in model.named_parameters() if _decays(name, value)}
    others = {"params": [item for item in model.named_parameters() if item[0] not in matrices], "weight_decay": 0.0}
    if settings.optimizer == "adam":
        return FusedAdam([{"params": list(matrices.items())}, others], **_OPTIONS)
    hidden = [item for item in matrices.items() if item[0].startswith("layers.")]
    ends = [item for item in matrices.items() if not item[0].startswith("layers.")]
    groups = [{"params": hidden}, {"params": ends, "use_muon": False}, others | {"use_muon": False}]
    if settings.has_attention:
        return MuonClip(groups, model, process_group=replicas, **_OPTIONS)
    return Muon(groups, adjust_lr_fn="match_rms_adamw", **_OPTIONS)


def states_of(group: dict[str, Any]) -> tuple[str, ...]:
    return ("momentum_buffer",) if group.get("use_muon") else ("exp_avg", "exp_avg_sq")
