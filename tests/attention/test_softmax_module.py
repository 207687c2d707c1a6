"""The PyTorch function and module of the softmax. Their kernels' tests are in tests/ops."""

import pytest
import torch

import narrowgauge.torch as ng
from support.bounds import assert_within
from support.layouts import normal
from support.references import leaf
from support.softmax import assert_is_softmax, probabilities


def usual_mask_func(scores, mask):
    return scores.masked_fill_(mask, -10000.0)


@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)], ids=["both", "input", "offset"])
def test_gradients_are_those_of_float64(device, wanted):
    x, offsets, grad = normal(2, 3, 5, 64), normal(1, 3, 1, 1) + 3, normal(2, 3, 5, 64)
    mask = torch.rand(2, 1, 1, 64) < 0.3
    exact = leaf(x), leaf(offsets)
    probabilities(exact[0], 0.5, mask, "bottom_right", exact[1])[0].backward(grad.double())
    given = [
        tensor.to(device, copy=True).requires_grad_(flag) for tensor, flag in zip((x, offsets), wanted, strict=True)
    ]

    y = ng.scaled_masked_softmax(given[0], mask.to(device), 0.5, "bottom_right", given[1])
    y.backward(grad.to(device))

    assert_is_softmax(y.detach(), x, 0.5, mask=mask, causal="bottom_right", offsets=offsets)
    for actual, reference in zip(given, exact, strict=True):
        if actual.requires_grad:
            assert_within(actual.grad, reference.grad, 1e-5 * reference.grad.abs().max())


def test_a_result_that_was_changed_in_place_is_noticed(device):
    y = ng.scaled_masked_softmax(normal(2, 64).to(device).requires_grad_())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.mul_(2).sum().backward()


@pytest.mark.parametrize(
    ("mask_type", "mask_shape", "causal"),
    [
        ("no_mask", None, None),
        ("causal", None, "top_left"),
        ("causal", (2, 1, 5, 64), "top_left"),
        ("causal_bottom_right", None, "bottom_right"),
        ("padding", (2, 1, 1, 64), None),
        ("padding_causal", (2, 1, 1, 64), "top_left"),
        ("padding_causal_bottom_right", (2, 1, 5, 64), None),
        ("arbitrary", (1, 3, 5, 64), None),
    ],
)
def test_mask_types(device, mask_type, mask_shape, causal):
    x, offsets = normal(2, 3, 5, 64, dtype=torch.bfloat16), torch.zeros(3)
    mask = None if mask_shape is None else torch.rand(mask_shape) < 0.3
    module, inputs = ng.FusedScaleMaskSoftmax(usual_mask_func), (x.to(device), mask_shape and mask.to(device))

    assert_is_softmax(module(*inputs, mask_type), x, mask=mask, causal=causal)
    y = module(*inputs, mask_type, 0.25, offsets.to(device))
    assert_is_softmax(y, x, 0.25, mask=mask, causal=causal, offsets=offsets)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(1, 2, 7, 7), (1, 1, 1, 3), (3, 1, 9, 77)], ids=str)
def test_a_causal_mask_holds_at_shapes_that_other_fused_kernels_refuse(device, shape, dtype):
    """NVIDIA/TransformerEngine#1524: the fallback for such shapes left the mask out."""
    x = normal(*shape, dtype=dtype)
    y = ng.FusedScaleMaskSoftmax(usual_mask_func)(x.to(device), None, "causal")
    assert not y.triu(1).any()
    assert_is_softmax(y, x, causal="top_left")


@pytest.mark.parametrize(
    ("mask_shape", "mask_type", "message"),
    [
        (None, "upper", "attn_mask_type is 'upper'"),
        (None, "padding", "mask is None and attn_mask_type 'padding'"),
        ((3, 4), "no_mask", r"mask is a tensor of shape \[3, 4\] and attn_mask_type 'no_mask'"),
        ((1, 1, 1, 4), "padding_causal_bottom_right", r"with the last dimensions \[3, 4\]"),
        ((1, 1, 4, 4), "arbitrary", r"the mask has shape \[1, 1, 4, 4\]"),
    ],
)
def test_masks_that_contradict_their_type(mask_shape, mask_type, message):
    mask = mask_shape and torch.zeros(mask_shape, dtype=torch.bool)
    with pytest.raises(ValueError, match=f"^FusedScaleMaskSoftmax: .*{message}"):
        ng.FusedScaleMaskSoftmax()(torch.ones(1, 2, 3, 4), mask, mask_type)


@pytest.mark.parametrize(("name", "value"), [("causal", True), ("scale", None), ("scale", float("inf"))])
def test_bad_options(name, value):
    with pytest.raises(ValueError, match=f"^scaled_masked_softmax: {name} is"):
        ng.scaled_masked_softmax(torch.ones(3, 4), **{name: value})


def test_only_a_mask_func_that_the_kernel_can_stand_in_for_is_taken():
    ng.FusedScaleMaskSoftmax(lambda scores, mask: scores - 1e4 * mask)
    for other in (lambda scores, mask: scores.masked_fill(~mask, -1e4), lambda scores, mask: scores * ~mask):
        with pytest.raises(NotImplementedError, match=r"^FusedScaleMaskSoftmax: mask_func is"):
            ng.FusedScaleMaskSoftmax(other)
