"""Attention to one part of the keys. See src/layers/partial_attention.h."""

from typing import NamedTuple

from narrowgauge._specs import Attention, Slot


class Part(NamedTuple):
    """The tensors are [batch, length, heads, head size], whatever the layout of `attention`."""

    query: Slot
    key: Slot
    value: Slot
    attention: Attention
    diagonal_shifts: Slot | None


class PartialAttentionPass(NamedTuple):
    part: Part
    out: Slot
    log_sum_exp: Slot
    skipped: Slot | None


class PartialAttentionGradientsPass(NamedTuple):
    part: Part
    out: Slot
    log_sum_exp: Slot
    grad_out: Slot
