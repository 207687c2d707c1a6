"""Which back end serves attention: asking, and choosing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import torch

from narrowgauge import _attention
from narrowgauge.torch import _call
from narrowgauge.torch._plans import Plan
from narrowgauge.torch.attention.dot_product_attention import DotProductAttention

__all__ = ["AttentionBackends", "record_attention_backends", "set_attention_backend"]


class AttentionBackends(NamedTuple):
    """Each names a back end, and says why if it is not the fastest. `backward` is None if no gradient is wanted."""

    forward: str
    backward: str | None


@contextmanager
def record_attention_backends() -> Iterator[list[AttentionBackends]]:
    """Gives a list that gains an entry for each attention that runs forward in the context, on any thread."""
    served: list[AttentionBackends] = []

    def record(plan: Plan) -> None:
        served.extend(AttentionBackends(*pair) for pair in plan.attention_backends())

    _call.observers.append(record)
    try:
        yield served
    finally:
        _call.observers.remove(record)


def set_attention_backend(module: torch.nn.Module, backend: Literal["fastest", "cudnn", "tiled"]) -> None:
    """Sets the `backend` of every DotProductAttention in `module`. A call that it cannot serve raises, and says why."""
    op = "set_attention_backend"
    _attention.checked_backend(op, "backend", backend)
    found = [child for child in module.modules() if isinstance(child, DotProductAttention)]
    if not found:
        raise ValueError(f"{op}: module is a {type(module).__name__} with no DotProductAttention. Pass one with some.")
    for child in found:
        child.backend = backend
