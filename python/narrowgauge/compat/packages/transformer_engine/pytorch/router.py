"""The choice of experts, and its balancing loss."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch.router import (
    fused_compute_score_for_moe_aux_loss,
    fused_moe_aux_loss,
    fused_topk_with_score_function,
)

__all__ = ["fused_compute_score_for_moe_aux_loss", "fused_moe_aux_loss", "fused_topk_with_score_function"]
__getattr__ = missing(__name__)
