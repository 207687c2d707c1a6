"""Fused gradient accumulation under PyTorch's data-parallel wrappers, and the first FSDP."""

from typing import Any

import torch

from narrowgauge.torch._main_grad import fuse_into_grad
from narrowgauge.torch._weights import WeightsModule


def accumulate_into_grad(model: torch.nn.Module) -> None:
    """Has the modules with `fuse_wgrad_accumulation` add their weights' gradients to `.grad`, as their `main_grad`.

    That is where DistributedDataParallel and optimizers look. FSDP2 needs no such call.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"accumulate_into_grad: model is of type {type(model).__name__}. Pass a torch.nn.Module.")
    for module in model.modules():
        if isinstance(module, WeightsModule) and module.fuse_wgrad_accumulation:
            for name in module._weight_products.keys() & module._parameters.keys():
                fuse_into_grad(module._parameters[name])


def prepare_te_modules_for_fsdp(fsdp_root: Any) -> None:
    """Checks that FullyShardedDataParallel can train the modules in `fsdp_root`.

    Transformer Engine needs it to shard the FP8 weights that it keeps for backward. Our passes keep such codes only
    where they are small beside the input's, and those are not sharded.
    """
    from torch.distributed.fsdp import FullyShardedDataParallel

    op = "prepare_te_modules_for_fsdp"
    if not isinstance(fsdp_root, FullyShardedDataParallel):
        raise TypeError(
            f"{op}: fsdp_root is of type {type(fsdp_root).__name__}. Pass the model that FullyShardedDataParallel "
            "returned. fully_shard needs no such call."
        )
    for path, module in fsdp_root.named_modules():
        if not isinstance(module, WeightsModule):
            continue
        name = f"{module._op} '{path.replace('_fsdp_wrapped_module', '').strip('.')}'"
        if module._weight_formats:
            raise NotImplementedError(
                f"{op}: {name} was built under quantized_model_init, but FullyShardedDataParallel flattens its weights "
                "into plain values. Shard it with fully_shard, or build it outside that context."
            )
        if module.fuse_wgrad_accumulation or getattr(module, "delay_wgrad_compute", False):
            raise NotImplementedError(
                f"{op}: {name} has fuse_wgrad_accumulation or delay_wgrad_compute, but FullyShardedDataParallel "
                "takes gradients only from autograd. Turn them off, or for the first, shard it with fully_shard."
            )
