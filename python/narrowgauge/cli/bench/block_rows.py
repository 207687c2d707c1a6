"""The block recipes' quantizers, against a copy of the bytes that they must move."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import narrowgauge.torch as ng
from narrowgauge.cli.bench.harness import Workload
from narrowgauge.cli.bench.timing import replayed
from narrowgauge.cli.errors import UserError
from narrowgauge.torch.tensor.quantizers import NativeQuantizer

_REPEATS = 10
_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
_HADAMARD_SIGNS = [1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1]

# Takes x and its storage, and says whether the codes and scales there are right.
Check = Callable[[torch.Tensor, Any], bool]


def _is_fp8_in_blocks(lines: torch.Tensor, codes: torch.Tensor, scale_inv: torch.Tensor) -> bool:
    """Both recipes take the least power of two that brings a block into range."""
    blocks = lines.float().reshape(*scale_inv.shape, -1)
    expected = (blocks.abs().amax(-1).double() / 448).log2().ceil().exp2().float()
    rounded = (blocks / expected[..., None]).to(torch.float8_e4m3fn).flatten(1)
    return torch.equal(scale_inv, expected) and torch.equal(codes, rounded.view(torch.uint8))


def _check_block(x: torch.Tensor, q: Any) -> bool:
    rowwise = _is_fp8_in_blocks(x, q._rowwise_data, q._rowwise_scale_inv.T)
    return rowwise and _is_fp8_in_blocks(x.T, q._columnwise_data, q._columnwise_scale_inv.T)


def _check_mxfp8(x: torch.Tensor, q: Any) -> bool:
    scales = [(exponents.float() - 127).exp2() for exponents in (q._rowwise_scale_inv, q._columnwise_scale_inv.T)]
    return _is_fp8_in_blocks(x, q._rowwise_data, scales[0]) and _is_fp8_in_blocks(x.T, q._columnwise_data, scales[1])


def _is_noisy_fp4(lines: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, amax: torch.Tensor) -> bool:
    """Each value is within a step of E2M1's widest, and the errors are as large as noise makes them, but unbiased."""
    table = torch.tensor(_E2M1 + [-value for value in _E2M1], device=codes.device)
    units = (scales.view(torch.float8_e4m3fn).float() * amax / 2688)[..., None]
    blocks = lines.float().reshape(*scales.shape, 16)
    errors = table[torch.stack([codes & 15, codes >> 4], -1).int()].view_as(blocks) * units - blocks
    unbiased = abs((errors * blocks).sum() / blocks.square().sum()) < 0.02
    return bool((errors.abs() <= 2.05 * units).all() and errors.norm() < 0.15 * blocks.norm() and unbiased)


def _check_nvfp4(x: torch.Tensor, q: Any) -> bool:
    signs = [[sign * (-1) ** (i & j).bit_count() for j in range(16)] for i, sign in enumerate(_HADAMARD_SIGNS)]
    transformed = x.T.reshape(-1, 16) @ torch.tensor(signs, dtype=x.dtype, device=x.device) / 4
    rowwise = _is_noisy_fp4(x, q._rowwise_data, q._rowwise_scale_inv, q._amax_rowwise)
    return rowwise and _is_noisy_fp4(transformed, q._columnwise_data, q._columnwise_scale_inv, q._amax_columnwise)


def quantize(
    quantizer: NativeQuantizer, check: Check, traffic: float, rows: int, cols: int, device: torch.device
) -> Workload:
    """Both orientations. `traffic` is the bytes read and written for each element."""
    x = torch.randn(rows, cols, dtype=torch.bfloat16, device=device)
    step = partial(quantizer.quantize_impl, x)
    if not check(x, step()):
        raise UserError("the codes or scales differ from what PyTorch computes. This is a bug.")
    source = torch.randn(int(x.numel() * traffic) // 4, dtype=torch.bfloat16, device=device)
    copy = partial(torch.empty_like(source).copy_, source)
    return Workload(replayed(step, _REPEATS, device), replayed(lambda: copy(), _REPEATS, device), _REPEATS)


# As each recipe quantizes a gradient.
_BLOCK = ng.Float8BlockQuantizer(torch.float8_e4m3fn, block_scaling_dim=1)
_MXFP8 = ng.MXFP8Quantizer(torch.float8_e4m3fn)
_NVFP4 = ng.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True, stochastic_rounding=True)

block_quantize = partial(quantize, _BLOCK, _check_block, 4)
mxfp8_quantize = partial(quantize, _MXFP8, _check_mxfp8, 4 + 2 / 32)
nvfp4_quantize = partial(quantize, _NVFP4, _check_nvfp4, 5 + 2 / 16)
