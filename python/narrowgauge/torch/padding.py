"""Fp8Padding and Fp8Unpadding. GroupedLinear takes any row counts, so only other code needs them."""

import torch

from narrowgauge import _arguments
from narrowgauge._modes import Mode
from narrowgauge._specs.experts import RegroupPass
from narrowgauge.torch import _recompute, _row_counts
from narrowgauge.torch._call import Call
from narrowgauge.torch._compiler import constant_in_graph

__all__ = ["Fp8Padding", "Fp8Unpadding"]


@constant_in_graph
def _default_multiple(mode: Mode) -> int:
    recipe = mode.recipe
    return 32 if recipe and recipe.mxfp8() else 64 if recipe and recipe.nvfp4() else 16


class _Padding(torch.nn.Module):
    _op: str

    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        self.num_gemms = _arguments.count(self._op, "num_gemms", num_gemms, least=1)
        self.align_size = None if align_size is None else _arguments.count(self._op, "align_size", align_size, least=1)

    def _counts(self, m_splits: _row_counts.Counts) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """As they are given, and padded."""
        multiple = self.align_size or _default_multiple(_recompute.mode_for(self))
        counts = _row_counts.on_host(self._op, m_splits, self.num_gemms)
        return counts, tuple([count + -count % multiple for count in counts])

    def _regroup(self, x: torch.Tensor, source: tuple[int, ...], result: tuple[int, ...], name: str) -> torch.Tensor:
        call = Call(self._op, "the input", x)
        _row_counts.check_total(self._op, source, x, name)
        if source == result:
            return x
        described = (_row_counts.describe(counts, x, call.add) for counts in (source, result))
        out = call(RegroupPass(0, next(described), next(described), sum(result)))
        return out.view(torch.bool) if x.dtype is torch.bool else out  # A pass takes booleans as bytes.

    def extra_repr(self) -> str:
        return f"num_gemms={self.num_gemms}, align_size={self.align_size}"


class Fp8Padding(_Padding):
    """Appends rows of zeros to each expert's, up to a multiple of `align_size`.

    The default is that of the enclosing `autocast`'s recipe: 32 for MXFP8, 64 for NVFP4, and otherwise 16.
    """

    _op = "Fp8Padding"

    def forward(self, inp: torch.Tensor, m_splits: _row_counts.Counts) -> tuple[torch.Tensor, list[int]]:
        """Returns the padded matrix and its row counts, or `inp` itself if nothing is to be added."""
        counts, padded = self._counts(m_splits)
        return self._regroup(inp, counts, padded, "m_splits"), list(padded)


class Fp8Unpadding(_Padding):
    """Removes the rows that an `Fp8Padding` with the same arguments has added."""

    _op = "Fp8Unpadding"

    def forward(self, inp: torch.Tensor, m_splits: _row_counts.Counts) -> torch.Tensor:
        """`m_splits` are the counts without the padding."""
        counts, padded = self._counts(m_splits)
        return self._regroup(inp, padded, counts, "m_splits, once padded,")
