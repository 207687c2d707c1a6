"""Delayed scaling's update, bit for bit against the rule in NumPy."""

import math

import pytest
import torch

from support import fp8
from support.c_api import DELAYED, ApiError, Output, Quantizer, ScaleUpdateOptions, written
from support.layouts import blank, normal, state
from support.scale_update import check_update


def random_state(length, slots):
    history = 10 * torch.rand(length, slots)
    history[0, 1::3] = 0
    return state(torch.rand(slots)), state(history)


@pytest.mark.parametrize("options", [{}, {"amax_rule": 1}, {"format": 1, "margin": 2.0}, {"margin": -1.0}], ids=str)
def test_states_of_many_sizes_at_once(ng, options):
    # A block shifts 1,024 rows at a time.
    sizes = [(1, 1), (2, 3), (3, 6), (16, 0), (257, 2), (1024, 3), (1025, 4), (1026, 1), (2500, 5)]
    check_update(ng, [random_state(*size) for size in sizes], **options)


@pytest.mark.parametrize("count", [64, 65, 1025])
def test_many_states(ng, count):
    scales, histories = torch.rand(count, 2), torch.rand(count, 3, 2)
    check_update(ng, [(written(scale), written(history)) for scale, history in zip(scales, histories, strict=True)])


def test_no_states(ng):
    ng.update_scales(0, None, None, None)
    with pytest.raises(ApiError, match="margin is inf"):
        ng.update_scales(0, None, None, ScaleUpdateOptions(margin=math.inf))


def test_zero_infinite_and_tiny_amax(ng):
    scale = state([3.0] * 5)
    history = state([[0, math.inf, 2, 1e-44, 2], [1, 1, math.inf, 0, 7], [4, 5, 6, 0, 1]])
    check_update(ng, [(scale, history)])
    assert scale.tolist() == [3, 3, 3, fp8.FLOAT_MAX, 64]
    assert history[:, 0].tolist() == [0, 1, 4]
    assert history[:, 4].tolist() == [0, 1, 2]


def test_a_spike_holds_the_scale_until_it_leaves_the_history(ng):
    scale, history = state([1.0, 1.0]), state(torch.zeros(3, 2))
    quantizer = Quantizer(scaling=DELAYED, scale=scale[1], amax=written(history[0, 1]))
    seen = []
    for largest in [2.0, 64.0, 1.0, 1.0, 1.0]:
        ng.quantize(torch.full([2, 8], largest), Output(quantizer=quantizer, columnwise=blank([8, 2], fp8.E4M3)))
        ng.update_scales(1, [scale], [history], None)
        seen.append(scale.tolist())
    assert seen == [[1, 224], [1, 7], [1, 7], [1, 7], [1, 448]]


@pytest.mark.parametrize(
    ("scale", "history", "options", "message"),
    [
        (torch.ones(3), torch.ones(4, 2), {}, r"scale has shape \[3\].*\[2\]"),
        (torch.ones(2), torch.ones(2), {}, r"amax_history has shape \[2\]"),
        (torch.ones(2), torch.ones(0, 2), {}, "at least one row"),
        (torch.ones(2), torch.ones(2, 4).T, {}, "amax_history .* Pass a contiguous tensor"),
        (torch.ones(2).half(), torch.ones(4, 2), {}, "scale has dtype float16"),
        (None, torch.ones(4, 2), {}, r"scales\[1\] is NULL"),
        (torch.ones(2), torch.ones(4, 2), {"format": 2}, "options.format is 2"),
        (torch.ones(2), torch.ones(4, 2), {"amax_rule": -1}, "options.amax_rule is -1"),
    ],
)
def test_a_bad_state_leaves_the_good_ones_alone(ng, scale, history, options, message):
    good_scale, good_history = random_state(4, 2)
    with pytest.raises(ApiError, match=message):
        ng.update_scales(2, [good_scale, scale], [good_history, history], ScaleUpdateOptions(**options))


def test_a_state_that_is_listed_twice(ng):
    scale, history = state(normal(2)), state(normal(4, 2))
    with pytest.raises(ApiError, match=r"\[0\] and \w+\[1\] share memory"):
        ng.update_scales(2, [scale, scale], [history, history], None)
