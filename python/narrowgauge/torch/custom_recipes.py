"""Two recipes written in plain PyTorch, to be read, and to be changed into new ones.

They give the bits of the kernels. No layer uses them unless a `CustomRecipe` names one of the factories.
"""

import torch

from narrowgauge import _arguments
from narrowgauge._specs import HADAMARD_SIGNS
from narrowgauge.torch.tensor import QuantizedTensorStorage, Quantizer

__all__ = [
    "CurrentScalingQuantizerRef",
    "NVFP4QuantizerRef",
    "current_scaling_ref_quantizer_factory",
    "nvfp4_ref_rht_2d_quantizer_factory",
]

_FLOAT_MAX = torch.finfo(torch.float32).max


def _amax(x: torch.Tensor) -> torch.Tensor:
    """The largest magnitude that is not NaN."""
    return torch.nn.functional.pad(x.abs().nan_to_num(0, torch.inf).flatten(), (0, 1)).max()


def _divide(x: torch.Tensor | float, y: torch.Tensor | float, like: torch.Tensor) -> torch.Tensor:
    """With a number on either side, PyTorch may multiply by a reciprocal, which rounds twice."""
    return torch.as_tensor(x).to(like) / torch.as_tensor(y).to(like)


def _scale_for(amax: torch.Tensor, largest: float) -> torch.Tensor:
    return torch.where((amax > 0) & amax.isfinite(), _divide(largest, amax, amax).clamp(max=_FLOAT_MAX), 1.0)


def _saturate(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    largest = torch.finfo(dtype).max
    return x.clamp(-largest, largest).to(dtype)


class _CurrentScalingStorage(QuantizedTensorStorage):
    def __init__(self, codes: torch.Tensor, scale_inv: torch.Tensor) -> None:
        self.codes, self.scale_inv = codes, scale_inv

    def dequantize(self, *, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return (self.codes.float() * self.scale_inv).to(dtype)


class CurrentScalingQuantizerRef(Quantizer):
    """FP8 with one scale, from the tensor's amax or `eps`, whichever is larger."""

    def __init__(
        self,
        dtype: torch.dtype,
        rowwise: bool = True,
        columnwise: bool = True,
        pow_2_scales: bool = False,
        eps: float = 0.0,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        op = type(self).__name__
        _arguments.choose(op, "dtype", dtype, (torch.float8_e4m3fn, torch.float8_e5m2))
        self.dtype, self.pow_2_scales, self.eps = dtype, pow_2_scales, _arguments.number(op, "eps", eps, least=0)

    def quantize_impl(self, tensor: torch.Tensor) -> QuantizedTensorStorage:
        x = tensor.float()
        scale = _scale_for(_amax(x).clamp(min=self.eps), torch.finfo(self.dtype).max)
        if self.pow_2_scales:
            scale = (scale.view(torch.int32) >> 23 << 23).view(torch.float32)
        return _CurrentScalingStorage(_saturate(x * scale, self.dtype), scale.reciprocal())


_BLOCK = 16
_E2M1_MAX = 6.0
_NVFP4_RANGE = _E2M1_MAX * 448


def _hadamard(device: torch.device, random_signs: bool = True) -> torch.Tensor:
    """diag(signs) @ H / 4, which is orthogonal. H is Sylvester's matrix."""
    signs = HADAMARD_SIGNS if random_signs else (1,) * _BLOCK
    rows = [[sign * (-1) ** (i & j).bit_count() / 4 for j in range(_BLOCK)] for i, sign in enumerate(signs)]
    return torch.tensor(rows, dtype=torch.float64, device=device)


def _round_to_e2m1(x: torch.Tensor) -> torch.Tensor:
    """To the nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, ties to even."""
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return ((x / step).round() * step).clamp(-_E2M1_MAX, _E2M1_MAX)


def _round_lines(lines: torch.Tensor, height: int, transform: bool) -> torch.Tensor:
    """The values that NVFP4 gives a matrix, in blocks of `height` rows and 16 columns."""
    rows, cols = lines.shape
    padded = torch.nn.functional.pad(lines.float(), (0, -cols % _BLOCK, 0, -rows % height))
    blocks = padded.unflatten(1, (-(-cols // _BLOCK), _BLOCK)).unflatten(0, (-(-rows // height), height))
    if transform:
        blocks = (blocks.double() @ _hadamard(lines.device)).bfloat16().float()

    amax = _amax(blocks)
    encode = _scale_for(amax, _NVFP4_RANGE)
    block_amax = blocks.abs().amax((1, 3), keepdim=True)
    scales = _saturate(_divide(block_amax, _E2M1_MAX, amax) * encode, torch.float8_e4m3fn).float()
    codes = _round_to_e2m1(blocks * (scales * encode.reciprocal()).reciprocal().clamp(max=_FLOAT_MAX))
    values = codes * scales * _divide(amax, _NVFP4_RANGE, amax)

    if transform:  # It cancels in a product, so undoing it in both operands changes nothing.
        values = (values.double() @ _hadamard(lines.device).T).float()
    return values.reshape(padded.shape)[:rows, :cols]


class _NVFP4Storage(QuantizedTensorStorage):
    def __init__(self, rowwise: torch.Tensor, columnwise: torch.Tensor) -> None:
        self.rowwise, self.columnwise = rowwise, columnwise

    def dequantize(self, *, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return self.rowwise.to(dtype, copy=True)

    def dequantize_columnwise(self, *, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return self.columnwise.to(dtype, copy=True)


class NVFP4QuantizerRef(Quantizer):
    """NVFP4, rounded to nearest, in blocks of (1, 16) or (16, 16). It keeps values, and does not pack codes."""

    def __init__(
        self,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        quant_tile_shape: tuple[int, int] = (1, 16),
        with_rht: bool = False,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        _arguments.choose(type(self).__name__, "quant_tile_shape", quant_tile_shape, ((1, 16), (16, 16)))
        self.quant_tile_shape, self.with_rht = quant_tile_shape, with_rht

    def quantize_impl(self, tensor: torch.Tensor) -> QuantizedTensorStorage:
        matrix, height = torch.atleast_2d(tensor).flatten(0, -2), self.quant_tile_shape[0]
        values = []
        if self.rowwise_usage:
            values.append(_round_lines(matrix, height, False).reshape(tensor.shape))
        if self.columnwise_usage:
            values.append(_round_lines(matrix.T, height, self.with_rht).T.reshape(tensor.shape))
        return _NVFP4Storage(values[0], values[-1])


def current_scaling_ref_quantizer_factory(role: str) -> Quantizer | None:
    """The operands of `Float8CurrentScaling()`."""
    dtypes = {
        "linear_input": torch.float8_e4m3fn,
        "linear_weight": torch.float8_e4m3fn,
        "linear_grad_output": torch.float8_e5m2,
    }
    return CurrentScalingQuantizerRef(dtypes[role]) if role in dtypes else None


def nvfp4_ref_rht_2d_quantizer_factory(role: str) -> Quantizer | None:
    """The operands of `NVFP4BlockScaling(disable_stochastic_rounding=True)`."""
    if role == "linear_weight":
        return NVFP4QuantizerRef(quant_tile_shape=(16, 16))
    return NVFP4QuantizerRef(with_rht=True) if role in ("linear_input", "linear_grad_output") else None
