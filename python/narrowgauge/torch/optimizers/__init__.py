"""Fused optimizers, and operations on lists of tensors. docs/optimizers.md describes them."""

from narrowgauge.torch.optimizers.adam import FusedAdam
from narrowgauge.torch.optimizers.multi_tensor import (
    multi_tensor_adam,
    multi_tensor_adam_capturable,
    multi_tensor_adam_capturable_master,
    multi_tensor_adam_param_remainder,
    multi_tensor_applier,
    multi_tensor_l2norm,
    multi_tensor_scale,
    multi_tensor_scale_tensor,
    multi_tensor_sgd,
    multi_tensor_unscale_l2norm,
)
from narrowgauge.torch.optimizers.multi_tensor_fp8 import multi_tensor_adam_fp8
from narrowgauge.torch.optimizers.muon import Muon, MuonClip
from narrowgauge.torch.optimizers.sgd import FusedSGD

__all__ = [
    "FusedAdam",
    "FusedSGD",
    "Muon",
    "MuonClip",
    "multi_tensor_adam",
    "multi_tensor_adam_capturable",
    "multi_tensor_adam_capturable_master",
    "multi_tensor_adam_fp8",
    "multi_tensor_adam_param_remainder",
    "multi_tensor_applier",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "multi_tensor_scale_tensor",
    "multi_tensor_sgd",
    "multi_tensor_unscale_l2norm",
]
