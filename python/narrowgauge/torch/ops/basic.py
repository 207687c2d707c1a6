"""The operations that have no parameters and no curve."""

from collections.abc import Iterable
from numbers import Integral

import torch

from narrowgauge import _arguments
from narrowgauge._specs import chain
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch.ops.op import NativeOperation

__all__ = ["AddExtraInput", "ConstantScale", "Dropout", "Identity", "MakeExtraOutput", "Reshape"]


class Identity(NativeOperation):
    """Returns its input."""

    def _is_view(self) -> bool:
        return True


class Reshape(NativeOperation):
    """Gives the input this `shape`, of which one size may be -1."""

    def __init__(self, shape: Iterable[int]) -> None:
        super().__init__()
        sizes = tuple(shape) if isinstance(shape, Iterable) else ()
        if not sizes or not all(isinstance(size, Integral) and size >= -1 for size in sizes) or sizes.count(-1) > 1:
            raise ValueError(f"Reshape: shape is {shape!r}. Pass one or more sizes, of which at most one is -1.")
        self.shape = tuple(map(int, sizes))

    def _is_view(self) -> bool:
        return True

    def _view(self, x: torch.Tensor) -> torch.Tensor:
        try:
            return super()._view(x).reshape(self.shape)
        except RuntimeError:
            raise ValueError(
                f"Reshape: shape is {list(self.shape)}, but the input has shape {list(x.shape)}. Pass one of "
                f"{x.numel()} elements."
            ) from None

    def _stage(self, blocks: Blocks) -> chain.Options:
        return chain.Reshape(self.shape)

    def extra_repr(self) -> str:
        return str(self.shape)


class ConstantScale(NativeOperation):
    """`scale * x`."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = _arguments.number(self._op, "scale", scale)

    def _stage(self, blocks: Blocks) -> chain.Options:
        return chain.Scale(_arguments.number(self._op, "scale", self.scale))

    def extra_repr(self) -> str:
        return str(self.scale)


class Dropout(NativeOperation):
    """While training, zeroes each value with probability `p` and divides the others by `1 - p`. It stores no mask."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.dropout_probability = _arguments.probability(self._op, "p", p)

    def _is_view(self) -> bool:
        return not self.training or self.dropout_probability == 0

    def _stage(self, blocks: Blocks) -> chain.Options | None:
        return blocks.dropout(self.dropout_probability, self.training)

    def extra_repr(self) -> str:
        return f"p={self.dropout_probability}"


class AddExtraInput(NativeOperation):
    """Adds an extra input of the same shape. The sum is FP32 if their dtypes differ.

    With `in_place` the sum overwrites the extra input, and the result shares its memory.
    """

    num_extra_inputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()
        self.in_place = in_place

    def _overwrite(self, extra_input: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return extra_input.detach().copy_(values.detach())


class MakeExtraOutput(NativeOperation):
    """Returns its input as an extra output too.

    `in_place` allows backward to overwrite that output's gradient. It never needs to: the kernel after this operation
    adds the two gradients either way.
    """

    num_extra_outputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()
        self.in_place = in_place

    def _is_view(self) -> bool:
        return True
