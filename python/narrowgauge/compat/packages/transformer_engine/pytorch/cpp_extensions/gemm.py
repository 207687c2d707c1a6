"""Products in cuBLAS's terms, where matrices are column-major and so B comes first: "TN" is `B @ A.T`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge.compat._missing import missing
from narrowgauge.torch._gemm import Factor, Matrix, gemm, result_shape
from narrowgauge.torch._module import DTYPES
from narrowgauge.torch.tensor import QuantizedTensor, Quantizer

from ._user_buffers import Exchange

__all__ = ["general_gemm", "general_grouped_gemm"]
__getattr__ = missing(__name__)

_OP = "general_gemm"
_GROUPED = "general_grouped_gemm"


def general_gemm(
    A: Matrix,
    B: Matrix,
    out_dtype: torch.dtype | None = None,
    quantization_params: Quantizer | None = None,
    gelu: bool | None = False,
    gelu_in: torch.Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    accumulate: bool = False,
    layout: str = "TN",
    out: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    use_split_accumulator: bool = False,
    grad: bool = False,
    ub: object = None,
    ub_type: object = None,
    extra_output: torch.Tensor | None = None,
    bulk_overlap: bool = False,
    *,
    workspace: torch.Tensor | None = None,
) -> tuple[Any, torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
    """Returns the product, the bias gradient, GELU's input and `extra_output`.

    "NN" is `B @ A`, and "NT" is `B.T @ A`. With `ub`, B is gathered first or the product is summed and scattered into
    `extra_output`; or with `bulk_overlap`, `ub`'s own contents travel while the product is computed.

    With `grad`, a `bias` asks for the column sums of B, and `gelu` multiplies by the derivative at `gelu_in`.
    `workspace` is memory that older releases borrowed, and a pass has its own.
    """
    exchange = None
    if bulk_overlap or any(each is not None for each in (ub, ub_type, extra_output)):
        exchange = Exchange(_OP, ub, ub_type, extra_output, bool(bulk_overlap))
    _arguments.choose(_OP, "layout", layout, ("TN", "NN", "NT"))
    if beta and not accumulate:
        raise ValueError(f"{_OP}: beta is {beta}, but accumulate is False. Pass accumulate=True, or leave beta out.")
    if accumulate and (out is None or isinstance(out, QuantizedTensor)):
        raise ValueError(f"{_OP}: accumulate is True, but out is {_arguments.show(out)}. Pass a plain tensor.")
    if gelu and grad and gelu_in is None:
        raise ValueError(f"{_OP}: gelu and grad are True, but gelu_in is None. Pass the one that forward returned.")
    if grad and bias is not None and layout != "NT":
        raise ValueError(f"{_OP}: layout is {layout!r}, but a bias gradient comes with the weight's. Pass 'NT'.")

    left, right = Factor.of(_OP, "B", B, layout[1] == "T"), Factor.of(_OP, "A", A, layout[0] == "N")
    shape = result_shape(_OP, left, right)
    dtype = out_dtype or getattr(out, "dtype", None) or getattr(A, "dtype", torch.float32)
    _arguments.choose(_OP, "out_dtype", dtype, DTYPES if out is None else (out.dtype,))
    empty = functools.partial(torch.empty, dtype=dtype, device=left.device)
    if isinstance(out, QuantizedTensor):
        quantization_params = quantization_params or out._quantizer
    product = empty(shape) if out is None or quantization_params else out
    if accumulate and product is not out:
        raise ValueError(f"{_OP}: accumulate is True, but quantization_params is given. Quantize the sum afterwards.")
    gelu_input = None if not gelu else gelu_in if grad else empty(product.shape)
    bias_gradient = empty(shape[0], dtype=bias.dtype) if grad and bias is not None else None
    if exchange:
        exchange.start(B, product)
    gemm(
        _OP,
        left,
        right,
        product,
        bias=None if grad else bias,
        alpha=alpha,
        beta=0.0 if not accumulate else 1.0 if beta is None else beta,
        gelu_input=gelu_input,
        gradient=bool(grad),
        column_sums=bias_gradient,
        fast_accumulation=not use_split_accumulator,
    )
    extra = exchange.finish(product) if exchange else None
    result = quantization_params.quantize(product, out=out) if quantization_params else product  # type: ignore[arg-type]
    return result, bias_gradient, None if grad else gelu_input, extra


def general_grouped_gemm(
    A: Sequence[Matrix], B: Sequence[Matrix], out: Sequence[torch.Tensor], *args: Any, **kwargs: Any
) -> tuple[Sequence[torch.Tensor], list[torch.Tensor | None], list[torch.Tensor | None]]:
    """`general_gemm` of each pair. Returns `out`, the bias gradients and GELU's inputs.

    The other arguments are those of `_grouped`. Releases differ in whether `quantization_params` is among them.
    """
    if args and not isinstance(args[0], torch.dtype):
        kwargs["quantization_params"], args = args[0], args[1:]
    with _arguments.on_behalf_of(_GROUPED):
        return _grouped(A, B, out, *args, **kwargs)


def _grouped(
    A: Sequence[Matrix],
    B: Sequence[Matrix],
    out: Sequence[torch.Tensor],
    out_dtype: torch.dtype,
    layout: str = "TN",
    m_splits: Sequence[int] | None = None,
    gelu: bool = False,
    grad: bool = False,
    accumulate: bool = False,
    bias: Sequence[torch.Tensor] | None = None,
    use_bias: bool = False,
    use_split_accumulator: bool = False,
    D_dtype: object = None,
    single_output: bool = False,
    *,
    quantization_params: Sequence[Quantizer | None] | None = None,
) -> tuple[Sequence[torch.Tensor], list[torch.Tensor | None], list[torch.Tensor | None]]:
    """With `single_output`, the products are the rows of `out[0]` in turn, `m_splits` of them each."""
    for each in out if D_dtype is not None else ():
        _arguments.choose(_GROUPED, "D_dtype", D_dtype, (getattr(each, "_fp8_dtype", each.dtype),))
    if single_output and (m_splits is None or len(out) != 1 or sum(m_splits) != len(out[0])):
        raise ValueError(
            f"{_GROUPED}: single_output is True, m_splits is {m_splits}, and out has tensors of "
            f"{[len(each) for each in out]} rows. Pass one tensor, and counts that add up to its rows."
        )
    nothing = [None] * len(A)
    lists: dict[str, Sequence[Any]] = {
        "B": B,
        "out": out[0].split_with_sizes(list(m_splits or ())) if single_output else out,
        "bias": (bias or ()) if use_bias else nothing,
        "quantization_params": quantization_params or nothing,
    }
    for name, items in lists.items():
        if len(items) != len(A):
            raise ValueError(f"{_GROUPED}: {name} has {len(items)} items. Pass one for each of {len(A)} in A.")
    shared: dict[str, Any] = {"accumulate": accumulate, "use_split_accumulator": use_split_accumulator, "grad": grad}
    results = [
        general_gemm(a, b, out_dtype, quantizer, gelu, layout=layout, out=part, bias=term, **shared)
        for a, b, part, term, quantizer in zip(A, *lists.values(), strict=True)
    ]
    return out, [result[1] for result in results], [result[2] for result in results]
