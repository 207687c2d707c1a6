"""Delayed scaling's update in NumPy."""

import numpy as np
import torch

from support import fp8
from support.bounds import assert_same_bits
from support.c_api import ScaleUpdateOptions


def updated(scale, history, format=0, amax_rule=0, margin=0.0):
    scale, history = scale.numpy(), history.numpy()
    amax = history[0] if amax_rule else history.max(0)
    with np.errstate(all="ignore"):
        target = fp8.LARGEST[fp8.FORMATS[format]] * np.float32(2.0**-margin)
        renewed = np.where(np.isfinite(amax), np.minimum(target / amax, fp8.FLOAT_MAX), scale)
    rolled = np.roll(history, -1, axis=0)
    rolled[0] = 0
    used = history[0] != 0
    return torch.from_numpy(np.where(used, renewed, scale)), torch.from_numpy(np.where(used, rolled, history))


def check_update(ng, states, **options):
    expected = [updated(*pair, **options) for pair in states]
    scales, histories = [scale for scale, _ in states], [history for _, history in states]
    ng.bitwise.update_scales(len(states), scales, histories, ScaleUpdateOptions(**options))
    for (scale, history), (expected_scale, expected_history) in zip(states, expected, strict=True):
        assert_same_bits(scale, expected_scale, "scale")
        assert_same_bits(history, expected_history, "amax_history")
