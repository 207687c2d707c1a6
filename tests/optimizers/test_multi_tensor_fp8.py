"""multi_tensor_adam_fp8, against PyTorch's AdamW in float64 and ml_dtypes' casts."""

import pytest
import torch

from narrowgauge.torch.optimizers import multi_tensor_adam_fp8, multi_tensor_applier
from support import fp8

SHAPES = (1100, 33), (7,), ()  # The first is several chunks, whole and not.
NUMBERS = 0.1, 0.9, 0.99, 1e-8, 1, 1, True, 0.05


def make_lists(device):
    torch.manual_seed(0)
    gradients, masters = ([torch.randn(shape, device=device) for shape in SHAPES] for _ in range(2))
    kinds = torch.uint8, torch.float32, torch.float32
    zeros = [[torch.zeros(shape, dtype=dtype, device=device) for shape in SHAPES] for dtype in kinds]
    numbers = torch.tensor([[200.0, 3.0, 0.5], [0.0, 50.0, 0.0], [0.0, 0.0, 0.0]], device=device)
    return [gradients, *zeros, masters, *(list(row.split(1)) for row in numbers)]


@pytest.mark.parametrize(("dtype", "skips"), [(fp8.E4M3, False), (fp8.E5M2, False), (fp8.E4M3, True)])
def test_a_step(dtype, skips, device):
    lists = make_lists(device)
    gradients, codes, _, _, masters, scales, amaxes, inverses = lists
    exact, floors = [master.double() for master in masters], [amax.item() for amax in amaxes]
    for weight, gradient in zip(exact, gradients, strict=True):
        weight.grad = gradient.double()
    if not skips:
        torch.optim.AdamW(exact, 0.1, (0.9, 0.99), 1e-8, 0.05).step()
    flag = torch.tensor([skips], dtype=torch.int32, device=device)

    multi_tensor_applier(multi_tensor_adam_fp8, flag, lists, *NUMBERS, dtype)

    for index, master in enumerate(masters):
        torch.testing.assert_close(master.double(), exact[index], rtol=0, atol=1e-6)
        values, scale = master.cpu().flatten(), scales[index].item()
        assert torch.equal(codes[index].cpu().flatten(), fp8.encode(values, scale, dtype).view(torch.uint8))
        assert amaxes[index].item() == max(floors[index], fp8.amax_of(values))
        assert inverses[index].item() == pytest.approx(1 / scale, rel=1e-6)


def test_more_tensors_than_one_launch_holds_and_strided_codes(device):
    masters = torch.randn(300, 5, device=device)
    codes = torch.zeros(5, 300, dtype=torch.uint8, device=device).T
    scales, (amaxes, inverses) = torch.arange(1.0, 301, device=device), torch.zeros(2, 300, device=device)
    gradients, exp_avgs, exp_avg_sqs = torch.zeros(3, 300, 5, device=device)
    lists = [list(each) for each in (gradients, codes, exp_avgs, exp_avg_sqs, masters, scales, amaxes, inverses)]
    skip = torch.ones(1, dtype=torch.int32, device=device)

    multi_tensor_applier(multi_tensor_adam_fp8, skip, lists, *NUMBERS, fp8.E4M3)

    assert torch.equal(codes.cpu(), fp8.encode((masters * scales[:, None]).cpu(), 1.0, fp8.E4M3).view(torch.uint8))
    assert torch.equal(amaxes, masters.abs().amax(1))
    torch.testing.assert_close(inverses, 1 / scales)


@pytest.mark.parametrize(
    ("number", "bad", "message"),
    [(1, torch.zeros(7), "dtype is torch.float32"), (6, torch.zeros(2), "has 2 elements on .* Pass 1 on")],
)
def test_a_bad_list_changes_nothing(number, bad, message, device):
    lists = make_lists(device)
    before, lists[number][1] = lists[4][0].clone(), bad.to(device)
    with pytest.raises(ValueError, match=rf"^multi_tensor_adam_fp8: tensor_lists\[{number}\]\[1\].*{message}"):
        multi_tensor_applier(multi_tensor_adam_fp8, None, lists, *NUMBERS, fp8.E4M3)
    assert torch.equal(lists[4][0], before)
