"""Gives values to the parameters that an operation still has on the meta device when it first runs."""

import torch

from narrowgauge.torch._module import Module


def materialize(op: Module, device: torch.device) -> None:
    """Each stays the same object, since an optimizer may hold it. Those that a caller has set are left alone."""
    for name in op._initializers:
        parameter = op._parameters.get(name)
        if parameter is not None and parameter.is_meta and device.type != "meta":
            with torch.inference_mode(False):
                real = torch.nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
                vars(real).update(vars(parameter))
                torch.utils.swap_tensors(parameter, real)
                op._initialize(name)
