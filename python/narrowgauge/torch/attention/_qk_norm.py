"""The norms that MultiheadAttention applies to each head of its queries and keys."""

from typing import Any

import torch

from narrowgauge import _arguments, _specs
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._module import Device, WatchedModule, is_fusable
from narrowgauge.torch.norm import L2Normalization, LayerNorm, RMSNorm, is_fusable_norm

_LARGEST_FUSED_HEAD = 1024  # As in src/ops/qk_norm/qk_norm.h.


def check_options(op: str, norm_type: str | None, eps: float, before_rope: bool) -> None:
    _arguments.choose(op, "qk_norm_type", norm_type, (None, "L2Normalization", "RMSNorm", "LayerNorm"))
    _arguments.number(op, "qk_norm_eps", eps, least=0)
    if norm_type is None and before_rope:
        raise ValueError(f"{op}: qk_norm_before_rope is True, but there is no such norm. Pass qk_norm_type.")


def make(
    owner: WatchedModule, norm_type: str | None, head_size: int, eps: float, device: Device, dtype: torch.dtype | None
) -> torch.nn.Module | None:
    if norm_type is None:
        return None
    if norm_type == "L2Normalization":
        return owner._child_class(L2Normalization)(eps)
    return owner._child_class(RMSNorm if norm_type == "RMSNorm" else LayerNorm)(
        head_size, eps, device=device, dtype=dtype
    )


def fuse(query: Any, key: Any, head_size: int) -> bool:
    """Whether one kernel can do the work of both norms."""
    if type(query) is not type(key) or head_size > _LARGEST_FUSED_HEAD:
        return False
    if is_fusable(query, L2Normalization) and is_fusable(key, L2Normalization):
        return bool(query.eps == key.eps)
    return (
        is_fusable_norm(query)
        and is_fusable_norm(key)
        and (query.eps, query.zero_centered_gamma) == (key.eps, key.zero_centered_gamma)
        and not (query.zero_centered_gamma and (query._rounds_factor or key._rounds_factor))
    )


def describe(blocks: Blocks, query: Any, key: Any, before_rope: bool) -> _specs.QkNorm:
    norm = _specs.QkNorm(type(query).__name__, query.eps, before_rope)
    if isinstance(query, L2Normalization):
        return norm
    of_queries, of_keys = query._describe(blocks), key._describe(blocks)
    return norm._replace(
        zero_centered=of_queries.zero_centered,
        query_gamma=of_queries.gamma,
        query_beta=of_queries.beta,
        key_gamma=of_keys.gamma,
        key_beta=of_keys.beta,
    )
