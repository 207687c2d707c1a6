"""The block recipes' rules in NumPy, on ml_dtypes' formats, and their tensors in the C API."""

import math
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import torch

from support import fp8
from support.bounds import assert_same_bits, bits
from support.c_api import BLOCK, MXFP8, NVFP4, Operand, Output, Quantizer
from support.layouts import blank
from support.philox import WORD, philox

F32 = np.float32
E2M1_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(F32)
SIGNS = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1], F32)


@dataclass(frozen=True)
class Kind:
    """A quantizer's options. `noise` is the seed and offset of stochastic rounding."""

    scaling: int
    dtype: torch.dtype = fp8.E4M3
    square: bool = False
    power_of_two: bool = False
    amax_epsilon: float = 0.0
    hadamard: bool = False
    noise: tuple[int, int] | None = None

    @property
    def length(self):
        return {BLOCK: 128, MXFP8: 32, NVFP4: 16}[self.scaling]


RUNS, SQUARES = Kind(BLOCK, power_of_two=True), Kind(BLOCK, square=True, power_of_two=True)
MX, FP4 = Kind(MXFP8), Kind(NVFP4)
FP4_GRADIENT = Kind(NVFP4, hadamard=True, noise=(2**40 + 5, 2**35 + 9))
KINDS = {
    "runs": RUNS,
    "runs-e5m2-any-scale": Kind(BLOCK, fp8.E5M2),
    "squares": SQUARES,
    "mx": MX,
    "mx-e5m2": Kind(MXFP8, fp8.E5M2),
    "fp4": FP4,
    "fp4-squares": replace(FP4, square=True),
    "fp4-hadamard": replace(FP4, hadamard=True),
    "fp4-gradient": FP4_GRADIENT,
}


@dataclass
class Codes:
    """One orientation."""

    kind: Kind
    data: torch.Tensor
    scale_inv: torch.Tensor
    amax: torch.Tensor | None = None

    def operand(self, **changes):
        members = {"data": self.data, "scale_inv": self.scale_inv, "scaling": self.kind.scaling, "amax": self.amax}
        flags = {"square_blocks": int(self.kind.square), "power_of_two": int(self.kind.power_of_two)}
        return Operand(**members | flags | changes)

    def values(self):
        """In float64. NVFP4's rows are whole blocks."""
        scales = self.scale_inv.double()
        if self.kind.scaling == NVFP4:
            nibbles = torch.stack([self.data & 15, self.data >> 4], -1).flatten(-2)
            codes, scales = torch.from_numpy(E2M1_VALUES)[nibbles.long()], scales * self.amax.double() / 2688
        else:
            codes = fp8.decode(self.data.contiguous())
        if self.kind.scaling == MXFP8:
            scales = torch.where(scales == 255, math.nan, 2.0 ** (scales - 127))
        if self.kind.scaling == BLOCK and self.kind.square:
            scales = scales.repeat_interleave(128, 0)
        return codes * scales.repeat_interleave(self.kind.length, 1)[: codes.shape[0], : codes.shape[1]]


def hadamard(blocks):
    """The fast transform of the last axis in FP32, rounded to BF16."""
    x = blocks * SIGNS
    for span in (1, 2, 4, 8):
        pairs = x.reshape(*blocks.shape[:-1], 8 // span, 2, span)
        x = np.stack([pairs[..., 0, :] + pairs[..., 1, :], pairs[..., 0, :] - pairs[..., 1, :]], -2)
    return (x.reshape(blocks.shape) * F32(0.25)).astype(ml_dtypes.bfloat16).astype(F32)


def _block_amax(blocks, kind):
    largest = np.fmax if kind.scaling == BLOCK else np.maximum
    amax = largest.reduce(np.abs(blocks), axis=-1, initial=0)
    for first in range(0, len(amax), kind.length) if kind.square else ():
        amax[first : first + kind.length] = largest.reduce(amax[first : first + kind.length])
    return amax


def _fp8_scales(amax, kind, source):
    amax = np.maximum(amax, F32(kind.amax_epsilon))
    scale = np.minimum(fp8.LARGEST[kind.dtype] / amax, F32(torch.finfo(source).max) if source != torch.half else np.inf)
    scale = np.where((amax == 0) | np.isinf(amax), F32(1), scale)
    scale = np.ldexp(F32(0.5), np.frexp(scale)[1]) if kind.power_of_two else scale
    return scale, (1 / scale)[:: 128 if kind.square else 1]


def _mx_scales(amax, kind):
    ratio = amax * (1 / fp8.LARGEST[kind.dtype])
    exponent = np.clip(np.ceil(np.log2(ratio.astype(np.float64))), -127, 127)
    exponent = np.where(np.isnan(ratio), 128, exponent)
    return np.exp2(-exponent).astype(F32), (exponent + 127).astype(np.uint8)


def _round_stochastically(blocks, multiplier, kind, columnwise):
    """Nine bits of noise on the fraction that an FP16 holds of the way from one code to the next."""
    index = np.arange(multiplier.size, dtype=np.uint64) + np.uint64(columnwise << 55)
    seed, offset = kind.noise
    words = np.stack(philox((index & WORD, index >> 32, offset & WORD, offset >> 32), (seed & WORD, seed >> 32)), -1)
    noise = (words[..., None] >> np.array([0, 16, 7, 23], np.uint64) & 511).reshape(blocks.shape)
    scaled = (blocks * (multiplier * F32(2**-14))).astype(np.float16).astype(np.float64) * 2**14
    position = np.interp(np.abs(np.nan_to_num(scaled)), E2M1_VALUES[:8], np.arange(8))
    return np.floor(position + noise / 512).astype(np.uint8) | np.signbit(scaled).astype(np.uint8) << 3


def _nvfp4(blocks, kind, columnwise):
    blocks = hadamard(blocks) if kind.hadamard and columnwise else blocks
    tensor_amax, amax = np.fmax.reduce(np.abs(blocks), axis=None, initial=0), _block_amax(blocks, kind)
    encode = min(F32(2688) / tensor_amax, fp8.FLOAT_MAX) if 0 < tensor_amax < np.inf else F32(1)
    scales = fp8.encode(torch.from_numpy(amax / F32(6)), encode, fp8.E4M3)
    multiplier = np.fmin(1 / (fp8.decode(scales).numpy() * (1 / encode)), fp8.FLOAT_MAX)[..., None]
    if kind.noise:
        codes = _round_stochastically(blocks, multiplier, kind, columnwise)
    else:
        codes = np.clip(np.nan_to_num(blocks * multiplier), -6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    codes = np.where(np.isnan(amax)[..., None], np.uint8(0), codes).reshape(len(blocks), blocks.shape[1] * 16)
    return Codes(kind, torch.from_numpy(codes[:, ::2] | codes[:, 1::2] << 4), scales, torch.tensor([tensor_amax]))


def quantized(x, kind, columnwise=False):
    """What the matrix x should become."""
    lines = (x.T if columnwise else x).float().numpy()
    rows, cols = lines.shape
    count = -(-cols // kind.length)
    blocks = np.pad(lines, [(0, 0), (0, count * kind.length - cols)]).reshape(rows, count, kind.length)
    with np.errstate(all="ignore"):
        if kind.scaling == NVFP4:
            return _nvfp4(blocks, kind, columnwise)
        amax = _block_amax(blocks, kind)
        multiplier, scales = _fp8_scales(amax, kind, x.dtype) if kind.scaling == BLOCK else _mx_scales(amax, kind)
    codes = fp8.encode(torch.from_numpy(blocks), multiplier[..., None], kind.dtype)
    return Codes(kind, codes.flatten(1)[:, :cols].contiguous(), torch.from_numpy(scales.copy()))


def swizzled(codes):
    """The scales in the order that Blackwell's tensor cores read them."""
    kind, shape = codes.kind, codes.data.shape
    scales = bits(codes.scale_inv)
    if kind.scaling == BLOCK:
        exponents = (codes.scale_inv.log2() + 127).to(torch.uint8)
        scales = exponents.repeat_interleave(128 if kind.square else 1, 0)[: shape[0]].repeat_interleave(4, 1)
    rows, count = -(-shape[0] // 128) * 128, -(-scales.shape[1] // 4) * 4
    m, k = torch.meshgrid(*map(torch.arange, scales.shape), indexing="ij")
    expected = torch.zeros(rows * count, dtype=torch.uint8)
    expected[m // 128 * 128 * count + k // 4 * 512 + m % 32 * 16 + m % 128 // 32 * 4 + k % 4] = scales
    return expected.view(rows, count)


def uneven(rows, cols, dtype=torch.bfloat16):
    """Normal values whose size varies along rows and columns, so that neighbouring blocks have different scales."""
    sizes = [torch.exp2(torch.randint(-3, 3, [-(-n // 8)]).repeat_interleave(8)[:n].float()) for n in (rows, cols)]
    return (torch.randn(rows, cols) * sizes[0][:, None] * sizes[1]).to(dtype)


def _room(kind, rows, cols, layout, padded):
    per_byte = 2 if kind.scaling == NVFP4 else 1
    unit = 16 * per_byte if padded else 16 if kind.scaling == NVFP4 else 1
    cols = -(-cols // unit) * unit
    height = 128 if kind.scaling == BLOCK and kind.square else 1
    scale_dtype = {BLOCK: torch.float32, MXFP8: torch.uint8, NVFP4: fp8.E4M3}[kind.scaling]
    data = blank([rows, cols // per_byte], torch.uint8 if kind.scaling == NVFP4 else kind.dtype, layout)
    return Codes(kind, data, blank([-(-rows // height), -(-cols // kind.length)], scale_dtype, layout))


def output_for(kind, rows, cols, layout="dense", padded=False, **members):
    """An ng_output for both orientations, and the tensors that it will fill."""
    rowwise, columnwise = _room(kind, rows, cols, layout, padded), _room(kind, cols, rows, layout, padded)
    if kind.scaling == NVFP4:
        rowwise.amax = blank([1])
        columnwise.amax = blank([1]) if kind.hadamard else rowwise.amax
    quantizer = Quantizer(
        scaling=kind.scaling,
        square_blocks=int(kind.square),
        power_of_two=int(kind.power_of_two),
        amax_epsilon=kind.amax_epsilon,
        amax=rowwise.amax,
        hadamard_amax=columnwise.amax if kind.hadamard else None,
        random_state=kind.noise and torch.tensor(kind.noise),
    )
    both = {"rowwise": rowwise.data, "rowwise_scale_inv": rowwise.scale_inv}
    both |= {"columnwise": columnwise.data, "columnwise_scale_inv": columnwise.scale_inv}
    return Output(**{"quantizer": quantizer, "padded": int(padded)} | both | members), rowwise, columnwise


def assert_quantizes(x, rowwise, columnwise):
    """Padding aside, each orientation that is given has the bits that x should become."""
    for name, actual in (("rowwise", rowwise), ("columnwise", columnwise)):
        if actual is None:
            continue
        expected = quantized(x, actual.kind, name == "columnwise")
        if expected.amax is not None:
            assert_same_bits(actual.amax, expected.amax, f"the {name} amax")
        assert_same_bits(actual.scale_inv[:, : expected.scale_inv.shape[1]], expected.scale_inv, f"{name} scale_inv")
        assert_same_bits(actual.data[:, : expected.data.shape[1]], expected.data, name)


def quantize(ng, x, kind, layout="dense", padded=False):
    output, rowwise, columnwise = output_for(kind, *x.shape, layout, padded)
    ng.quantize(x, output)
    return rowwise, columnwise
