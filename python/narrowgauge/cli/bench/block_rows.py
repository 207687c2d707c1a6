"""The block recipes' quantizers, against a copy of the bytes that they must move."""

from collections.abc import Callable
from functools import partial

import torch

from narrowgauge import _specs
from narrowgauge.cli.bench.harness import Workload
from narrowgauge.cli.bench.timing import replayed
from narrowgauge.cli.errors import UserError
from narrowgauge.recipe import Float8BlockScaling, MXFP8BlockScaling, NVFP4BlockScaling, Recipe
from narrowgauge.torch._plans import Description

_REPEATS = 10
_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
_HADAMARD_SIGNS = [1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1]

# Takes x and the results of its pass, and says whether they are right.
Check = Callable[..., bool]


def _is_fp8_in_blocks(lines: torch.Tensor, codes: torch.Tensor, scale_inv: torch.Tensor) -> bool:
    """Both recipes take the least power of two that brings a block into range."""
    blocks = lines.float().reshape(*scale_inv.shape, -1)
    expected = (blocks.abs().amax(-1).double() / 448).log2().ceil().exp2().float()
    rounded = (blocks / expected[..., None]).to(torch.float8_e4m3fn).flatten(1)
    return torch.equal(scale_inv, expected) and torch.equal(codes.view(torch.uint8), rounded.view(torch.uint8))


def _check_block(x: torch.Tensor, *results: torch.Tensor) -> bool:
    return all(map(_is_fp8_in_blocks, (x, x.T), results[::2], [scales.T for scales in results[1::2]]))


def _check_mxfp8(x: torch.Tensor, *results: torch.Tensor) -> bool:
    scales = [(exponents.float() - 127).exp2() for exponents in (results[1], results[3].T)]
    return all(map(_is_fp8_in_blocks, (x, x.T), results[::2], scales))


def _is_noisy_fp4(lines: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, amax: torch.Tensor) -> bool:
    """Each value is within a step of E2M1's widest, and the errors are as large as noise makes them, but unbiased."""
    table = torch.tensor(_E2M1 + [-value for value in _E2M1], device=codes.device)
    units = (scales.float() * amax / 2688)[..., None]
    blocks = lines.float().reshape(*scales.shape, 16)
    errors = table[torch.stack([codes & 15, codes >> 4], -1).int()].view_as(blocks) * units - blocks
    unbiased = abs((errors * blocks).sum() / blocks.square().sum()) < 0.02
    return bool((errors.abs() <= 2.05 * units).all() and errors.norm() < 0.15 * blocks.norm() and unbiased)


def _check_nvfp4(x: torch.Tensor, *results: torch.Tensor) -> bool:
    signs = [[sign * (-1) ** (i & j).bit_count() for j in range(16)] for i, sign in enumerate(_HADAMARD_SIGNS)]
    transformed = x.T.reshape(-1, 16) @ torch.tensor(signs, dtype=x.dtype, device=x.device) / 4
    return _is_noisy_fp4(x, *results[:2], results[4]) and _is_noisy_fp4(
        transformed, results[2], results[3].T, results[5]
    )


def quantize(recipe: Recipe, check: Check, traffic: float, rows: int, cols: int, device: torch.device) -> Workload:
    """A gradient's quantizer, in both orientations. `traffic` is the bytes read and written for each element."""
    x = torch.randn(rows, cols, dtype=torch.bfloat16, device=device)
    random_state = torch.randint(1 << 62, (2,), device=device)
    description = Description("quantize", ["x", "the random state"])
    description.spec = _specs.QuantizePass(0, recipe._spec().grad_output, None, None, 1)

    def step() -> tuple[torch.Tensor, ...]:
        plan, slots = description.run((x, random_state))
        return plan.results(slots)

    if not check(x, *step()):
        raise UserError("the codes or scales differ from what PyTorch computes. This is a bug.")
    source = torch.randn(int(x.numel() * traffic) // 4, dtype=torch.bfloat16, device=device)
    copy = partial(torch.empty_like(source).copy_, source)
    return Workload(replayed(step, _REPEATS, device), replayed(lambda: copy(), _REPEATS, device), _REPEATS)


block_quantize = partial(quantize, Float8BlockScaling(), _check_block, 4)
mxfp8_quantize = partial(quantize, MXFP8BlockScaling(), _check_mxfp8, 4 + 2 / 32)
nvfp4_quantize = partial(quantize, NVFP4BlockScaling(), _check_nvfp4, 5 + 2 / 16)
