"""The operations on lists of tensors, against float64 and torch.optim."""

import math

import pytest
import torch

from narrowgauge.torch import optimizers
from narrowgauge.torch.optimizers import multi_tensor_applier as apply


def tensors(device):
    torch.manual_seed(0)
    flat = torch.randn(30000, device=device)
    return [flat[:9000], flat[:0], flat[9001:18000].bfloat16(), flat[18001:27000], flat[27000:].view(30, 100)[:, :7].T]


def flag(device, value=0):
    return torch.tensor([value], dtype=torch.int32, device=device)


def test_scale_converts_or_works_in_place(device):
    inputs, found = tensors(device), flag(device)
    expected = [x.double() * 0.25 for x in inputs]
    outputs = [torch.empty(x.shape, dtype=torch.float16, device=device) for x in inputs]
    apply(optimizers.multi_tensor_scale, found, [inputs, outputs], 0.25)
    apply(optimizers.multi_tensor_scale_tensor, found, [inputs, inputs], torch.tensor([0.25], device=device))
    for x, y, exact in zip(inputs, outputs, expected, strict=True):
        assert torch.equal(x.double(), exact)
        assert torch.equal(y, exact.half())
    assert found.item() == 0


def test_norms_match_float64(device):
    inputs, found = tensors(device), flag(device)
    exact = torch.stack([x.double().norm() for x in inputs])
    total, each = apply(optimizers.multi_tensor_l2norm, found, [inputs], True)
    torch.testing.assert_close((total.double(), each.double()), (exact.norm()[None], exact), rtol=1e-6, atol=0)
    total, each = apply(optimizers.multi_tensor_unscale_l2norm, found, [inputs], torch.tensor(0.5, device=device))
    assert total.item() == pytest.approx(exact.norm().item() / 2, rel=1e-6)
    assert each.shape == (0,)
    assert found.item() == 0


def test_norms_of_many_tensors_and_of_none(device):
    inputs = [torch.ones(n % 5, device=device) for n in range(600)]
    total, each = apply(optimizers.multi_tensor_l2norm, None, [inputs], True)
    assert each.tolist() == pytest.approx([math.sqrt(n % 5) for n in range(600)])
    assert total.item() == pytest.approx(math.sqrt(1200))
    for nothing in [], inputs[:1]:
        assert apply(optimizers.multi_tensor_l2norm, flag(device), [nothing])[0].tolist() == [0]


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_value_that_is_not_finite_sets_the_flag(device, value):
    inputs, flags = tensors(device), [flag(device), flag(device)]
    inputs[2][-1] = value
    apply(optimizers.multi_tensor_l2norm, flags[0], [inputs])
    apply(optimizers.multi_tensor_scale, flags[1], [inputs, inputs], 1.0)
    assert [found.item() for found in flags] == [1, 1]


@pytest.mark.parametrize("variant", ["adam", "adam_capturable_master", "adam_param_remainder", "sgd"])
def test_steps_follow_torch_unless_the_flag_is_set(device, variant):
    torch.manual_seed(0)
    p, g = torch.randn(2, 300, device=device).bfloat16()
    m, v, master, remainder = torch.zeros(300, device=device), torch.zeros(300, device=device), p.float(), None
    twin = torch.nn.Parameter(p.cpu().double())
    twin.grad = g.cpu().double()
    lists, factor = [g, p, m, v, master], 1.0
    if variant == "sgd":
        lists, reference, factor = [g, master, m, p], torch.optim.SGD([twin], 0.1, 0.9, 0.2, 0.3), 0.5
    else:
        reference = torch.optim.AdamW([twin], 0.1, (0.8, 0.9), 0.5, 0.3)
    if variant == "adam_param_remainder":
        lists[4] = remainder = torch.zeros(300, dtype=torch.int16, device=device)
    factor = 0.5 if variant == "adam_capturable_master" else factor
    twin.grad *= factor

    for step, skip in (1, 0), (2, 1), (2, 0):
        arguments = 0.1, 0.8, 0.9, 0.5, step, 1, True, 0.3
        if variant == "sgd":
            arguments = 0.3, 0.9, 0.2, 0.1, False, step == 1, False, factor
        elif variant == "adam_capturable_master":
            lr, inverse = torch.tensor([0.1, factor], device=device)
            arguments = lr, 0.8, 0.9, 0.5, flag(device, step), 1, True, 0.3, inverse
        apply(getattr(optimizers, f"multi_tensor_{variant}"), flag(device, skip), [[x] for x in lists], *arguments)
        if not skip:
            reference.step()
    if remainder is not None:
        master = ((p.view(torch.int16).int() << 16) + remainder.int()).view(torch.float32)
    torch.testing.assert_close(master.cpu().double(), twin.detach(), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(p.float(), master, rtol=2**-8, atol=0)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_the_capturable_step_can_be_captured():
    g, p, m, v = (torch.full((5,), value, device="cuda") for value in (2.0, 0.0, 0.0, 0.0))
    lr, inverse, step = torch.tensor(0.25, device="cuda"), torch.ones(1, device="cuda"), flag("cuda", 1)
    arguments = None, [[g], [p], [m], [v]], lr, 0.9, 0.99, 0.0, step, 1, True, 0.0, inverse
    apply(optimizers.multi_tensor_adam_capturable, *arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        apply(optimizers.multi_tensor_adam_capturable, *arguments)
    step += 1
    graph.replay()
    assert p.tolist() == pytest.approx([-0.5] * 5, rel=1e-5)  # A steady gradient moves it by the rate in each step.


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ([[torch.ones(2)], []], r"tensor_lists has lists of \[1, 0\] tensors. Pass 2 lists"),
        ([[torch.ones(2)], [torch.ones(3)]], r"output 0 has shape \[3\]"),
        ([[torch.ones(2)], [torch.ones(1).expand(2)]], "output 0"),
        ([[torch.ones(2).long()], [torch.ones(2)]], "input 0 has dtype int64"),
    ],
)
def test_bad_lists_are_named(lists, message):
    with pytest.raises(ValueError, match=f"multi_tensor_scale: {message}"):
        apply(optimizers.multi_tensor_scale, None, lists, 2.0)
