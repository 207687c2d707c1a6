"""The buffers that `general_gemm` gathers and scatters, for callers who overlap products of their own."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from transformer_engine_torch import CommOverlapType  # type: ignore[import-not-found]

from narrowgauge import _arguments
from narrowgauge.torch import _overlap, _ranks


class CommOverlap:
    """`[tokens, hidden]` values, or bytes for FP8 codes. Each rank of the group owns an equal run of the rows."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, group: Any) -> None:
        self._group = group
        on_gpu = torch.cuda.is_available()
        with torch.inference_mode(False):
            self._whole = torch.zeros(*shape, dtype=dtype, device="cuda" if on_gpu else "cpu")
            self._own = self._whole.chunk(group.size())[group.rank()]

    def is_fp8_ubuf(self) -> bool:
        return self._whole.dtype == torch.uint8

    def get_buffer(self, local_chunk: bool = False, shape: Sequence[int] | None = None) -> torch.Tensor:
        """A view of it, or of this rank's rows."""
        part = self._own if local_chunk else self._whole
        if shape is not None and math.prod(shape) != part.numel():
            raise ValueError(f"get_buffer: shape is {list(shape)}. Pass one with the elements of {list(part.shape)}.")
        return part.view(*shape or part.shape)

    @torch.no_grad()
    def copy_into_buffer(self, input: torch.Tensor, local_chunk: bool = False) -> None:
        part = self.get_buffer(local_chunk)
        if input.numel() != part.numel() or input.element_size() != part.element_size():
            raise ValueError(
                f"copy_into_buffer: input has shape {list(input.shape)} and dtype {input.dtype}. Pass as many elements "
                f"as {list(part.shape)}, of the size of {part.dtype}."
            )
        part.view(input.shape).copy_(input.view(part.dtype))

    def _gather(self) -> Any:
        return _ranks.all_gather(self._whole, self._own.clone(), group=self._group, async_op=True)

    def _scatter(self, terms: torch.Tensor, total: torch.Tensor) -> Any:
        return _ranks.reduce_scatter(total.view(-1), terms.reshape(-1), group=self._group, async_op=True)


def get_ub(name: str, use_fp8: bool) -> CommOverlap:
    """The buffer of a product such as "fc1_fprop". Each run of `tp_size` ranks is a group, all of which must call."""
    if (setup := _overlap._setup) is None:
        raise RuntimeError("get_ub: there are no buffers. Call initialize_ub first.")
    _arguments.choose("get_ub", "name", name, _overlap._PRODUCTS)
    if "group" not in setup.buffers:
        first = dist.get_rank() // setup.tp_size * setup.tp_size
        ranks = [*range(first, first + setup.tp_size)]
        is_everyone = setup.tp_size == dist.get_world_size()
        setup.buffers["group"] = (
            dist.group.WORLD if is_everyone else dist.new_group(ranks, use_local_synchronization=True)
        )
    if (name, use_fp8) not in setup.buffers:
        dtype = torch.uint8 if use_fp8 else setup.dtype
        setup.buffers[name, use_fp8] = CommOverlap(setup.shape, dtype, setup.buffers["group"])
    buffer: CommOverlap = setup.buffers[name, use_fp8]
    return buffer


class Exchange:
    """The collective that goes with one product, whose left factor is `B`."""

    def __init__(self, op: str, ub: Any, ub_type: Any, extra_output: torch.Tensor | None, in_bulk: bool) -> None:
        if not isinstance(ub, CommOverlap):
            raise TypeError(
                f"{op}: ub is {_arguments.show(ub)}, but ub_type, extra_output or bulk_overlap asks for a collective. "
                "Pass what get_ub returns, or leave those out."
            )
        _arguments.choose(op, "ub_type", ub_type, tuple(CommOverlapType))
        self._op, self._ub, self._extra, self._in_bulk = op, ub, extra_output, in_bulk
        self._gathers = ub_type == CommOverlapType.AG
        self._work: Any = None
        self._total: torch.Tensor | None = None

    def start(self, B: Any, product: torch.Tensor) -> None:
        """Everything is checked before a message leaves."""
        ub, whole = self._ub, self._ub._whole
        if self._gathers:
            self._check_extra(whole.numel(), whole.dtype, False)
            if not self._in_bulk and getattr(B, "_data", B).data_ptr() != whole.data_ptr():
                raise ValueError(f"{self._op}: ub_type is AG, but B is not in ub's memory. Pass ub.get_buffer().")
            self._work = ub._gather()
            if not self._in_bulk:
                self._work.wait()
        elif not self._in_bulk:
            if math.prod(product.shape[:-1]) % ub._group.size():
                raise ValueError(
                    f"{self._op}: ub_type is RS, but the product has shape {list(product.shape)}. Pass a B whose rows "
                    f"divide among the {ub._group.size()} ranks."
                )
            self._check_extra(product.numel() // ub._group.size(), product.dtype, True)
        elif ub.is_fp8_ubuf():
            raise ValueError(f"{self._op}: ub_type is RS, but ub holds codes, which have no sum. Pass a plain one.")
        else:
            self._check_extra(ub._own.numel(), whole.dtype, False)
            self._total = torch.empty_like(ub._own)
            self._work = ub._scatter(whole, self._total)

    @torch.no_grad()
    def finish(self, product: torch.Tensor) -> torch.Tensor | None:
        ub, extra = self._ub, self._extra
        if self._work is None and extra is not None:
            ub._scatter(product, extra).wait()
            return extra
        self._work.wait()
        result = ub._whole if self._total is None else ub._own.copy_(self._total)
        return None if extra is None else extra.copy_(result.view(extra.shape))

    def _check_extra(self, elements: int, dtype: torch.dtype, is_needed: bool) -> None:
        if (extra := self._extra) is None and not is_needed:
            return
        if extra is None or (extra.numel(), extra.dtype, extra.is_contiguous()) != (elements, dtype, True):
            raise ValueError(
                f"{self._op}: extra_output is {_arguments.show(extra)}. Pass a contiguous tensor of {elements} "
                f"elements of {dtype}."
            )
