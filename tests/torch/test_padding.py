"""Fp8Padding and Fp8Unpadding, against PyTorch's own padding of each expert's rows."""

import pytest
import torch
from experts_harness import COUNTS, RECIPES
from layer_harness import noise, quantizing

import narrowgauge.torch as ng
from support.c_api import Api
from support.grouped import Split, even
from support.layouts import blank

ROWS = sum(COUNTS)


def padded_by_pytorch(x, counts, multiple):
    return torch.cat([torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % multiple)) for rows in x.split(counts)])


@pytest.mark.parametrize("multiple", [16, 7, 256])
@pytest.mark.parametrize(
    ("dtype", "cols", "start"),
    [(torch.bfloat16, 600, 0), (torch.bfloat16, 64, 1), (torch.float32, 1, 0), (torch.float32, 0, 0)],
)
def test_values_and_gradients(dtype, cols, start, multiple, device):
    x = noise((ROWS, start + cols), 1, dtype, device)[:, start:].requires_grad_()
    expected = padded_by_pytorch(x, COUNTS, multiple)

    y, counts = ng.Fp8Padding(len(COUNTS), multiple)(x, COUNTS)

    assert counts == [-(-count // multiple) * multiple for count in COUNTS]
    assert torch.equal(y, expected)
    other = noise(y.shape, 2, dtype, device).requires_grad_()
    (kept,) = torch.autograd.grad(expected, x, other)
    assert torch.equal(torch.autograd.grad(y, x, other)[0], kept)
    unpadded = ng.Fp8Unpadding(len(COUNTS), multiple)(other, torch.tensor(COUNTS, device=device))
    assert torch.equal(unpadded, kept)
    assert torch.equal(torch.autograd.grad(unpadded, other, x)[0], expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bool])
def test_any_dtype(dtype, device):
    x = torch.randint(1, 256, (ROWS, 3), device=device).to(dtype)
    torch.testing.assert_close(ng.Fp8Padding(len(COUNTS))(x, COUNTS)[0], padded_by_pytorch(x, COUNTS, 16))


def test_the_recipe_gives_the_default_multiple(device):
    pad, x = ng.Fp8Padding(2), torch.ones(3, 8, device=device)
    for name, multiple in {"plain": 16, "delayed": 16, "block": 16, "mxfp8": 32, "nvfp4": 64}.items():
        with quantizing(RECIPES[name]):
            assert pad(x, [1, 2])[1] == [multiple, multiple]


@pytest.mark.parametrize("counts", [[16, 0, 32], [0, 0, 0]])
def test_nothing_to_add(counts, device):
    x = torch.ones(sum(counts), 8, device=device)
    y, padded = ng.Fp8Padding(3)(x, counts)
    assert (y is x, padded) == (True, counts)
    assert ng.Fp8Unpadding(3)(x, counts) is x


def test_bad_input(device):
    x = torch.ones(20, 8, device=device)
    with pytest.raises(ValueError, match="Fp8Padding: m_splits adds up to 19, but there are 20 rows"):
        ng.Fp8Padding(2)(x, [9, 10])
    with pytest.raises(ValueError, match="Fp8Unpadding: m_splits, once padded, adds up to 32, but there are 20 rows"):
        ng.Fp8Unpadding(2)(x, [10, 10])
    with pytest.raises(ValueError, match="Fp8Padding: m_splits has 1 counts, but num_gemms is 2"):
        ng.Fp8Padding(2)(x, [20])
    with pytest.raises(ValueError, match="Fp8Unpadding: align_size is 0"):
        ng.Fp8Unpadding(2, 0)


def test_the_c_api_grows_and_shrinks_groups_at_once(device):
    x, out = noise((ROWS, 24), 1), blank([100 * len(COUNTS), 24], layout="transposed")
    Api(device).bitwise.regroup(x, Split(COUNTS).struct(), out, even(len(COUNTS), 100).struct())
    expected = torch.cat([torch.nn.functional.pad(rows, (0, 0, 0, 100 - len(rows))) for rows in x.split(COUNTS)])
    assert torch.equal(out, expected)
