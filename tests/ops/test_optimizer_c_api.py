"""That each argument of the optimizers' C entries reaches its op. tests/optimizers has the ops' own tests."""

import math

import pytest
import torch

from support.c_api import ApiError, NewtonSchulz, Projection, StepOptions, TensorList, Weights, written
from support.layouts import normal


def listed(*tensors, scales=None):
    return TensorList(count=len(tensors), tensors=[written(t) for t in tensors], scales=scales and [written(scales[0])])


def twin_of(param, gradient):
    twin = torch.nn.Parameter(param.double())
    twin.grad = gradient.double()
    return twin


def test_scaling_to_blocks_and_back_and_norms(ng):
    x, back = normal(300), torch.zeros(300)
    x[128:] *= 1e-12
    codes = listed(torch.zeros(300, dtype=torch.float8_e4m3fn), scales=[scales := torch.zeros(3)])
    ng.bitwise.scale_tensors(listed(x), 2.0, torch.tensor([4.0]), codes, None)
    ng.scale_tensors(codes, 1.0, None, listed(back), None)
    ng.scale_tensors(listed(back), 0.125, None, None, None)
    for block, values, scale in zip(x.split(128), back.split(128), scales.tolist(), strict=True):
        assert scale == 2 ** math.ceil(math.log2(8 * block.abs().max() / 448))
        assert torch.equal(values, (8 * block / scale).to(torch.float8_e4m3fn).float() * scale / 8)

    total, each = written(torch.zeros(1)), written(torch.zeros(2))
    ng.norm_tensors(listed(torch.ones(9), torch.ones(16)), torch.tensor([2.0]), total, each, None)
    assert (total.tolist(), each.tolist()) == ([10], [6, 8])


def test_adam_with_remainders_and_all_controls_on_the_device(ng):
    g, p = normal(2, 300, dtype=torch.bfloat16)
    low, (m, v), count = torch.zeros(300, dtype=torch.int16), torch.zeros(2, 300), torch.zeros(1, dtype=torch.int32)
    twin = twin_of(p, g.double() / 20)
    reference = torch.optim.AdamW([twin], 0.1, (0.8, 0.9), 0.05, 0.3)
    weights = Weights(
        gradients=listed(g),
        parameters=listed(p),
        remainders=listed(low),
        first_moments=listed(m),
        second_moments=listed(v),
    )
    controls = {"lr": torch.tensor(0.1), "inverse_scale": torch.tensor(0.5), "gradient_norm": torch.tensor(40.0)}
    for skip in 0.0, 1.0, 0.0:
        options = StepOptions(
            weight_decay=0.3,
            decoupled_decay=1,
            bias_correction=1,
            step_count=written(count),
            skip=torch.tensor(skip),
            max_grad_norm=2.0,
            **controls,
        )
        ng.adam(weights, 0.0, 0.8, 0.9, 0.05, options)
    for _ in range(2):
        reference.step()
    torch.testing.assert_close(((p.view(torch.int16).int() << 16) + low.int()).view(torch.float32), twin.float())
    assert count.item() == 2


def test_sgd_on_a_master_alone(ng):
    g, w = normal(2, 300)
    twin = twin_of(w, g)
    reference = torch.optim.SGD([twin], 0.1, 0.9, 0.2, 0.3)
    weights = Weights(gradients=listed(g), masters=listed(w), first_moments=listed(torch.full((300,), math.nan)))
    for first_run in 1, 0:
        ng.sgd(weights, 0.1, 0.9, 0.2, StepOptions(weight_decay=0.3, first_run=first_run))
        reference.step()
    torch.testing.assert_close(w, twin.float())


@pytest.mark.unsanitized
def test_muon(ng):
    g, p = normal(24, 40), torch.zeros(24, 40)
    twin = twin_of(p, g)
    weights = Weights(gradients=listed(g), parameters=listed(p), first_moments=listed(torch.zeros(24, 40)))
    ng.muon(weights, 0.1, 0.9, NewtonSchulz(a=2.0, b=-1.5, c=0.5, steps=3, rate=1), StepOptions(nesterov=1))
    torch.optim.Muon([twin], 0.1, 0, 0.9, True, (2, -1.5, 0.5), ns_steps=3, adjust_lr_fn="match_rms_adamw").step()
    assert (p - twin).norm() < 0.02 * twin.norm()


def test_qk_clip_takes_any_strides_and_leaves_scores_that_are_not_finite(ng):
    weight, max_logit = written(torch.ones(5, 24, dtype=torch.float16).T), torch.tensor([160, 5, math.inf, math.nan])
    rows = Projection(
        tensor=weight, max_logit=max_logit, kv_heads=4, head_size=2, query_stride=6, key_row=2, key_stride=6
    )
    ng.qk_clip([rows], 1, 10.0, 0.25)
    assert weight.T.tolist() == [[0.5, 0.5, 0.125, 0.125] + [1] * 20] * 5
    rows.members["key_row"] = 5
    with pytest.raises(ApiError, match=r"projections\[0\] has 24 rows, which do not hold"):
        ng.qk_clip([rows], 1, 10.0, 0.25)


@pytest.mark.parametrize(
    ("lr", "options", "message"),
    [
        (-1.0, {}, "lr is -1"),
        (0.1, {"bias_correction": 1}, "step is 0. Count steps from 1"),
        (0.1, {"nesterov": 1}, "options.nesterov is 1, but this method has no such option"),
        (0.1, {"max_grad_norm": 1.0}, "options.max_grad_norm is 1. Pass a positive number with"),
        (0.1, {}, "the first moment of parameter 0"),
    ],
)
def test_bad_arguments_are_named(ng, lr, options, message):
    names = ["gradients", "parameters", *([] if "moment" in message else ["first_moments", "second_moments"])]
    with pytest.raises(ApiError, match=f"ng_adam: {message}"):
        ng.adam(Weights(**{name: listed(torch.ones(3)) for name in names}), lr, 0.9, 0.99, 1e-8, StepOptions(**options))
