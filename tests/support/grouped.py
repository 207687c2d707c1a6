"""Grouped tensors for the C API, put together from matrices that were each quantized alone."""

import ctypes
import itertools
from dataclasses import dataclass

import torch

from support import blocks, fp8
from support.bounds import bits
from support.c_api import BLOCK, MXFP8, NVFP4, GroupedOperand, Groups, Operand
from support.layouts import blank

TILE = 128


def tiles_of(rows):
    return -(-rows // TILE)


@dataclass
class Split:
    """Groups of `sizes` rows. `counts` is what the library is told, which by default is a tensor of those."""

    sizes: list[int]
    rows: int | None = None
    counts: torch.Tensor | ctypes.Array | None = None
    even: bool = False

    def __post_init__(self):
        self.rows = sum(self.sizes) if self.rows is None else self.rows
        if self.counts is None and not self.even:
            self.counts = torch.tensor(self.sizes)
        self.count = len(self.sizes)
        self.first_rows = [0, *itertools.accumulate(self.sizes)]
        self.first_tiles = [0, *itertools.accumulate(map(tiles_of, self.sizes))]
        # At worst, every group but one has a single row.
        others = min(self.count - 1, max(self.rows - 1, 0))
        self.tiles = self.first_tiles[-1] if self.even else others + tiles_of(self.rows - others)

    def struct(self):
        member = "host_counts" if isinstance(self.counts, ctypes.Array) else "counts"
        return Groups(count=self.count, rows=self.rows, **{member: self.counts})

    def parts(self, matrix):
        return [matrix[first : first + size] for first, size in zip(self.first_rows, self.sizes, strict=False)]


def even(count, rows):
    return Split([rows] * count, even=True)


def on_host(sizes):
    return (ctypes.c_int64 * len(sizes))(*sizes)


def padded_to_tiles(matrix):
    return torch.cat([matrix, matrix.new_zeros(-len(matrix) % TILE, matrix.shape[1])])


class GroupedCodes:
    """Poisoned room for one orientation. `kind` is a blocks.Kind, or an FP8 dtype for a scale to each group."""

    def __init__(self, kind, split, cols, columnwise, layout="pitched"):
        self.kind, self.split, self.columnwise = kind, split, columnwise
        self.has_blocks = isinstance(kind, blocks.Kind)
        self.per_byte = 2 if self.has_blocks and kind.scaling == NVFP4 else 1
        self.height = TILE if self.has_blocks and kind.scaling == BLOCK and kind.square else 1
        lines, length = (cols, TILE * split.tiles) if columnwise else (split.rows, cols)
        self.amax = blank([split.count], layout="strided") if self.per_byte == 2 else None
        if not self.has_blocks:
            self.data, self.scale_inv = blank([lines, length], kind, layout), blank([split.count], layout="strided")
            return
        count = -(-length // kind.length)
        shape, dtype = ([lines, 8 * count], torch.uint8) if self.per_byte == 2 else ([lines, length], kind.dtype)
        scale_rows = split.tiles if self.height > 1 and not columnwise else -(-lines // self.height)
        scale_dtype = {BLOCK: torch.float32, MXFP8: torch.uint8, NVFP4: fp8.E4M3}[kind.scaling]
        self.data, self.scale_inv = blank(shape, dtype, layout), blank([scale_rows, count], scale_dtype, "transposed")

    def group(self, index):
        """Views of one group's codes, scale_inv and amax. Columnwise ones are whole tiles long."""
        first_row, end_row = self.split.first_rows[index : index + 2]
        first, end = (TILE * tile for tile in self.split.first_tiles[index : index + 2])
        data = (
            self.data[:, first // self.per_byte : end // self.per_byte]
            if self.columnwise
            else self.data[first_row:end_row]
        )
        if not self.has_blocks:
            scales = self.scale_inv[index : index + 1]
        elif self.columnwise:
            scales = self.scale_inv[:, first // self.kind.length : end // self.kind.length]
        else:
            scales = (
                self.scale_inv[first // TILE : end // TILE] if self.height > 1 else self.scale_inv[first_row:end_row]
            )
        return blocks.Codes(self.kind, data, scales, None if self.amax is None else self.amax[index : index + 1])

    def expected(self, part):
        """What one group's rows should become, with current scaling if there are no blocks."""
        part = padded_to_tiles(part) if self.columnwise else part
        if self.has_blocks:
            return blocks.quantized(part, self.kind, self.columnwise)
        scale = fp8.current_scale(fp8.amax_of(part), self.kind)
        data = fp8.encode(part.T if self.columnwise else part, scale, self.kind)
        return blocks.Codes(self.kind, data, torch.tensor([1 / scale]))

    def fill(self, matrix):
        """Quantizes without the library. Returns each group's values in float64, with the sum along their rows."""
        values = []
        for index, part in enumerate(self.split.parts(matrix)):
            room, codes = self.group(index), self.expected(part)
            for name in ("data", "scale_inv", "amax"):
                if getattr(room, name) is not None:
                    bits(getattr(room, name)).copy_(bits(getattr(codes, name)))
            values.append(codes.values() if self.has_blocks else codes.data.double() * codes.scale_inv.double())
        return values

    def operand(self):
        if self.has_blocks:
            values = blocks.Codes(self.kind, self.data, self.scale_inv, self.amax).operand()
        else:
            values = Operand(data=self.data, scale_inv=self.scale_inv)
        return GroupedOperand(groups=self.split.struct(), values=values, columnwise=int(self.columnwise))
