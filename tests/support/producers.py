"""Checks for any op that takes an ng_output."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from support import blocks, fp8
from support.bounds import U, assert_same_bits, assert_within, rounded
from support.c_api import CURRENT, DELAYED, Api, Output, Quantizer
from support.layouts import blank, state


@dataclass
class Producer:
    run: Callable  # run(ng, output) calls the op.
    dtype: torch.dtype
    exact: torch.Tensor  # In float64.
    error: torch.Tensor  # The bound on the FP32 values, before they are rounded to `dtype`.
    column_axes: int = 1

    def matrix(self, tensor):
        split = self.exact.dim() - self.column_axes
        return tensor.reshape(math.prod(self.exact.shape[:split]), math.prod(self.exact.shape[split:]))

    def plain(self, ng, layout="dense"):
        y = blank(self.exact.shape, self.dtype, layout)
        self.run(ng, Output(plain=y))
        return y


def check_plain(ng, producer, layout="dense"):
    """Against float64 and, on a GPU, against the CPU twin. Returns the values."""
    y = producer.plain(ng, layout)
    bound = rounded(producer.exact, producer.error, producer.dtype)
    assert_within(y, producer.exact, bound)
    if ng.device != "cpu":
        assert_within(y, producer.plain(Api("cpu")), 2 * bound, "the difference from the CPU twin")
    return y


def _fp8_outputs(producer, dtype):
    rows, cols = producer.matrix(producer.exact).shape
    return blank(producer.exact.shape, dtype), blank([cols, rows], dtype, "pitched"), blank([1])


def _check_transpose(producer, rowwise, columnwise):
    assert_same_bits(columnwise, producer.matrix(rowwise).T, "columnwise")


def _check_current(ng, producer, dtype, plain):
    rowwise, columnwise, scale_inv = _fp8_outputs(producer, dtype)
    amax = blank([1])
    quantizer = Quantizer(scaling=CURRENT, amax=amax)
    producer.run(ng, Output(quantizer=quantizer, rowwise=rowwise, columnwise=columnwise, scale_inv=scale_inv))
    scale = fp8.current_scale(fp8.amax_of(plain), dtype)
    assert (amax.item(), scale_inv.item()) == (fp8.amax_of(plain), np.float32(1) / scale)
    assert_same_bits(rowwise, fp8.encode(plain, scale, dtype), "rowwise, with current scaling")
    _check_transpose(producer, rowwise, columnwise)


def _check_delayed_beside_plain(ng, producer, dtype, plain, scale):
    y, rowwise, amax = blank(plain.shape, plain.dtype), blank(plain.shape, dtype), state([0.0])
    quantizer = Quantizer(scaling=DELAYED, scale=scale, amax=amax)
    producer.run(ng, Output(plain=y, quantizer=quantizer, rowwise=rowwise))
    assert_same_bits(y, plain, "plain, beside FP8")
    assert_same_bits(rowwise, fp8.encode(plain, scale.item(), dtype), "rowwise, beside plain")
    assert amax.item() == fp8.amax_of(plain)


def _check_delayed(ng, producer, dtype, scale):
    """It casts straight from FP32, so each code lies between those of the ends of the FP32 error's range."""
    exact, error = producer.exact, producer.error
    rows, cols = producer.matrix(exact).shape
    rowwise, columnwise, scale_inv = _fp8_outputs(producer, dtype)
    amax, sums = state([0.0]), blank([cols])
    output = Output(
        quantizer=Quantizer(scaling=DELAYED, scale=scale, amax=amax),
        rowwise=rowwise,
        columnwise=columnwise,
        scale_inv=scale_inv,
        column_sums=sums,
    )
    producer.run(ng, output)
    low, high = (fp8.decode(fp8.encode(exact + sign * error, scale.item(), dtype)) for sign in (-1, 1))
    assert_within(fp8.decode(rowwise), (low + high) / 2, (high - low) / 2, "rowwise, with delayed scaling")
    _check_transpose(producer, rowwise, columnwise)
    assert fp8.amax_of((exact.abs() - error).clamp(min=0)) <= amax.item() <= fp8.amax_of(exact.abs() + error)
    assert scale_inv.item() == np.float32(1) / np.float32(scale.item())
    sum_error = producer.matrix(error + rows * U * exact.abs()).sum(0)
    assert_within(sums, producer.matrix(exact).sum(0), sum_error, "the column sums")


def check_blocks(ng, producer, kind):
    """A block recipe quantizes the values that an unfused op would have stored."""
    plain, exact = producer.matrix(producer.plain(ng)), producer.matrix(producer.exact)
    sums = blank([exact.shape[1]])
    output, rowwise, columnwise = blocks.output_for(kind, *exact.shape, padded=True, column_sums=sums)
    producer.run(ng, output)
    blocks.assert_quantizes(plain, rowwise, columnwise)
    error = producer.matrix(producer.error + len(exact) * U * producer.exact.abs()).sum(0)
    assert_within(sums, exact.sum(0), error, "the column sums")


def check_fused(ng, producer, dtype=fp8.E4M3):
    """Both scalings, both orientations, amax and column sums."""
    plain = check_plain(ng, producer)
    _check_current(ng, producer, dtype, plain)
    # Large enough that some values saturate.
    scale = torch.tensor([1.5 * fp8.current_scale(fp8.amax_of(plain), dtype)], dtype=torch.float32)
    _check_delayed_beside_plain(ng, producer, dtype, plain, scale)
    _check_delayed(ng, producer, dtype, scale)
