"""Plans and descriptions of passes over Paddle's tensors.

Tensors cross to C++ by Paddle's DLPack exchange table. tvm-ffi also asks that for Paddle's current stream on the first
tensor's GPU, so a pass runs on the stream that its memory was allocated for.
"""

from collections.abc import Sequence
from operator import attrgetter

import paddle

from narrowgauge import _plans


def plain(op: str, name: str, tensor: paddle.Tensor) -> paddle.Tensor:
    """Requires a dense tensor in memory. Paddle's exchange table would read any other as if it were one."""
    if not isinstance(tensor, paddle.Tensor):
        raise TypeError(f"{op}: {name} is of type {type(tensor).__name__}. Pass a paddle.Tensor, in dynamic mode.")
    if not tensor.is_dense():
        raise ValueError(f"{op}: {name} is sparse or distributed. Pass a dense tensor.")
    if not tensor._is_initialized() and 0 not in tensor.shape:
        raise ValueError(f"{op}: {name} has no memory: it is lazy, or was freed. Initialize or gather it first.")
    return tensor


class Plan(_plans.Plan[paddle.Tensor]):
    @staticmethod
    def _split(tensor: paddle.Tensor, sizes: list[int]) -> Sequence[paddle.Tensor]:
        pieces: Sequence[paddle.Tensor] = paddle.split(tensor, sizes)
        return pieces

    def _allocator(self, allocation: _plans.Allocation) -> _plans.Allocator:
        dtype, shape, strides = allocation
        element, place = getattr(paddle, dtype), self.device

        def allocate() -> paddle.Tensor:
            if strides is None or 0 in shape:
                return paddle.empty(shape, element, device=place)
            return paddle.empty([_plans.span(shape, strides)], element, device=place).as_strided(shape, strides)

        return allocate


class Description(_plans.Description[paddle.Tensor, Plan]):
    _plan = Plan
    _plain = staticmethod(plain)
    _device_of = attrgetter("place")

    @staticmethod
    def _shape_of(tensor: paddle.Tensor) -> tuple[int, ...]:
        return tuple(tensor.shape)

    def _check(self, tensors: _plans.Slots) -> None:
        """`add` has checked each."""
