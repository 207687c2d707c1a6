"""Casts a matrix in shards, and compares them with the whole as NumPy quantizes it."""

import itertools

import torch

from support import blocks, fp8
from support.c_api import (
    BLOCK,
    MXFP8,
    NVFP4,
    Quantizer,
    Shard,
)
from support.layouts import blank, laid_out

ROUNDINGS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
SCALE_DTYPES = {BLOCK: torch.float32, MXFP8: torch.uint8, NVFP4: fp8.E4M3}


def shards_of(x, cuts, layout="dense", **members):
    """One of them is empty."""
    edges = [0, 0, *cuts, x.numel()]
    return [
        Shard(values=laid_out(x.flatten()[a:b].clone(), layout), start=a, rows=len(x), cols=x.shape[1], **members)
        for a, b in itertools.pairwise(edges)
    ]


def maximum(amaxes):
    return torch.stack([amax.view(torch.int32) for amax in amaxes]).amax(0).view(torch.float32)


def cast_in_shards(ng, kind, shards, layout="dense"):
    """Every rank's scales, and the joined codes."""
    rows, cols, columnwise = (shards[0].members.get(name, 0) for name in ("rows", "cols", "columnwise"))
    height, width = (kind.length if kind.square else 1, kind.length)[:: -1 if columnwise else 1]
    options = {"square_blocks": int(kind.square), "power_of_two": int(kind.power_of_two), "scaling": kind.scaling}
    options["amax_epsilon"] = kind.amax_epsilon
    amaxes = [(blank([1]), blank([-(-rows // height), -(-cols // width)])) for _ in shards]
    for shard, (amax, block_amax) in zip(shards, amaxes, strict=True):
        ng.partial_amax(shard, Quantizer(amax=amax, **options), block_amax)
    amax, block_amax = map(maximum, zip(*amaxes, strict=True))

    lines, length = (cols, rows) if columnwise else (rows, cols)
    scales_shape = [-(-lines // (128 if kind.scaling == BLOCK and kind.square else 1)), -(-length // kind.length)]
    fp4 = kind.scaling == NVFP4
    codes = [blank([len(shard.members["values"]) // (1 + fp4)], torch.uint8 if fp4 else kind.dtype) for shard in shards]
    scales = [blank(scales_shape, SCALE_DTYPES[kind.scaling], layout) for _ in shards]
    for shard, part, scale_inv in zip(shards, codes, scales, strict=True):
        ng.partial_cast(shard, Quantizer(amax=amax, **options), block_amax, part, scale_inv)
    joined = torch.cat([part.view(torch.uint8) for part in codes]).view(codes[0].dtype).view(rows, cols // (1 + fp4))
    return [blocks.Codes(kind, joined.T if columnwise else joined, scale_inv, amax) for scale_inv in scales]


def check(ng, x, kind, cuts, rounding=None, layout="dense", columnwise=False):
    shards = shards_of(x, cuts, layout, rounding=ROUNDINGS.get(rounding, 0), columnwise=int(columnwise))
    for codes in cast_in_shards(ng.bitwise, kind, shards, layout):
        blocks.assert_quantizes(x.to(rounding or x.dtype), *(None, codes)[:: 1 if columnwise else -1])
