"""One product of a caller's matrices, each plain or quantized: src/layers/gemm_pass.h. Autograd does not record it."""

import math
from typing import NamedTuple

import torch

from narrowgauge import _arguments
from narrowgauge._specs import tensor as specs
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._plans import Description, plain
from narrowgauge.torch.tensor import QuantizedTensor, QuantizedTensorStorage
from narrowgauge.torch.tensor.formats import NativeStorage

Matrix = torch.Tensor | QuantizedTensorStorage


class Factor(NamedTuple):
    """A tensor [..., K] counts as a matrix [M, K]. A product sums along its rows, unless it is `transposed`."""

    name: str
    values: torch.Tensor | NativeStorage
    transposed: bool

    @classmethod
    def of(cls, op: str, name: str, matrix: Matrix, transposed: bool) -> "Factor":
        """A format that has no kernel is read as its values."""
        if isinstance(matrix, QuantizedTensor) and isinstance(matrix._codes, NativeStorage):
            matrix = matrix._codes
        if isinstance(matrix, NativeStorage):
            return cls(name, matrix, transposed)
        if isinstance(matrix, QuantizedTensor | QuantizedTensorStorage):
            matrix = matrix.dequantize_columnwise() if transposed else matrix.dequantize()
        values = plain(op, name, matrix).detach()
        if values.dim() == 0:
            raise ValueError(f"{op}: {name} has no axes. Pass a matrix.")
        return cls(name, values, transposed)

    @property
    def shape(self) -> torch.Size:
        return self.values._shape if isinstance(self.values, NativeStorage) else self.values.shape

    @property
    def device(self) -> torch.device:
        values = self.values
        return (next(iter(values._tensors().values())) if isinstance(values, NativeStorage) else values).device

    @property
    def kept_axes(self) -> torch.Size:
        return self.shape[-1:] if self.transposed else self.shape[:-1]

    @property
    def length(self) -> int:
        """Of the sum."""
        return math.prod(self.shape[:-1]) if self.transposed else self.shape[-1]

    @property
    def form(self) -> str:
        """Two factors must have the same."""
        if not isinstance(self.values, NativeStorage):
            return str(self.values.dtype)
        if not (self.transposed and self.values._spec.hadamard):
            return "quantized"
        return "quantized after a Hadamard transform" + ("" if self.values._spec.random_signs else " without signs")

    def describe(self, description: Description) -> specs.Factor:
        values = self.values
        if isinstance(values, NativeStorage):
            return specs.Factor(None, values._describe(description, vars(values), values._ways()), self.transposed)
        return specs.Factor(description.add(self.name, values), None, self.transposed)


def result_shape(op: str, a: Factor, b: Factor) -> tuple[int, ...]:
    """That of `a @ b.T`. Raises if there is no such product."""
    if a.length != b.length:
        raise ValueError(
            f"{op}: {a.name} has shape {list(a.shape)} and {b.name} {list(b.shape)}, so the sum has {a.length} terms "
            f"of one and {b.length} of the other. Make them equal, or change the layout."
        )
    if a.form != b.form:
        raise ValueError(f"{op}: {a.name} is {a.form}, and {b.name} is {b.form}. Convert one to match the other.")
    return *a.kept_axes, math.prod(b.kept_axes)


@not_compiled
def gemm(
    op: str,
    a: Factor,
    b: Factor,
    out: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    gelu_input: torch.Tensor | None = None,
    gradient: bool = False,
    column_sums: torch.Tensor | None = None,
    fast_accumulation: bool = False,
) -> None:
    """`out = f(alpha * a @ b.T + bias) + beta * out`, and `column_sums` takes those of `a` as it lies.

    With `gelu_input`, f is GELU and writes its argument there, or for a `gradient` multiplies by the derivative there.
    """
    shape = result_shape(op, a, b)
    if plain(op, "out", out) is not out:
        raise ValueError(f"{op}: out is quantized or lazy, and is written. Pass a plain tensor.")
    if out.shape[-1:] != shape[-1:] or out.numel() != math.prod(shape):
        raise ValueError(f"{op}: out has shape {list(out.shape)}. Pass a tensor of shape {list(shape)}.")
    description = Description(op)

    def add(name: str, tensor: torch.Tensor | None) -> int | None:
        return None if tensor is None else description.add(name, plain(op, name, tensor).detach())

    description.spec = specs.GemmPass(
        out=description.add("out", out.detach()),
        a=a.describe(description),
        b=b.describe(description),
        bias=add("bias", bias),
        alpha=_arguments.number(op, "alpha", alpha),
        beta=_arguments.number(op, "beta", beta),
        gelu_input=add("GELU's input", gelu_input),
        gradient=gradient,
        column_sums=add("the bias gradient", column_sums),
        fast_accumulation=fast_accumulation,
        tf32=torch.backends.cuda.matmul.fp32_precision == "tf32",
    )
    description.run(description.gather())
    torch.autograd.graph.increment_version(out)
