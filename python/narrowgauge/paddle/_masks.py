"""Attention masks. The type says whether there is a diagonal, and whether a mask may come with it."""

from typing import Any

import paddle

from narrowgauge import _arguments, _attention, _specs
from narrowgauge.paddle._call import Call
from narrowgauge.paddle._plans import plain

_TYPES = "no_mask", "causal", "padding", "padding_causal", "arbitrary"


def mask_type(op: str, name: str, value: Any) -> _attention.MaskType:
    _arguments.choose(op, name, value, _TYPES)
    return _attention.mask_type(op, name, value)


def add_mask(call: Call, name: str, mask: paddle.Tensor) -> _specs.Slot:
    if plain(call.op, name, mask).dtype != paddle.bool:
        raise ValueError(f"{call.op}: {name} has dtype {mask.dtype}. Pass a bool tensor, True where masked out.")
    return call.add(name, mask)
