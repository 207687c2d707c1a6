"""Moves tokens to their experts, and back."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge._specs.routing import CheckChunksPass, Codes, CountRoutesPass, PermutePass, UnpermutePass
from narrowgauge.torch._call import Call
from narrowgauge.torch._compiler import is_tracing, not_compiled, run_eagerly
from narrowgauge.torch._plans import require_tensor
from narrowgauge.torch.tensor.formats import NativeStorage
from narrowgauge.torch.tensor.quantized_tensor import QuantizedTensor

__all__ = [
    "moe_permute",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
]

_MAP_RANKS = {"mask": 2, "index": 1}

Integers = torch.Tensor | Sequence[int]


def moe_permute(
    inp: torch.Tensor,
    routing_map: torch.Tensor,
    num_out_tokens: int = -1,
    max_token_num: int = -1,
    map_type: str = "mask",
) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens of each expert in turn, and the `row_id_map` that `moe_unpermute` takes.

    `routing_map` is a "mask" [tokens, experts], or an "index" [tokens, topk] of expert ids. The result has
    `num_out_tokens` rows: later routes are dropped, and rows to spare are zero. With -1 it has one for each route,
    which for a mask makes the host wait for the device. `max_token_num` only bounds the number of tokens, since no
    workspace is kept between calls. A quantized tensor stays so if its scales allow that.
    """
    op = "moe_permute"
    _arguments.choose(op, "map_type", map_type, _MAP_RANKS)
    most = _arguments.count(op, "max_token_num", max_token_num, -1)
    if 0 < most < _tokens(op, inp):
        raise ValueError(f"{op}: max_token_num is {most}, but inp has {_tokens(op, inp)} tokens. Raise it, or pass -1.")
    rows = _rows(op, num_out_tokens, routing_map, map_type)
    permuted, row_id_map = _permute(op, inp, None, map_type, ("routing_map", routing_map), None, rows)
    return permuted, row_id_map


def moe_permute_with_probs(
    inp: torch.Tensor, probs: torch.Tensor, routing_map: torch.Tensor, num_out_tokens: int = -1
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`moe_permute` by a mask, with each row's value of `probs` [tokens, experts] between its two results."""
    op = "moe_permute_with_probs"
    require_tensor(op, "probs", probs)
    rows = _rows(op, num_out_tokens, routing_map, "mask")
    permuted, permuted_probs, row_id_map = _permute(op, inp, probs, "mask", ("routing_map", routing_map), None, rows)
    return permuted, permuted_probs, row_id_map


def moe_unpermute(
    inp: torch.Tensor,
    row_id_map: torch.Tensor,
    merging_probs: torch.Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: torch.Tensor | None = None,
) -> torch.Tensor:
    """The sum of each token's rows, weighted by `merging_probs`: [tokens, experts], or [tokens, topk] for "index".

    An "index" map does not hold the number of tokens. That comes from `restore_shape` or `merging_probs`, and with
    neither, each token has one row. `probs` is an older name for `merging_probs`.
    """
    op = "moe_unpermute"
    _arguments.choose(op, "map_type", map_type, _MAP_RANKS)
    if probs is not None and merging_probs is not None:
        raise ValueError(f"{op}: probs is {_arguments.show(probs)}, and merging_probs is given too. Pass only that.")
    require_tensor(op, "row_id_map", row_id_map)
    if row_id_map.dim() != _MAP_RANKS[map_type]:
        raise ValueError(
            f"{op}: row_id_map is {_arguments.show(row_id_map)}, and map_type {map_type!r}. Pass the map that "
            "moe_permute returned, and the map_type that it was given."
        )
    if not (restore_shape is None or isinstance(restore_shape, Sequence | torch.Tensor)):
        raise TypeError(f"{op}: restore_shape is {restore_shape!r}. Pass the shape of the tokens, or None.")
    sizes = restore_shape.tolist() if isinstance(restore_shape, torch.Tensor) else restore_shape or ()
    shape = tuple([_arguments.count(op, "a size in restore_shape", size) for size in sizes])
    return _unpermute(op, inp, row_id_map, merging_probs if probs is None else probs, shape)


def moe_sort_chunks_by_index(inp: torch.Tensor, split_sizes: Integers, sorted_index: Integers) -> torch.Tensor:
    """Cuts the rows into chunks of `split_sizes`, and joins those in the order `sorted_index`.

    Each of the two may be a list, a CPU tensor or on the device of `inp`.
    """
    return _sort_chunks("moe_sort_chunks_by_index", inp, None, split_sizes, sorted_index)[0]


def moe_sort_chunks_by_index_with_probs(
    inp: torch.Tensor, probs: torch.Tensor, split_sizes: Integers, sorted_index: Integers
) -> tuple[torch.Tensor, torch.Tensor]:
    """`moe_sort_chunks_by_index`, of `inp` and of a probability for each of its rows."""
    op = "moe_sort_chunks_by_index_with_probs"
    require_tensor(op, "probs", probs)
    permuted, permuted_probs, _ = _sort_chunks(op, inp, probs, split_sizes, sorted_index)
    return permuted, permuted_probs


def _tokens(op: str, inp: torch.Tensor) -> int:
    require_tensor(op, "inp", inp)
    return math.prod(inp.shape[:-1])


def _rows(op: str, num_out_tokens: Any, routing_map: torch.Tensor, map_type: str) -> int:
    """The rows of the result, or -1 where the shape of the map gives them."""
    if isinstance(num_out_tokens, torch.Tensor) and num_out_tokens.numel() == 1:
        num_out_tokens = num_out_tokens.item()
        if is_tracing():
            return num_out_tokens  # type: ignore[no-any-return]
    rows = _arguments.count(op, "num_out_tokens", num_out_tokens, -1)
    if rows >= 0 or map_type != "mask":
        return rows
    call = Call(op, "routing_map", routing_map)
    if is_tracing():
        return call(CountRoutesPass(0)).sum().item()  # type: ignore[return-value]
    if routing_map.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError(f"{op}: num_out_tokens is -1, and a CUDA graph cannot count the routes. Pass their number.")
    return int(sum(call(CountRoutesPass(0)).tolist()))


def _sort_chunks(
    op: str, inp: torch.Tensor, probs: torch.Tensor | None, split_sizes: Integers, sorted_index: Integers
) -> tuple[torch.Tensor, ...]:
    tokens = _tokens(op, inp)
    given = {"split_sizes": split_sizes, "sorted_index": sorted_index}
    tensors = {name: _as_tensor(op, name, value) for name, value in given.items()}
    if is_tracing():
        tensors = {name: tensor.to(inp.device) for name, tensor in tensors.items()}
    elif not inp.is_cpu and (on_host := [name for name, tensor in tensors.items() if tensor.is_cpu]):
        call = Call(op, on_host[0], tensors[on_host[0]])
        slots = {on_host[0]: 0} | {name: call.add(name, tensors[name]) for name in on_host[1:]}
        call.results(CheckChunksPass(slots.get("split_sizes"), slots.get("sorted_index"), tokens))
        # A copy from pinned memory would still be reading it when the caller goes on.
        tensors |= {name: tensors[name].to(inp.device, non_blocking=not tensors[name].is_pinned()) for name in on_host}
    return _permute(op, inp, probs, "chunks", ("split_sizes", tensors["split_sizes"]), tensors["sorted_index"], -1)


def _as_tensor(op: str, name: str, values: Integers) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values
    if not isinstance(values, Sequence) or not all(isinstance(value, Integral) for value in values):
        raise TypeError(f"{op}: {name} is {_arguments.show(values)}. Pass a tensor or a list of integers.")
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def _permute(
    op: str,
    inp: torch.Tensor,
    probs: torch.Tensor | None,
    routing: str,
    choices: tuple[str, torch.Tensor],
    order: torch.Tensor | None,
    rows: int,
) -> tuple[torch.Tensor, ...]:
    """The permuted tokens, their probabilities if there are any, and the map."""
    if isinstance(inp, QuantizedTensor) and is_tracing():
        arguments = {"op": op, "inp": inp, "probs": probs, "routing": routing, "choices": choices, "order": order}
        return run_eagerly(_permute, arguments | {"rows": rows}, f"{op}: inp is quantized")
    storage: Any = inp._codes if isinstance(inp, QuantizedTensor) and _rows_can_move(inp) else None
    call = Call(op, "inp", inp if storage is None else storage._rowwise_data)
    codes = storage and Codes(storage._spec, inp.shape[-1], call.add("its scales", storage._rowwise_scale_inv))
    slots = call.add(*choices), call.add_optional("sorted_index", order)
    results = call.results(PermutePass(0, codes, call.add_optional("probs", probs), routing, *slots, rows))
    if storage is None:
        return results
    first = 0 if probs is None else 1
    row_id_map, *moved = results[first:]
    return _Moved.apply(inp, op, row_id_map, *moved), *results[:first], row_id_map  # type: ignore[no-untyped-call]


def _unpermute(
    op: str, inp: torch.Tensor, row_id_map: torch.Tensor, weights: torch.Tensor | None, shape: tuple[int, ...]
) -> torch.Tensor:
    call = Call(op, "inp", inp)
    if shape and (len(shape) < 2 or shape[-1:] != inp.shape[-1:]):
        raise ValueError(
            f"{op}: restore_shape is {list(shape)}, and inp is {_arguments.show(inp)}. Pass the shape of the tokens, "
            "which ends with the same width."
        )
    slots = call.add("row_id_map", row_id_map), call.add_optional("merging_probs", weights)
    tokens = call(UnpermutePass(0, *slots, math.prod(shape[:-1]) if shape else -1))
    return tokens.view(shape) if len(shape) > 2 else tokens


def _rows_can_move(tensor: QuantizedTensor) -> bool:
    """Whether it has rowwise codes, and no scale that serves some rows but not all."""
    storage = tensor._codes
    if not isinstance(storage, NativeStorage) or storage._rowwise_data is None or tensor.dim() < 2:
        return False
    return not (storage._spec.scaling == "block" and storage._spec.square)


class _Moved(torch.autograd.Function):
    """Makes a quantized tensor of codes and scales that have been permuted. Its gradient is plain."""

    @staticmethod
    def forward(
        ctx: Any, inp: Any, op: str, row_id_map: torch.Tensor, data: torch.Tensor, *scales: torch.Tensor
    ) -> QuantizedTensor:
        ctx.save_for_backward(row_id_map)
        ctx.op, ctx.shape = op, tuple(inp.shape)
        old, shape = inp._codes, torch.Size((len(data), inp.shape[-1]))
        storage = type(old)(old._spec, shape)
        # The numbers of the whole tensor are copied, since a write to either tensor changes them in place.
        for name in ("_scale", "_amax_rowwise"):
            if (value := getattr(old, name)) is not None:
                setattr(storage, name, value.clone())
        storage._rowwise_data = data
        storage._rowwise_scale_inv = scales[0] if scales else old._rowwise_scale_inv.clone()
        quantizer = inp._quantizer.copy()
        quantizer.set_usage(rowwise=True, columnwise=False)
        result: QuantizedTensor = type(inp)(storage, quantizer, shape, inp.dtype, inp.device)
        return result

    @staticmethod
    @not_compiled
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        grad_inp = _unpermute(ctx.op, gradient, ctx.saved_tensors[0], None, ctx.shape)
        return grad_inp, *[None] * (len(ctx.needs_input_grad) - 1)
