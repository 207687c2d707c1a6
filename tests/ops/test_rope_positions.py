import pytest
import torch

from support.bounds import assert_same_bits
from support.c_api import ApiError, Output, RopeOptions
from support.fp8 import E5M2
from support.heads import QkNorm, rope
from support.layouts import blank, normal
from support.producers import check_fused, check_plain

BF16 = torch.bfloat16
both_directions = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


# The tokens' shape, and the options. There are angles for 40 positions.
CASES = {
    "starts": ((3, 5), {"start_positions": ints(0, 35, 7)}),
    "starts-sbhd": ((5, 3), {"start_positions": ints(0, 35, 7), "sequence_first": 1}),
    "starts-int64": ((5, 3), {"start_positions": ints(2, 35, 7, dtype=torch.int64), "sequence_first": 1}),
    "starts-strided": ((2, 1), {"start_positions": ints(39, 99, 7, 99)[::2]}),
    "lengths": ((2, 50), {"start_positions": ints(38, 0), "cu_lengths": ints(0, 2, 42)}),
    "packed": ((140,), {"cu_seqlens": ints(0, 0, 40, 41, 41, 70, 100, 140, 140)}),
    "packed-batch-of-1": ((9, 1), {"cu_seqlens": ints(0, 4, 9, dtype=torch.int64), "sequence_first": 1}),
    "packed-starts": ((9,), {"cu_seqlens": ints(0, 4, 9), "start_positions": ints(36, 3)}),
    "packed-tail": ((60,), {"cu_seqlens": ints(0, 4, 9)}),
    "packed-nothing": ((3,), {"cu_seqlens": ints(0)}),
    "packed-padded": ((96,), {"cu_seqlens": ints(0, 48, 96), "cu_lengths": ints(0, 40, 43)}),
    "ranks": ((2, 10), {"cp_size": 4, "cp_rank": 0}),
    "ranks-starts": ((6, 2), {"cp_size": 3, "cp_rank": 2, "start_positions": ints(1, 20), "sequence_first": 1}),
    "ranks-packed": ((16,), {"cp_size": 2, "cp_rank": 1, "cu_seqlens": ints(0, 4, 4, 32)}),
    "ranks-padded": ((24,), {"cp_size": 2, "cu_seqlens": ints(0, 4, 48), "cu_lengths": ints(0, 3, 43)}),
}


@both_directions
@pytest.mark.parametrize("case", CASES)
def test_positions(ng, case, backward):
    tokens, options = CASES[case]
    x, angles, key_angles = normal(*tokens, 8, 32, dtype=BF16), normal(40, 32, scale=30), normal(44, 32, scale=30)
    check_plain(ng, rope(x, angles, backward, kv_heads=2, grouped=1, key_angles=key_angles, **options))


@pytest.mark.parametrize("case", CASES)
def test_positions_under_a_qk_norm(ng, case):
    tokens, options = CASES[case]
    x = normal(*tokens, 4, 64, dtype=BF16)
    QkNorm("rms", x, normal(40, 64, scale=30), rope={"kv_heads": 1, **options}).check(ng)


@both_directions
@pytest.mark.parametrize(("head_size", "channels", "interleaved"), [(96, 48, 0), (7, 6, 0), (32, 16, 1)])
def test_other_kernels(ng, head_size, channels, interleaved, backward):
    tokens, options = CASES["packed-padded"]
    x = normal(*tokens, 3, head_size)
    check_plain(ng, rope(x, normal(40, channels, scale=30), backward, interleaved=interleaved, **options))


def test_fused_fp8(ng):
    tokens, options = CASES["packed"]
    check_fused(ng, rope(normal(*tokens, 4, 32, dtype=BF16), normal(40, 32, scale=30), True, **options), E5M2)


@both_directions
@pytest.mark.parametrize("grouped", [0, 1])
def test_packed_keys_and_values(ng, grouped, backward):
    x = normal(2, 5, 6, 32, dtype=BF16)
    check_plain(ng, rope(x, normal(5, 32, scale=30), backward, kv_heads=3, grouped=grouped))


def test_more_sequences_than_a_block_has_threads(ng):
    offsets = torch.cat([ints(0), torch.randint(3, [1500]).cumsum(0).int()])
    check_plain(ng, rope(normal(int(offsets[-1]), 1, 32, dtype=BF16), normal(2, 32), cu_seqlens=offsets))


def test_the_ranks_hold_the_chunks_of_one_whole_pass(ng):
    x, angles = normal(2, 24, 2, 32, dtype=BF16), normal(24, 32, scale=30)
    whole = rope(x, angles).plain(ng).chunk(6, dim=1)
    for rank in range(3):
        part = torch.cat([x.chunk(6, dim=1)[index] for index in (rank, 5 - rank)], dim=1)
        y = rope(part, angles, cp_size=3, cp_rank=rank).plain(ng)
        assert_same_bits(y, torch.cat([whole[rank], whole[5 - rank]], dim=1))


# Values on the device. Of the 8 tokens, those that a GPU makes NaN.
@pytest.mark.parametrize(
    ("tokens", "options", "message", "lost"),
    [
        ((2, 4), {"start_positions": ints(0, 8)}, "10 positions, but sequence 1 starts at position 8", [6, 7]),
        ((2, 4), {"start_positions": ints(-1, 0)}, "sequence 0 starts at position -1", [0]),
        ((2, 4), {"start_positions": ints(0, 2**31 - 1)}, "position 2147483647", [4, 5, 6, 7]),
        ((2, 4), {"start_positions": ints(2**32, 0, dtype=torch.int64)}, "position 4294967296", [0, 1, 2, 3]),
        ((8,), {"cu_seqlens": ints(0, 8), "start_positions": ints(3)}, "a token at index 7", [7]),
        ((8,), {"cu_seqlens": ints(0, 5, 3, 8)}, "sequence 1 runs from 5 to 3", range(8)),
        ((8,), {"cu_seqlens": ints(1, 8)}, "sequence 0 runs from 1 to 8", range(8)),
        ((8,), {"cu_seqlens": ints(0, 9)}, "from 0 to at most 8", range(8)),
        ((8,), {"cu_seqlens": ints(0, 6, 16), "cp_size": 2}, "has 6 tokens, .* multiple of 4", range(8)),
        ((2, 4), {"cu_lengths": ints(0, 5, 6)}, "length of 5, and room for 4", range(8)),
    ],
)
@pytest.mark.parametrize("entry", ["rope", "qk_norm"])
def test_a_position_without_angles_is_never_a_number(ng, entry, tokens, options, message, lost):
    x, angles = normal(*tokens, 2, 32, dtype=BF16), normal(10, 16)

    def run():
        if entry == "qk_norm":
            return QkNorm("l2", x, angles, before_rope=1, rope=options).forward(ng)
        y = blank(x.shape, BF16)
        ng.rope(x, angles, RopeOptions(**options), Output(plain=y))
        return y

    if ng.device == "cpu":
        with pytest.raises(ApiError, match=f"^ng_{entry}: .*{message}"):
            run()
    else:
        expected = torch.zeros(8, 2, 32, dtype=torch.bool)
        expected[list(lost), :, :16] = True
        assert torch.equal(run().isnan().reshape(8, 2, 32), expected)


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ((2, 4), {"start_positions": ints(0)}, r"start_positions has shape \[1\]. Pass a tensor of shape \[2\]"),
        ((2, 4), {"start_positions": torch.zeros(2)}, "start_positions has dtype float32"),
        ((2, 4), {"cu_seqlens": ints(0, 8)}, "cu_seqlens is given, but the batch is 2"),
        ((8,), {"cu_seqlens": ints()}, r"cu_seqlens has shape \[0\]"),
        ((8,), {"cu_seqlens": ints(0, 8), "cu_lengths": ints(0, 4, 8)}, r"lengths has shape \[3\]"),
        ((2, 4), {"cp_size": -1}, "cp_size is -1"),
        ((2, 4), {"cp_size": 2, "cp_rank": 2}, "cp_rank is 2. Pass a rank from 0 to 1"),
        ((2, 3), {"cp_size": 2}, "this rank has 3 tokens of each sequence"),
        ((2, 4), {"cp_size": 3}, "has 10 positions, but the sequence has 12"),
    ],
)
def test_bad_input(ng, tokens, options, message):
    x = normal(*tokens, 2, 8)
    with pytest.raises(ApiError, match=f"^ng_rope: .*{message}"):
        ng.rope(x, normal(10, 8), RopeOptions(**options), Output(plain=blank(x.shape)))
