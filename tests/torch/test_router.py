import pytest
import torch

from narrowgauge.torch.router import (
    fused_compute_score_for_moe_aux_loss,
    fused_moe_aux_loss,
    fused_topk_with_score_function,
)
from support import routing
from support.bounds import U, assert_same_bits, assert_within, rounded

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# The relative error of a score: an exponential's grows with its argument, here up to about 16.
ERROR = 64 * U


def route(logits, topk, pre_softmax=False, groups=None, group_topk=None, scale=None, function="softmax", bias=None):
    return fused_topk_with_score_function(logits, topk, pre_softmax, groups, group_topk, scale, function, bias)


def compare(ours, reference, logits, device):
    """Each takes logits, and returns probabilities and a mask."""
    given, exact = logits.to(device, copy=True).requires_grad_(), logits.double().requires_grad_()
    (probs, mask), (exact_probs, exact_mask) = ours(given), reference(exact)
    grad = torch.randn(probs.shape).to(logits.dtype)
    probs.backward(grad.to(device))
    exact_probs.backward(grad.double())

    assert_same_bits(mask, exact_mask.flatten(0, -2))
    assert_within(probs, exact_probs, rounded(exact_probs, ERROR * exact_probs, logits.dtype))
    size = (exact_probs * grad.abs()).sum(-1, keepdim=True).view(*logits.shape[:-1], 1)
    assert_within(given.grad, exact.grad, rounded(exact.grad, 2 * ERROR * size, logits.dtype))


SCORES = {
    "softmax": {},
    "pre-softmax": {"pre_softmax": True, "scale": 2.5},
    "sigmoid": {"function": "sigmoid"},
    "biased sigmoid": {"function": "sigmoid", "scale": 2.5},
}
# The logits' shape and dtype, topk, num_groups and group_topk.
SHAPES = [
    ((37, 8), BF16, 2, None, None),
    ((3, 5, 33), FP16, 1, None, None),
    ((2, 1), FP32, 1, None, None),
    ((5, 40), FP32, 40, None, None),
    ((21, 256), FP32, 8, 8, 4),
    ((9, 60), FP32, 7, 5, 2),
    ((6, 210), FP32, 6, 70, 3),
    ((6, 16), FP32, 4, 2, 2),
    ((3, 300), FP32, 3, 3, 1),
    ((3, 520), FP32, 5, None, None),
    ((3, 3100), FP32, 4, 4, 2),
    ((0, 8), BF16, 2, 4, 1),
]


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(("shape", "dtype", "topk", "groups", "group_topk"), SHAPES)
def test_topk_follows_float64(shape, dtype, topk, groups, group_topk, score, device):
    options = {"topk": topk, "groups": groups, "group_topk": group_topk, **SCORES[score]}
    bias = 0.1 * torch.randn(shape[-1]) if score == "biased sigmoid" else None
    compare(
        lambda logits: route(logits, bias=None if bias is None else bias.to(device), **options),
        lambda logits: routing.route(logits, bias=bias, **options),
        (2 * torch.randn(shape)).to(dtype),
        device,
    )


@pytest.mark.parametrize("function", ["softmax", "sigmoid"])
@pytest.mark.parametrize(("shape", "dtype", "topk"), [((19, 70), FP32, 4), ((2, 3, 8), BF16, 1)])
def test_scores_for_the_loss_follow_float64(shape, dtype, topk, function, device):
    def reference(logits):
        scores = (logits.exp() if function == "softmax" else logits.sigmoid()).flatten(0, -2)
        return scores / scores.sum(-1, keepdim=True), routing.best(logits, topk)

    logits = (2 * torch.randn(shape)).to(dtype)
    compare(lambda given: fused_compute_score_for_moe_aux_loss(given, topk, function)[::-1], reference, logits, device)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(("groups", "group_topk"), [(None, None), (12, 5)])
def test_ties_go_to_the_lowest_index(groups, group_topk, score, device):
    logits = (torch.rand(30, 72) < 0.05) * torch.randn(30, 72).sign()  # Most are zeros, of either sign.
    bias = torch.zeros(72, device=device) if score == "biased sigmoid" else None
    _, mask = route(logits.to(device), 5, groups=groups, group_topk=group_topk, bias=bias, **SCORES[score])
    assert_same_bits(mask, routing.route(logits.double(), 5, groups=groups, group_topk=group_topk)[1])


@pytest.mark.gpu
@pytest.mark.parametrize("score", SCORES)
def test_both_devices_choose_alike_among_near_ties(score):
    logits = 0.7 + 1e-6 * torch.randn(2000, 64)
    bias = 1e-7 * torch.randn(64) if score == "biased sigmoid" else None
    options = {"topk": 6, "groups": 8, "group_topk": 2, **SCORES[score]}
    _, mask = route(logits.cuda(), bias=None if bias is None else bias.cuda(), **options)
    assert_same_bits(mask, route(logits, bias=bias, **options)[1])


def test_extreme_logits(device):
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor([[-inf, 0, -inf, -inf], [30, 50, 40, 1e4], [1, 2, -nan, 0], [-inf] * 4], device=device)
    for function in ("sigmoid", "softmax"):
        probs, mask = route(logits, 2, function=function)
        assert mask.int().tolist() == [[1, 1, 0, 0], [0, 1, 0, 1], [0, 1, 1, 0], [1, 1, 0, 0]]
        expected = [[0, 1, 0, 0], [0, 0, 0, 1] if function == "softmax" else [0, 0.5, 0, 0.5]]
        assert_within(probs[:2], torch.tensor(expected), ERROR)
        assert probs[2].isnan().tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("shape", "dtype", "count_dtype"),
    [((300, 70), FP32, torch.int64), ((5, 16), BF16, torch.int32), ((2, 5000), FP32, FP32), ((0, 8), FP32, FP32)],
)
def test_the_loss_follows_float64(shape, dtype, count_dtype, device):
    probs, counts = torch.rand(shape).to(dtype), torch.randint(100, shape[1:]).to(count_dtype)
    given, tokens = probs.to(device, copy=True).requires_grad_(), 3 * shape[0]
    loss = fused_moe_aux_loss(given, counts.to(device), tokens, 8, 2, 0.01)
    (4 * loss).backward()

    slopes = (0.01 * 8 / (2 * max(tokens, 1) ** 2) * counts.double()).expand(shape)
    exact = (probs.double() * slopes).sum()
    assert loss.dtype == dtype
    assert_within(loss, exact, rounded(exact, ERROR * exact, dtype))
    assert_within(given.grad, 4 * slopes, rounded(4 * slopes, 16 * U * slopes, dtype))


BAD_CALLS = {
    "topk is 0": lambda x: route(x, 0),
    "topk is 13, and there are 12": lambda x: route(x, 13),
    "logits has dtype float64": lambda x: route(x.double(), 2),
    "score_function is 'relu'": lambda x: route(x, 2, function="relu"),
    "num_groups is 5": lambda x: route(x, 2, groups=5, group_topk=1),
    "num_groups is 4, but group_topk is not set": lambda x: route(x, 2, groups=4),
    "num_groups is 0": lambda x: route(x, 2, group_topk=1),
    "group_topk is 1.* Pass from 2 to 4": lambda x: route(x, 4, groups=4, group_topk=1),
    "group_topk is 3.* Pass from 1 to 2": lambda x: route(x, 2, groups=4, group_topk=3),
    "scaling_factor is inf": lambda x: route(x, 2, scale=torch.inf),
    "expert_bias is given": lambda x: route(x, 2, bias=x[0]),
    r"expert_bias has shape \[3\]": lambda x: route(x, 2, function="sigmoid", bias=x[:, 0]),
    r"tokens_per_expert has shape \[3\]": lambda x: fused_moe_aux_loss(x, x[:, 0], 3, 12, 2, 1),
    "total_num_tokens is 0": lambda x: fused_moe_aux_loss(x, x[0], 0, 12, 2, 1),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_named(message, device):
    with pytest.raises(ValueError, match=f"^fused_.*{message}"):
        BAD_CALLS[message](torch.ones(3, 12, device=device))
