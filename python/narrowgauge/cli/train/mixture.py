"""A mixture of experts, in place of a layer's MLP."""

from typing import Any

import torch
from torch import nn

import narrowgauge.torch as ng
from narrowgauge.cli.train.mesh import ALONE, Mesh
from narrowgauge.cli.train.settings import Settings
from narrowgauge.torch import router

BALANCE_WEIGHT = 0.01


class Mixture(nn.Module):
    """A norm, and then for each token the `topk` experts that the router chooses. Nothing waits for the device."""

    def __init__(self, settings: Settings, init: Any, device: torch.device, mesh: Mesh = ALONE) -> None:
        super().__init__()
        self.topk = settings.topk
        self._mesh = mesh
        self._losses: list[torch.Tensor] = []
        self.norm = ng.RMSNorm(settings.hidden, device=device)
        with ng.quantized_model_init(enabled=False):
            self.router = ng.Linear(settings.hidden, settings.experts, bias=False, init_method=init, device=device)
        self.experts = ng.GroupedMLP(
            settings.experts,
            settings.hidden,
            settings.ffn,
            activation="swiglu",
            bias=False,
            init_method=init,
            output_layer_init_method=init,
            device=device,
        )

    def forward(self, hidden: torch.Tensor, is_first_microbatch: bool | None = None) -> torch.Tensor:
        tokens = self.norm(hidden).flatten(0, -2)
        # Logits of 16 bits would often tie.
        with torch.autocast(tokens.device.type, enabled=False), ng.autocast(enabled=False):
            logits = self.router(tokens.float())
        # A softmax over one chosen expert is constant, and would not train the router.
        probs, chosen = router.fused_topk_with_score_function(
            logits, self.topk, self.topk == 1, None, None, None, "softmax", None
        )
        counts = chosen.sum(0)
        if logits.requires_grad:
            _, scores = router.fused_compute_score_for_moe_aux_loss(logits, self.topk, "softmax")
            # With the whole batch's counts, the ranks' losses add up to that of one process.
            whole_batch = self._mesh.total(counts), len(tokens) * self._mesh.shares
            self._losses = [router.fused_moe_aux_loss(scores, *whole_batch, len(counts), self.topk, BALANCE_WEIGHT)]
        routed, rows = ng.moe_permute(tokens, chosen, self.topk * len(tokens))
        return ng.moe_unpermute(self.experts(routed, counts, is_first_microbatch), rows, probs).view(hidden.shape)

    def take_loss(self) -> torch.Tensor:
        """The last training pass's load-balancing loss, which is BALANCE_WEIGHT if all experts had equal shares."""
        return self._losses.pop()
