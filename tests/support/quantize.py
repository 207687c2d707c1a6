"""A check of per-tensor quantization, bit for bit against ml_dtypes."""

import math

import numpy as np
import torch

from support import fp8
from support.bounds import assert_same_bits
from support.c_api import CURRENT, DELAYED, Output, Quantizer
from support.layouts import blank, state


def check_quantize(ng, x, dtype, scale=None, layout="dense", **options):
    """Both orientations, with delayed scaling if there is a scale and otherwise with current scaling."""
    rows, cols = math.prod(x.shape[:-1]), x.shape[-1]
    rowwise, columnwise = blank(x.shape, dtype, layout), blank([cols, rows], dtype, layout)
    used, inverse = blank([]), blank([1])
    if scale is None:
        amax = blank([1])
        quantizer = Quantizer(scaling=CURRENT, amax=amax, **options)
        scale = fp8.current_scale(fp8.amax_of(x), dtype, **options)
    else:
        amax = state([0.0])
        quantizer = Quantizer(scaling=DELAYED, scale=torch.tensor([scale]), amax=amax)
        scale = np.float32(scale)
    output = Output(quantizer=quantizer, rowwise=rowwise, columnwise=columnwise, scale=used, scale_inv=inverse)

    ng.bitwise.quantize(x, output)

    assert (amax.item(), used.item(), inverse.item()) == (fp8.amax_of(x), scale, np.float32(1) / scale)
    expected = fp8.encode(x, scale, dtype)
    assert_same_bits(rowwise, expected, "rowwise")
    assert_same_bits(columnwise, expected.reshape(rows, cols).T, "columnwise")
    return rowwise, used.item()
