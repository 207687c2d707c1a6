"""The largest attention scores of a whole model."""

import math

import torch

from narrowgauge.torch._module import resolve_device
from narrowgauge.torch.attention.dot_product_attention import DotProductAttention

__all__ = ["track_max_logit"]


def track_max_logit(model: torch.nn.Module) -> torch.Tensor:
    """Returns an FP32 number for each head of each attention in `model`, in the order of `modules()`.

    They start at -inf, on the device of the model's parameters. Every forward pass in training mode raises them to
    the largest scores that it meets, until the caller fills them again. An attention's own are its attribute
    `running_max_logit`, and None there ends the tracking.
    """
    cores = [module for module in model.modules() if isinstance(module, DotProductAttention)]
    if not cores:
        raise ValueError(f"track_max_logit: model is a {type(model).__name__} with no attention. Pass one that has.")
    device = next((param.device for param in model.parameters()), None) or resolve_device(None)
    heads = [core.num_attention_heads_per_partition for core in cores]
    largest = torch.full((sum(heads),), -math.inf, dtype=torch.float32, device=device)
    for core, own in zip(cores, largest.split(heads), strict=True):
        core.running_max_logit = own
    return largest
