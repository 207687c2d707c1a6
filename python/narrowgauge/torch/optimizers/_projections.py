"""Finds the rows of an attention module's parameters that make its queries and its keys."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from narrowgauge.torch.attention import MultiheadAttention
from narrowgauge.torch.linear import LayerNormLinear, Linear


class Rows(NamedTuple):
    """Those of key head g, or of the query heads that share it, begin at `first + g * group_rows`."""

    name: str
    param: torch.Tensor
    first: int
    group_rows: int
    keys: bool


def _parameters(op: str, name: str, linear: Any) -> list[list[tuple[str, torch.Tensor]]]:
    """The parts of the weight, and those of the bias if there is one."""
    if not isinstance(linear, Linear | LayerNormLinear) or not all(
        part in linear._parameters for part in linear.weight_names
    ):
        raise NotImplementedError(
            f"{op}: {name} is a {type(linear).__name__} whose weight is wrapped or computed, so its heads cannot be "
            "rescaled. Pass a model without that layer, or use Muon."
        )
    kinds = [linear.weight_names, linear.bias_names] if linear.use_bias else [linear.weight_names]
    return [[(f"{name}.{part}".lstrip("."), getattr(linear, part)) for part in parts] for parts in kinds]


def query_and_key_rows(op: str, name: str, attention: MultiheadAttention) -> Iterator[Rows]:
    if attention.q_norm is not None or attention.k_norm is not None:
        raise ValueError(
            f"{op}: {name or 'the model'} normalizes its queries and keys, which would undo the clip. "
            "Build it without qk_norm_type, or use Muon."
        )
    size, groups = attention.hidden_size_per_attention_head, attention.num_gqa_groups_per_partition
    queries = attention.num_attention_heads_per_partition // groups * size  # The rows that share one key.
    first = _parameters(op, f"{name}.{attention._first}", getattr(attention, attention._first))
    cross = attention.attention_type == "cross"
    second = _parameters(op, f"{name}.key_value", attention.key_value) if cross else first
    before_key = 0 if cross else queries
    interleaved = before_key + 2 * size if attention.qkv_weight_interleaved else None

    for parts in first:
        yield Rows(*parts[0], 0, interleaved if interleaved and not cross else queries, False)
    for parts in second:
        if len(parts) > 1:
            yield Rows(*parts[-2], 0, size, True)
        else:
            yield Rows(*parts[0], before_key if interleaved else before_key * groups, interleaved or size, True)
