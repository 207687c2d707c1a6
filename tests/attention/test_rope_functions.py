"""The PyTorch functions and modules of RoPE and the L2 norm. Their kernels' tests are in tests/ops."""

import pytest
import torch

import narrowgauge.torch as ng
from support.bounds import U, assert_within, rounded
from support.heads import rope
from support.layouts import normal
from support.references import leaf

BF16 = torch.bfloat16

# The tokens' shape, and the options.
CASES = {
    "sbhd": ((5, 2), {}),
    "sbhd-starts": ((5, 2), {"start_positions": torch.tensor([3, 15], dtype=torch.int32)}),
    "bshd-ranks": ((2, 6), {"cp_size": 2, "cp_rank": 1, "interleaved": True}),
    "thd-starts": ((9,), {"cu_seqlens": torch.tensor([0, 2, 9]), "start_positions": torch.tensor([18, 1])}),
    "thd-ranks": ((8,), {"cu_seqlens": torch.tensor([0, 4, 16], dtype=torch.int32), "cp_size": 2}),
}


def arguments(case, device):
    """The tokens' shape, the function's options and the reference's."""
    tokens, options = CASES[case]
    tensor_format = case.partition("-")[0]
    given = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
    return tokens, given | {"tensor_format": tensor_format}, options | {"sequence_first": tensor_format == "sbhd"}


def assert_is(actual, case):
    assert_within(actual.reshape(case.exact.shape), case.exact, rounded(case.exact, case.error, case.dtype))


@pytest.mark.parametrize("case", CASES)
def test_apply_rotary_pos_emb(device, case):
    tokens, given, options = arguments(case, device)
    x, grad, angles = normal(*tokens, 3, 32, dtype=BF16), normal(*tokens, 3, 32, dtype=BF16), normal(20, 1, 1, 16)
    t = x.to(device, copy=True).requires_grad_()

    y = ng.apply_rotary_pos_emb(t, angles.to(device), **given)
    y.backward(grad.to(device))

    assert y.shape == x.shape
    assert_is(y.detach(), rope(x, angles, **options))
    assert_is(t.grad, rope(grad, angles, True, **options))


@pytest.mark.parametrize("case", CASES)
def test_apply_fused_qkv_rotary_pos_emb(device, case):
    tokens, given, options = arguments(case, device)
    x, grad = normal(*tokens, 10, 64, dtype=BF16), normal(*tokens, 10, 64, dtype=BF16)
    angles, key_angles = normal(20, 1, 1, 64), normal(21, 1, 1, 64)
    qkv = x.reshape(*tokens, 2, 320).to(device, copy=True).requires_grad_()
    options |= {"kv_heads": 2, "grouped": 1, "key_angles": key_angles}

    parts = ng.apply_fused_qkv_rotary_pos_emb(qkv, angles.to(device), key_angles.to(device), [192, 64, 64], **given)
    torch.autograd.backward(parts, grad.to(device).split([6, 2, 2], dim=-2))

    assert [part.shape for part in parts] == [(*tokens, heads, 64) for heads in (6, 2, 2)]
    assert all(part.is_contiguous() for part in parts)
    assert_is(torch.cat(parts, dim=-2).detach(), rope(x, angles, **options))
    assert_is(qkv.grad, rope(grad, angles, True, **options))


def test_a_part_of_fused_qkv_that_is_not_used_gets_a_zero_gradient(device):
    qkv, angles = normal(3, 1, 1, 192).to(device).requires_grad_(), normal(3, 1, 1, 64).to(device)
    ng.apply_fused_qkv_rotary_pos_emb(qkv, angles, angles, [64, 64, 64])[2].sum().backward()
    assert qkv.grad.cpu().eq(torch.arange(192) >= 128).all()


def test_start_positions_are_read_anew_on_every_call(device):
    """On a GPU, the later calls replay a graph."""
    x, angles = normal(2, 1, 2, 32, dtype=BF16), normal(20, 1, 1, 32)
    on_device, starts = (x.to(device), angles.to(device)), torch.tensor([0, 9], dtype=torch.int32, device=device)
    for _ in range(8):
        y = ng.apply_rotary_pos_emb(*on_device, "bshd", starts).cpu()
        assert_is(y, rope(x, angles, start_positions=starts.cpu()))
        starts += 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_format": "hbsd"}, "tensor_format is 'hbsd'"),
        ({"tensor_format": "thd"}, "Pass cu_seqlens with 'thd'"),
        ({"cu_seqlens": torch.tensor([0, 2])}, "Pass cu_seqlens with 'thd', and only then"),
        ({"tensor_format": "thd", "cu_seqlens": torch.tensor([0, 2])}, r"the input has shape \[2, 1, 1, 12\]"),
        ({"cp_size": 0}, "cp_size is 0"),
        ({"cp_rank": 1}, "cp_rank is 1"),
        ({"start_positions": torch.tensor([1])}, "has 2 positions, but sequence 0 starts at position 1"),
    ],
)
def test_bad_options(options, message):
    x, angles = torch.ones(2, 1, 1, 12), torch.ones(2, 1, 1, 4)
    with pytest.raises(ValueError, match=f"^apply_rotary_pos_emb: .*{message}"):
        ng.apply_rotary_pos_emb(x, angles, **options)
    with pytest.raises(ValueError, match=f"^apply_fused_qkv_rotary_pos_emb: .*{message}"):
        ng.apply_fused_qkv_rotary_pos_emb(x, angles, angles, [4, 4, 4], **options)


@pytest.mark.parametrize("split", [[4, 4], [4, 4, 8], [6, 4, 2], [2, 5, 5], [12, 0, 0], [4, 4, 4.0], 12], ids=str)
def test_a_split_that_does_not_fit(split):
    angles = torch.ones(2, 1, 1, 4)
    with pytest.raises(ValueError, match=r"^apply_fused_qkv_rotary_pos_emb: .*qkv_split_arg_list is"):
        ng.apply_fused_qkv_rotary_pos_emb(torch.ones(2, 1, 1, 12), angles, angles, split)


def test_l2_normalization(device):
    x, grad = normal(5, 2, 3, 64), normal(5, 2, 3, 64)
    wide = leaf(x)
    exact = wide * (wide.square().sum(-1, keepdim=True) + 0.5).rsqrt()
    exact.backward(grad.double())
    module, given = ng.L2Normalization(eps=0.5), x.to(device, copy=True).requires_grad_()

    y = module(given)
    y.backward(grad.to(device))

    assert not module.state_dict()
    assert_within(y.detach(), exact.detach(), 16 * U * exact.detach().abs())
    assert_within(given.grad, wide.grad, 16 * U)
