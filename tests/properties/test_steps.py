"""The optimizers' ops on lists of tensors, against torch.optim in float64."""

import pytest
import torch

from support.bounds import U, assert_same_bits, assert_within, rounded
from support.c_api import Projection, StepOptions, TensorList, Weights
from support.cases import for_all
from support.layouts import blank, normal, state


def listed(tensors):
    return TensorList(count=len(tensors), tensors=tensors)


def shapes_of(case):
    return [case.leading(4200) for _ in range(case.size(4, 1))]


def twins_of(values, gradients):
    twins = [torch.nn.Parameter(value.double()) for value in values]
    for twin, gradient in zip(twins, gradients, strict=True):
        twin.grad = gradient.double()
    return twins


@for_all
def test_scaling_and_norms(case):
    inputs = [normal(*shape, dtype=case.dtype()) for shape in shapes_of(case)]
    outputs, total, each = [blank(x.shape, case.dtype()) for x in inputs], blank([1]), blank([len(inputs)])

    case.api.scale_tensors(listed(inputs), 0.25, None, listed(outputs), None)
    case.api.norm_tensors(listed(inputs), None, total, each, None)

    for x, y in zip(inputs, outputs, strict=True):
        assert_same_bits(y, (x.float() / 4).to(y.dtype))
    norms = torch.stack([x.double().norm() for x in inputs])
    assert_within(each, norms, 64 * U * norms, "each norm")
    assert_within(total[0], norms.norm(), 64 * U * norms.norm(), "the total")


@for_all
def test_adam_and_sgd(case):
    shapes, dtype, adam = shapes_of(case), case.dtype(), case.flag()
    gradients, masters = [normal(*shape, dtype=dtype) for shape in shapes], [state(normal(*shape)) for shape in shapes]
    parameters, twins = [state(master.to(dtype)) for master in masters], twins_of(masters, gradients)
    moments = {
        name: listed([state(torch.zeros(shape)) for shape in shapes])
        for name in ["first_moments", "second_moments"][: 1 + adam]
    }
    weights = Weights(gradients=listed(gradients), parameters=listed(parameters), masters=listed(masters), **moments)
    reference = (
        torch.optim.AdamW(twins, 0.1, (0.8, 0.9), 0.05, 0.3) if adam else torch.optim.SGD(twins, 0.1, 0.9, 0, 0.3)
    )

    for step in (1, 2):
        if adam:
            options = StepOptions(weight_decay=0.3, decoupled_decay=1, bias_correction=1, step=step)
            case.api.adam(weights, 0.1, 0.8, 0.9, 0.05, options)
        else:
            case.api.sgd(weights, 0.1, 0.9, 0.0, StepOptions(weight_decay=0.3, first_run=int(step == 1)))
        reference.step()

    for master, parameter, twin in zip(masters, parameters, twins, strict=True):
        assert_within(master, twin.detach(), 32 * U * (1 + twin.detach().abs()))
        assert_same_bits(parameter, master.to(dtype))


@pytest.mark.unsanitized
@for_all
def test_muon(case):
    """The iteration is a polynomial of the singular values, whose slope magnifies each rounding to BF16."""
    sides = [case.size(17) for _ in range(case.size(3, 1))]
    gradients = [normal(*[side, 3 * side + case.size(70)][:: case.pick([1, -1])]) for side in sides]
    parameters, buffers = ([state(torch.zeros_like(gradient)) for gradient in gradients] for _ in "ab")
    weights = Weights(gradients=listed(gradients), parameters=listed(parameters), first_moments=listed(buffers))

    case.api.muon(weights, 0.1, 0.9, None, None)

    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient.numel():
            u, singular, v = torch.linalg.svd(gradient.double() / gradient.norm(), full_matrices=False)
            for _ in range(5):
                singular = 3.4445 * singular - 4.775 * singular**3 + 2.0315 * singular**5
            exact = -0.1 * max(1, len(gradient) / gradient.shape[1]) ** 0.5 * (u * singular) @ v
            assert (parameter - exact).norm() <= 0.15 * exact.norm()


@for_all
def test_qk_clip(case):
    heads, size = case.size(5, 1), case.size(33, 1)
    before, max_logit = normal(heads * 3 * size, case.size(70), dtype=case.dtype()), 20 * torch.rand(heads)
    weight, rows = state(before), {"query_stride": 3 * size, "key_row": size, "key_stride": 3 * size}

    case.api.qk_clip(
        [Projection(tensor=weight, max_logit=max_logit, kv_heads=heads, head_size=size, **rows)], 1, 10.0, 0.25
    )

    factors = (10 / max_logit.double()).clamp(max=1)[:, None] ** torch.tensor([0.25, 0.75, 0])
    exact = before * factors.flatten().repeat_interleave(size)[:, None]
    assert_within(weight, exact, rounded(exact, 16 * U * exact.abs(), weight.dtype))
