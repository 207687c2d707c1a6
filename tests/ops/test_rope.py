import math

import pytest
import torch

from support.blocks import FP4_GRADIENT, MX, RUNS
from support.bounds import WIDE, assert_same_bits, assert_within
from support.c_api import ApiError, Output, RopeOptions
from support.fp8 import E4M3, E5M2
from support.layouts import LAYOUTS, blank, laid_out, normal
from support.producers import check_blocks, check_fused, check_plain
from support.references import rope

BF16, FP32 = torch.bfloat16, torch.float32
both_directions = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
both_pairings = pytest.mark.parametrize("interleaved", [0, 1], ids=["halves", "interleaved"])


def random_angles(positions, channels):
    """The two angles of a pair differ, which shows a gradient that takes the sine of the wrong one."""
    return normal(positions, channels, scale=30)


@both_directions
@both_pairings
@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_dtypes(ng, dtype, interleaved, backward):
    check_plain(ng, rope(normal(2, 9, 3, 32, dtype=dtype), random_angles(9, 32), backward, interleaved=interleaved))


@both_directions
@both_pairings
@pytest.mark.parametrize(
    ("head_size", "channels"),
    [(2, 2), (7, 4), (8, 0), (24, 8), (48, 16), (64, 32), (128, 128), (43, 42), (96, 96), (272, 272), (301, 300)],
)
def test_head_sizes_and_partial_rotation(ng, head_size, channels, interleaved, backward):
    x = normal(2, 5, 5, head_size)
    check_plain(ng, rope(x, random_angles(5, channels), backward, interleaved=interleaved))


@pytest.mark.parametrize("sequence_first", [0, 1])
@pytest.mark.parametrize("shape", [(0, 4, 2), (4, 0, 2), (4, 3, 0), (1, 1, 1), (3, 43, 2), (130, 3, 9)], ids=str)
def test_shapes(ng, shape, sequence_first):
    angles = random_angles(140, 16).reshape(140, 1, 1, 16)
    check_plain(ng, rope(normal(*shape, 16), angles, sequence_first=sequence_first))


def test_a_quarter_turn_takes_u_v_to_minus_v_u(ng):
    x, angles = torch.tensor([[[[1.0, 2, 3, 4, 5]]]]), torch.full([1, 4], math.pi / 2)
    for interleaved, expected in [(0, [-3, -4, 1, 2, 5]), (1, [-2, 1, -4, 3, 5])]:
        y = blank(x.shape)
        ng.rope(x, angles, RopeOptions(interleaved=interleaved), Output(plain=y))
        assert_within(y.flatten(), torch.tensor(expected), 1e-5)


def test_positions_in_the_millions(ng):
    positions = torch.linspace(0, 4e6, 300)[:, None]
    angles = (positions * 10000 ** -torch.arange(0, 1, 1 / 16)).repeat(1, 2)
    check_plain(ng, rope(normal(1, 300, 2, 32), angles))


@both_directions
@pytest.mark.parametrize("grouped", [0, 1])
@pytest.mark.parametrize(("query_heads", "kv_heads", "head_size"), [(1, 1, 16), (6, 2, 32), (3, 3, 6), (4, 1, 22)])
def test_packed_qkv(ng, query_heads, kv_heads, head_size, grouped, backward):
    x = normal(2, 7, query_heads + 2 * kv_heads, head_size)
    angles, options = random_angles(7, head_size), {"kv_heads": kv_heads, "grouped": grouped}
    check_plain(ng, rope(x, angles, backward, **options))
    check_plain(ng, rope(x, angles, backward, key_angles=random_angles(9, head_size), interleaved=1, **options))


@both_directions
def test_without_angles_heads_only_move(ng, backward):
    case = rope(normal(2, 3, 8, 16, dtype=BF16), None, backward, kv_heads=2, grouped=1)
    assert_same_bits(case.plain(ng.bitwise), case.exact.to(BF16))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(ng, layout):
    x, angles = normal(2, 5, 3, 16, dtype=BF16), random_angles(5, 16)
    check_plain(ng, rope(laid_out(x, layout), angles))
    check_plain(ng, rope(x, laid_out(angles, layout)))
    check_plain(ng, rope(x, angles), layout)


def test_views_of_other_tensors_and_narrow_angles(ng):
    packed, angles = normal(5, 2, 9, 16, dtype=BF16), random_angles(5, 16)
    check_plain(ng, rope(packed[:, :, 3:6], angles, sequence_first=1))
    check_plain(ng, rope(packed.transpose(0, 1), angles.to(BF16)))
    check_plain(ng, rope(packed[:1, :1].expand(2, 5, 9, 16), angles[:1].expand(5, 16)))


@both_directions
@pytest.mark.parametrize("head_size", [32, 18])
def test_fused_fp8(ng, head_size, backward):
    x = normal(2, 72, 8, head_size, dtype=BF16)
    case = rope(x, random_angles(72, head_size), backward, kv_heads=2, grouped=1)
    check_fused(ng, case, E5M2 if backward else E4M3)


@pytest.mark.parametrize(("kind", "head_size"), [(RUNS, 32), (MX, 18), (FP4_GRADIENT, 32)])
def test_fused_blocks(ng, kind, head_size):
    x = normal(2, 70, 6, head_size, dtype=BF16)
    check_blocks(ng, rope(x, random_angles(70, head_size), True, kv_heads=2, grouped=1), kind)


@pytest.mark.parametrize(
    ("shape", "angles", "options", "message"),
    [
        ((5, 6, 8), (5, 8), {}, r"x has shape \[5, 6, 8\]. Pass a tensor with 4 dimensions"),
        ((2, 5, 6, 8), None, {}, "angles is NULL"),
        ((2, 5, 6, 8), (4, 8), {}, "has 4 positions, but the sequence has 5"),
        ((2, 5, 6, 8), (5, 7), {}, "has 7 channels"),
        ((2, 5, 6, 8), (5, 10), {}, "has 10 channels"),
        ((2, 5, 6, 8), (5, 2, 1, 8), {}, r"has shape \[5, 2, 1, 8\]"),
        ((2, 5, 6, 8), (5, 8), {"kv_heads": 4}, "kv_heads is 4, and the input has 6 heads"),
        ((2, 5, 6, 8), (5, 8), {"kv_heads": -1}, "kv_heads is -1"),
        ((2, 5, 6, 8), (5, 8), {"grouped": 1}, "grouped, but kv_heads is 0"),
        ((2, 5, 7, 8), (5, 8), {"grouped": 1, "kv_heads": 2}, "7 heads are grouped, but kv_heads is 2"),
        ((2, 5, 6, 8), (5, 8), {"key_angles": torch.ones(5, 8)}, "key_angles is set, but kv_heads is 0"),
        ((2, 5, 6, 8), (5, 8), {"key_angles": torch.ones(5, 4), "kv_heads": 1}, "the same channels"),
    ],
)
def test_bad_input(ng, shape, angles, options, message):
    with pytest.raises(ApiError, match=f"^ng_rope: .*{message}"):
        ng.rope(normal(*shape), angles and normal(*angles), RopeOptions(**options), Output(plain=blank(shape)))
