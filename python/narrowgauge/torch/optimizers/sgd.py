"""FusedSGD."""

from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge.torch.optimizers import _rules
from narrowgauge.torch.optimizers._fused import FusedOptimizer
from narrowgauge.torch.optimizers._stateful import Group


class FusedSGD(FusedOptimizer):
    """SGD as torch.optim has it, with FP32 momentum buffers.

    With `wd_after_momentum`, the decay does not pass through the momentum. `master_weights` and `max_grad_norm` are
    those of `FusedAdam`. `materialize_master_grads` chooses between two ways to the same step, and the kernel takes the
    cheaper under either value: it widens the gradients as it reads them.
    """

    _op = "FusedSGD"

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        _arguments.choose(self._op, "materialize_master_grads", materialize_master_grads, (True, False))
        self.materialize_master_grads = materialize_master_grads
        self.wd_after_momentum = bool(wd_after_momentum)
        self.set_grad_none = set_grad_none
        self.master_weights = bool(master_weights)
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"nesterov": nesterov}, max_grad_norm)

    def _method(self, group: Group) -> _rules.Method:
        return _rules.sgd(self._op, group, bool(self.wd_after_momentum))
