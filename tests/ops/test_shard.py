"""ng_partial_amax and ng_partial_cast: the shards of a matrix, joined, are the whole matrix quantized by NumPy."""

import math
from dataclasses import replace

import pytest
import torch

from support import blocks, fp8
from support.bounds import assert_same_bits
from support.c_api import (
    BLOCK,
    CURRENT,
    DELAYED,
    INVALID_ARGUMENT,
    MXFP8,
    NVFP4,
    Api,
    ApiError,
    Quantizer,
    Shard,
)
from support.layouts import blank, state
from support.shards import check, maximum, shards_of

KINDS = {name: kind for name, kind in blocks.KINDS.items() if not kind.hadamard}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("rounding", [None, torch.bfloat16])
def test_shards_that_end_inside_blocks(kind, rounding, ng):
    x = blocks.uneven(131, 144 if kind.scaling == NVFP4 else 139, torch.float32)
    check(ng, x, kind, [6, 10, 5000, 17_902] if kind.scaling == NVFP4 else [5, 9, 5003, 17_901], rounding)


@pytest.mark.parametrize("kind", [blocks.MX, blocks.RUNS, blocks.SQUARES], ids=["mx", "runs", "squares"])
def test_blocks_that_run_down_the_columns(kind, ng):
    check(ng, blocks.uneven(139, 70, torch.float32), kind, [33, 4001], columnwise=True)


@pytest.mark.parametrize("layout", ["unaligned", "strided"])
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.bfloat16, None), (torch.float32, torch.float16)])
def test_any_layout_and_type(layout, dtype, rounding, ng):
    check(ng, blocks.uneven(40, 64, dtype), blocks.MX, [1024], rounding, layout)


@pytest.mark.parametrize("kind", [replace(blocks.RUNS, amax_epsilon=1e-3), blocks.SQUARES, blocks.MX, blocks.FP4])
@pytest.mark.parametrize("special", [0.0, 1e-41, math.inf, -math.nan])
def test_zeros_subnormals_infinities_and_nan(kind, special, ng):
    x = blocks.uneven(4, 160, torch.float32)
    x[1], x[2, 37] = special, special
    check(ng, x, kind, [170, 358])


@pytest.mark.parametrize("shape", [(0, 32), (5, 0)])
def test_an_empty_matrix(shape, ng):
    check(ng, torch.empty(shape), blocks.MX, [])


@pytest.mark.parametrize("dtype", fp8.FORMATS)
@pytest.mark.parametrize("scaling", [DELAYED, CURRENT])
def test_one_scale_for_the_matrix(dtype, scaling, ng):
    x = torch.randn(37, 45)
    x[3, 3] = math.nan
    shards, given = shards_of(x, [7, 1000]), torch.tensor([300.0]) if scaling == DELAYED else None
    amaxes = [state([0.5]) for _ in shards]
    for shard, amax in zip(shards, amaxes, strict=True):
        ng.bitwise.partial_amax(shard, Quantizer(scaling=scaling, scale=given, amax=amax), None)
    assert amaxes[0].item() == (0.5 if scaling == DELAYED else 0)
    assert maximum(amaxes).item() == fp8.amax_of(x)

    scale = 300.0 if scaling == DELAYED else fp8.current_scale(fp8.amax_of(x), dtype)
    for shard in shards:
        values = shard.members["values"]
        codes, scale_inv = blank(values.shape, dtype), blank([1])
        ng.bitwise.partial_cast(
            shard, Quantizer(scaling=scaling, scale=given, amax=maximum(amaxes)), None, codes, scale_inv
        )
        assert_same_bits(codes, fp8.encode(values, scale, dtype))
        assert_same_bits(scale_inv, 1 / torch.tensor([scale]))


def test_a_shard_beyond_2_to_the_32_elements(ng):
    x, kind = blocks.uneven(2, 256, torch.float32), blocks.SQUARES
    shard = Shard(values=x.flatten(), start=2**25 * 256, rows=2**25 + 2, cols=256)
    quantizer = Quantizer(scaling=BLOCK, square_blocks=1, power_of_two=1)
    block_amax, codes, scale_inv = blank([2**18 + 1, 2]), blank([512], kind.dtype), blank([2**18 + 1, 2])
    ng.partial_amax(shard, quantizer, block_amax)
    ng.partial_cast(shard, quantizer, block_amax, codes, scale_inv)
    blocks.assert_quantizes(x, blocks.Codes(kind, codes.view(2, 256), scale_inv[-1:]), None)
    assert not block_amax[:-1].any()


@pytest.mark.parametrize(
    ("shard", "quantizer", "arguments", "message"),
    [
        ({"start": 100}, {}, {}, r"32 elements from offset 100, but the matrix has shape \[4, 32\]"),
        ({"start": -1}, {}, {}, "offset -1"),
        ({"rows": -4}, {}, {}, r"shape \[-4, 32\]"),
        ({"rows": 2**62}, {}, {}, "sizes that a tensor can have"),
        ({"values": torch.ones(4, 8)}, {}, {}, "the shard has"),
        ({"rounding": 3}, {}, {}, "shard.rounding is 3"),
        ({"start": 1}, {"scaling": NVFP4, "amax": torch.ones(1)}, {"codes": blank([16], torch.uint8)}, "two to a byte"),
        ({"columnwise": 1}, {"scaling": CURRENT, "amax": torch.ones(1)}, {}, "columnwise is set"),
        ({}, {"scaling": 0}, {}, "no scaling"),
        ({}, {"scaling": CURRENT}, {"block_amax": None}, "the quantizer's amax"),
        ({}, {"scaling": CURRENT, "amax": torch.ones(1)}, {}, "block_amax is set"),
        ({}, {}, {"block_amax": torch.ones(4, 2)}, r"block_amax has shape \[4, 2\]"),
        ({}, {}, {"codes": blank([31], fp8.E4M3)}, r"codes has shape \[31\]"),
        ({}, {}, {"scale_inv": blank([4, 1])}, "scale_inv has dtype float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(shard, quantizer, arguments, message):
    shard = Shard(**{"values": torch.ones(32), "rows": 4, "cols": 32} | shard)
    tensors = {"block_amax": torch.ones(4, 1), "codes": blank([32], fp8.E4M3), "scale_inv": blank([4, 1], torch.uint8)}
    with pytest.raises(ApiError, match=f"ng_partial_cast: .*{message}") as raised:
        Api("cpu").partial_cast(shard, Quantizer(**{"scaling": MXFP8} | quantizer), *(tensors | arguments).values())
    assert raised.value.status == INVALID_ARGUMENT
