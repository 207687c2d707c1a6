"""The FP8 formats by ml_dtypes, and the rule of current scaling in NumPy."""

import ml_dtypes
import numpy as np
import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FORMATS = [E4M3, E5M2]
NUMPY_TYPES = {E4M3: ml_dtypes.float8_e4m3fn, E5M2: ml_dtypes.float8_e5m2}
LARGEST = {dtype: np.float32(ml_dtypes.finfo(kind).max) for dtype, kind in NUMPY_TYPES.items()}
FLOAT_MAX = np.finfo(np.float32).max
NAN_CODE = 0x7F


def encode(values, scale, dtype):
    """cast(values * scale), saturating, with the product in FP32."""
    with np.errstate(all="ignore"):
        scaled = np.clip(values.float().numpy() * np.float32(scale), -LARGEST[dtype], LARGEST[dtype])
        codes = np.where(np.isnan(scaled), np.uint8(NAN_CODE), scaled.astype(NUMPY_TYPES[dtype]).view(np.uint8))
    return torch.from_numpy(codes).view(dtype)


def decode(codes):
    return torch.from_numpy(codes.view(torch.uint8).numpy().view(NUMPY_TYPES[codes.dtype]).astype(np.float32))


def amax_of(values):
    return np.fmax.reduce(np.abs(values.float().numpy()), axis=None, initial=0)


def current_scale(amax, dtype, *, power_of_two=False, amax_epsilon=0.0):
    amax = np.float32(max(amax, amax_epsilon))
    if amax == 0 or np.isinf(amax):
        return np.float32(1)
    with np.errstate(over="ignore"):
        scale = min(LARGEST[dtype] / amax, FLOAT_MAX)
    return np.float32(2.0 ** (int(np.frexp(scale)[1]) - 1)) if power_of_two else scale
