"""Attention to keys in parts: shifted diagonals, and the merge of the parts' results."""

import math

import pytest
import torch

from support.bounds import assert_same_bits, assert_within, rounded
from support.c_api import ApiError, AttentionOptions, written

WINDOW = 2


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


@pytest.mark.parametrize(
    ("part_dtype", "dtype", "size", "transposed"),
    [
        (torch.bfloat16, torch.float32, 128, False),
        (torch.float16, torch.float16, 520, False),
        (torch.float32, torch.float32, 7, False),
        (torch.float32, torch.float32, 7, True),
    ],
)
def test_merge_matches_float64(ng, part_dtype, dtype, size, transposed):
    torch.manual_seed(0)
    part, before = randn(2, 37, 3, size, dtype=part_dtype), randn(2, 37, 3, size, dtype=dtype)
    added, statistics = 30 * randn(2, 3, 37) + 200, 30 * randn(2, 3, 37) + 200
    added[:, :, ::2] = statistics[:, :, ::2] + randn(2, 3, 19)
    skipped = torch.rand(2, 37) < 0.3
    statistics[0, :, :5], before[0, :5], added[:, 1, 3:9] = -math.inf, 0, -math.inf
    is_left = skipped[:, None] | (added == -math.inf)
    total = torch.logaddexp(statistics.double(), added.double().masked_fill(is_left, -math.inf))
    terms = [
        (own.double() - total).exp().mT[..., None] * values.double()
        for own, values in ((statistics, before), (added, part))
    ]
    part[is_left.mT], added[skipped[:, None].expand_as(added)] = math.nan, math.nan
    out = before.mT.contiguous().mT if transposed else before.clone()
    log_sum_exp = statistics.clone()

    ng.merge_attention(part, added, skipped, written(out), written(log_sum_exp))

    changed, exact = ~is_left.mT, sum(terms)
    bound = rounded(exact, 2e-5 * (terms[0].abs() + terms[1].abs()) + 1e-30, dtype)
    assert_within(out[changed], exact[changed], bound[changed])
    assert_within(log_sum_exp[~is_left], total[~is_left], 2**-22 * total[~is_left].abs())
    assert_same_bits(out[~changed], before[~changed])
    assert_same_bits(log_sum_exp[is_left], statistics[is_left])


def test_a_merge_keeps_nan(ng):
    out, log_sum_exp = written(torch.ones(1, 2, 1, 7)), written(torch.tensor([[[0, math.nan]]]))
    ng.merge_attention(torch.ones(1, 2, 1, 7), torch.tensor([[[math.nan, 0]]]), None, out, log_sum_exp)
    assert out.isnan().all()
    assert log_sum_exp.isnan().all()


@pytest.mark.parametrize(("left", "right"), [(40, 3), (-1, 0), (700, -1)])
def test_shifted_windows_match_float64(ng, left, right):
    torch.manual_seed(0)
    shifts = torch.tensor([0, 75, -60, 500, -500, 2**31 - 1, -(2**31)], dtype=torch.int32)
    query, grad_out = (randn(7, 150, 2, 64, dtype=torch.float16) for _ in range(2))
    key, value = (randn(7, 131, 1, 64, dtype=torch.float16) for _ in range(2))
    options = AttentionOptions(mask=WINDOW, window_left=left, window_right=right, diagonal_shifts=shifts)
    out, *gradients = (written(torch.full_like(each, math.nan)) for each in (query, query, key, value))
    log_sum_exp = written(torch.zeros(7, 2, 150))

    ng.attention(query, key, value, options, out, log_sum_exp, None)
    ng.attention_backward(grad_out, query, key, value, out, log_sum_exp, options, *gradients, None, None)

    ahead = torch.arange(131) - torch.arange(150)[:, None] - shifts.long()[:, None, None, None]
    seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    wide = [each.double().requires_grad_() for each in (query, key, value)]
    scores = torch.einsum("bqhd,bkd->bhqk", wide[0], wide[1][:, :, 0]) / 8
    exact = torch.einsum("bhqk,bkd->bqhd", scores.masked_fill(~seen, -1e30).softmax(-1) * seen, wide[2][:, :, 0])
    expected = exact.detach(), *torch.autograd.grad(exact, wide, grad_out.double())
    for ours, theirs in zip((out, *gradients), expected, strict=True):
        assert_within(ours, theirs, 2**-9 * theirs.abs().max())


def test_bad_parts(ng):
    heads, statistics = torch.zeros(2, 5, 3, 8), torch.zeros(2, 3, 5)
    with pytest.raises(ApiError, match=r"ng_merge_attention: log_sum_exp has shape \[2, 5, 3\]"):
        ng.merge_attention(heads, statistics, None, heads.clone(), torch.zeros(2, 5, 3))
    with pytest.raises(ApiError, match=r"ng_merge_attention: skipped has shape \[5\]"):
        ng.merge_attention(heads, statistics, torch.zeros(5, dtype=torch.bool), heads.clone(), statistics.clone())
    options = AttentionOptions(diagonal_shifts=torch.zeros(3, dtype=torch.int32))
    with pytest.raises(ApiError, match=r"ng_attention: diagonal_shifts has shape \[3\]"):
        ng.attention(heads, heads, heads, options, heads.clone(), None, None)
