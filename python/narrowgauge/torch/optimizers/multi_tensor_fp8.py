"""Adam on lists of master weights, followed by their cast to FP8 parameters."""

from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge._specs.optimizer import CastTensorsPass, ListedCast
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch.optimizers.multi_tensor import Flag, Lists, _adam, _ListCall
from narrowgauge.torch.tensor.formats import dtype_name

_OP = "multi_tensor_adam_fp8"
_FORMATS = torch.float8_e4m3fn, torch.float8_e5m2


@not_compiled
def multi_tensor_adam_fp8(
    chunk_size: int,
    noop_flag: Flag,
    tensor_lists: Lists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: bool,
    weight_decay: float,
    fp8_dtype: Any,
) -> None:
    """For [gradients, FP8 codes, exp_avgs, exp_avg_sqs, masters, scales, amaxes, inverse scales].

    The masters take a step of `multi_tensor_adam`, unless `noop_flag` is set. Either way, the codes become the masters
    times their scales, each amax rises to its master's, and the inverse scales are written.
    """
    given = dict(locals())
    _arguments.choose(_OP, "fp8_dtype", fp8_dtype, _FORMATS)
    dtype = next(each for each in _FORMATS if fp8_dtype == each)  # It may only compare equal to one.
    call = _ListCall(_OP, chunk_size, tensor_lists, (8,), 1)
    lists = [[call.tensors[slot] for slot in call.slots(number)] for number in range(8)]
    gradients, codes, exp_avgs, exp_avg_sqs, masters, *numbers = lists
    for index, master in enumerate(masters):
        _check(lists, 4, index, (torch.float32,), None)
        _check(lists, 1, index, (torch.uint8, dtype), master.numel())
        for number in (5, 6, 7):
            _check(lists, number, index, (torch.float32,), 1)

    _adam(_OP, (4,), given | {"tensor_lists": [gradients, masters, exp_avgs, exp_avg_sqs]})
    cast = _ListCall(_OP, chunk_size, [masters, [each.view(torch.uint8) for each in codes], *numbers], (5,), 1)
    if cast.length:
        rows = zip(*map(cast.slots, range(5)), strict=True)
        cast(CastTensorsPass(tuple(ListedCast._make((*row, dtype_name(dtype))) for row in rows)))


def _check(lists: Lists, number: int, index: int, dtypes: tuple[torch.dtype, ...], elements: int | None) -> None:
    """What the cast needs is checked before the step changes anything."""
    name, tensor, device = f"tensor_lists[{number}][{index}]", lists[number][index], lists[4][index].device
    _arguments.choose(_OP, f"{name}'s dtype", tensor.dtype, dtypes)
    if tensor.device != device or elements not in (None, tensor.numel()):
        raise ValueError(
            f"{_OP}: {name} has {tensor.numel()} elements on {tensor.device}. Pass {elements} on {device}."
        )
