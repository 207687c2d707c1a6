"""FusedAdam."""

import functools
from typing import Any

import torch

from narrowgauge.compat._missing import missing
from narrowgauge.torch import optimizers

__all__ = ["FusedAdam"]
__getattr__ = missing(__name__)


class FusedAdam(optimizers.FusedAdam):
    """`store_param_remainders` says how to store FP32 masters if there are any. Megatron passes it in any case."""

    @functools.wraps(optimizers.FusedAdam.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        if not options.get("master_weights") or options.get("master_weight_dtype", torch.float32) != torch.float32:
            options["store_param_remainders"] = False
        super().__init__(*args, **options)
