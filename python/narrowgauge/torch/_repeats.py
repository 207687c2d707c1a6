"""How a recomputed pass comes by those of its tensors that will not be as the first run found them.

A rule takes a function that looks the tensor up. It returns the tensor for the first run, and a function that gives
each later run its own.
"""

import functools
from collections.abc import Callable

import torch

LookUp = Callable[[], torch.Tensor]
Rule = Callable[[LookUp], tuple[torch.Tensor, LookUp]]


def same(look_up: LookUp) -> tuple[torch.Tensor, LookUp]:
    """Another tensor may take its place."""
    tensor = look_up()
    return tensor, lambda: tensor


def copied(look_up: LookUp) -> tuple[torch.Tensor, LookUp]:
    """It may be overwritten."""
    tensor = look_up()
    copy = tensor.clone()
    return tensor, lambda: copy


def discarded(look_up: LookUp) -> tuple[torch.Tensor, LookUp]:
    """The pass records something in it, which must count once."""
    tensor = look_up()
    return tensor, functools.partial(torch.empty_like, tensor)


def drawn(look_up: LookUp) -> tuple[torch.Tensor, LookUp]:
    """A random key. A later run draws too, since the draws that follow must meet the generator as they did."""
    key = look_up()

    def again() -> torch.Tensor:
        look_up()
        return key

    return key, again
