"""rearrange, and the tiled copy beneath it, against PyTorch's permute."""

import pytest
import torch

from narrowgauge.torch import rearrange
from support.bounds import assert_same_bits, bits
from support.c_api import Api, ApiError, Flipped
from support.layouts import LAYOUTS, blank, laid_out

SIZES = [torch.uint8, torch.bfloat16, torch.float32, torch.float64]


def random_bits(shape, dtype):
    """NaNs of every kind are among them."""
    return torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8).view(dtype).squeeze(-1)


def permuted(x, bhl_to_lbh):
    return x.permute(2, 0, 1) if bhl_to_lbh else x.permute(1, 2, 0)


# Tiles have sides of 64 or 128, and serve axes of 8 or more. Runs have up to 8 elements.
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 7, 40), (1, 8, 8), (2, 64, 128), (3, 88, 136), (136, 3, 88), (2, 65, 129), (1, 9, 8194)]
)
@pytest.mark.parametrize("bhl_to_lbh", [True, False])
@pytest.mark.parametrize("dtype", SIZES, ids=str)
def test_keeps_every_bit(device, dtype, bhl_to_lbh, shape):
    x = random_bits(shape, dtype)
    y = rearrange(x.to(device), bhl_to_lbh)
    assert y.is_contiguous()
    assert_same_bits(y, permuted(x, bhl_to_lbh))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e5m2, torch.int32, torch.int64], ids=str)
def test_other_types(device, dtype):
    x = random_bits((2, 8, 24), dtype)
    assert_same_bits(rearrange(x.to(device), bhl_to_lbh=True), permuted(x, True))


@pytest.mark.parametrize("bhl_to_lbh", [True, False])
def test_the_gradient_goes_the_other_way(device, bhl_to_lbh):
    x = torch.randn(16, 3, 24, device=device, requires_grad=True)
    y = rearrange(x, bhl_to_lbh)
    grad = torch.randn_like(y)
    assert_same_bits(torch.autograd.grad(y, x, grad)[0], permuted(grad, not bhl_to_lbh))


@pytest.mark.parametrize("shape", [(1, 16, 24), (2, 1, 24), (2, 16, 1)])
def test_a_broadcast_input(device, shape):
    x = torch.randn(shape, device=device).expand(2, 16, 24)
    assert_same_bits(rearrange(x, True), permuted(x, True))


def test_empty(device):
    assert rearrange(torch.zeros(2, 0, 5, device=device), True).shape == (5, 2, 0)


@pytest.mark.parametrize("source", LAYOUTS)
@pytest.mark.parametrize("destination", LAYOUTS)
def test_c_api_in_any_layouts(device, source, destination):
    x = random_bits((16, 72, 24), torch.float16)
    y = blank((24, 16, 72), x.dtype, destination)
    Api(device).rearrange(laid_out(x, source), 1, y)
    assert_same_bits(y, permuted(x, True))


def test_c_api_with_a_negative_stride(device):
    x = random_bits((24, 2, 16), torch.float32)
    y = blank((2, 16, 24))
    Api(device).rearrange(Flipped(x), 0, y)
    assert_same_bits(y, permuted(x.flip(0), False))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"rearrange: x has shape \[2, 3\]. Pass a tensor with 3 dimensions"):
        rearrange(torch.zeros(2, 3), True)
    with pytest.raises(ValueError, match="rearrange: bhl_to_lbh is 'lbh'"):
        rearrange(torch.zeros(2, 3, 4), "lbh")
    with pytest.raises(ApiError, match=r"ng_rearrange: y has shape \[2, 3, 4\]. Pass a tensor of shape \[4, 2, 3\]"):
        Api("cpu").rearrange(torch.zeros(2, 3, 4), 1, blank((2, 3, 4)))


@pytest.mark.gpu
@pytest.mark.huge
def test_the_far_end_of_a_tensor_past_2_to_the_32():
    x = torch.randint(256, (2, 32776, 65536), dtype=torch.uint8, device="cuda")
    y = rearrange(x, True)
    assert torch.equal(bits(y[-300:]), x[..., -300:].permute(2, 0, 1))
    assert torch.equal(bits(y[:, -1, -300:]), x[-1, -300:].T)
