"""Transformer Engine's `ub_*` options: which products are cut into pieces that overlap their collectives."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from narrowgauge import _arguments, _native

_OP = "initialize_ub"
_LAYERS = "qkv", "proj", "fc1", "fc2"
_PRODUCTS = tuple(f"{layer}_{product}" for layer in _LAYERS for product in ("fprop", "dgrad", "wgrad"))


class UserBufferQuantizationMode(enum.Enum):
    NONE = "none"
    FP8 = "fp8"


class _Setup(NamedTuple):
    tp_size: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    buffers: dict[Any, Any]  # Of callers who overlap products of their own. They end with the set-up.
    pieces: dict[tuple[bool, str], int]  # For each rank, by whether a product is quantized and by its name.


_setup: _Setup | None = None


def initialize_ub(
    shape: Sequence[int],
    tp_size: int,
    use_fp8: bool = False,
    quantization_modes: Sequence[UserBufferQuantizationMode] | None = None,
    dtype: torch.dtype = torch.bfloat16,
    ub_cfgs: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
    bootstrap_backend: str | None = None,
) -> None:
    """Sets how the products of layers that have a `ub_name` are cut. Layers overlap without it too.

    `ub_cfgs` maps a product's name, such as "fc2_fprop", to its "method" and "num_splits". There may be one such
    mapping for each of `quantization_modes`. Messages travel in a pass's own workspace and over its layer's group, so
    nothing is set aside for `shape` and `dtype` or started on `bootstrap_backend`: any of each will work.
    """
    global _setup
    if _setup is not None:
        raise RuntimeError(f"{_OP}: it has been called already. Call destroy_ub() first.")
    size = _arguments.count(_OP, "tp_size", tp_size, least=1)
    if not isinstance(shape, Sequence) or len(shape) != 2 or _arguments.count(_OP, "shape[0]", shape[0]) % size:
        raise ValueError(f"{_OP}: shape is {shape!r}. Pass [tokens, hidden], with tokens a multiple of {size}.")
    _arguments.choose(_OP, "dtype", dtype, (torch.bfloat16, torch.float16, torch.float32))
    _arguments.choose(_OP, "bootstrap_backend", bootstrap_backend, (None, "nccl", "gloo", "mpi"))
    modes = quantization_modes or [UserBufferQuantizationMode.FP8 if use_fp8 else UserBufferQuantizationMode.NONE]
    configurations = ub_cfgs if isinstance(ub_cfgs, Sequence) else [ub_cfgs] * len(modes)
    if len(configurations) != len(modes):
        raise ValueError(f"{_OP}: ub_cfgs has {len(configurations)} entries. Pass one for each of {len(modes)} modes.")
    pieces = {}
    for mode, products in zip(modes, configurations, strict=True):
        _arguments.choose(_OP, "an entry of quantization_modes", mode, tuple(UserBufferQuantizationMode))
        for name, options in (products or {}).items():
            _arguments.choose(_OP, "a key of ub_cfgs", name, _PRODUCTS)
            pieces[mode is UserBufferQuantizationMode.FP8, name] = _read_pieces(name, options, size)
    _setup = _Setup(size, tuple(shape), dtype, {}, pieces)
    _native.outdate_descriptions()


def destroy_ub() -> None:
    """Undoes `initialize_ub`."""
    global _setup
    _setup = None
    _native.outdate_descriptions()


def _read_pieces(name: str, options: Mapping[str, Any], ranks: int) -> int:
    for key, value in options.items():
        if value and key not in ("method", "num_splits"):
            raise ValueError(
                f"{_OP}: ub_cfgs['{name}']['{key}'] is {value!r}, but messages travel over torch.distributed, which "
                "has no such setting. Keep only 'method' and 'num_splits'."
            )
    method = options.get("method", "pipeline")
    methods = ("bulk",) if name.endswith("wgrad") and "method" in options else ("pipeline", "ring_exchange", "bulk")
    _arguments.choose(_OP, f"ub_cfgs['{name}']['method']", method, methods)
    splits = _arguments.count(_OP, f"ub_cfgs['{name}']['num_splits']", options.get("num_splits", ranks), least=1)
    return 0 if method == "bulk" else -(-splits // ranks)


class Overlap(NamedTuple):
    """A layer's `ub_overlap_ag`, `ub_overlap_rs`, `ub_overlap_rs_dgrad` and `ub_name`."""

    gathers: bool = False
    scatters: bool = False
    scatters_gradient: bool = False
    name: str | None = None

    def pieces(self, op: str, mode: str, ranks: int, quantized: bool) -> tuple[int, int]:
        """For each rank, of the forward product and of the input's gradient."""
        wanted = (self.gathers, self.scatters_gradient) if mode == "column" else (self.scatters, self.gathers)
        if _setup is None or self.name is None or not any(wanted):
            return int(wanted[0]), int(wanted[1])
        if _setup.tp_size != ranks:
            raise ValueError(
                f"{op}: tp_size is {ranks}, but initialize_ub was given {_setup.tp_size}. Make them equal."
            )
        forward, backward = (_setup.pieces.get((quantized, f"{self.name}_{way}"), 1) for way in ("fprop", "dgrad"))
        return forward * wanted[0], backward * wanted[1]


def read_overlap(options: Mapping[str, Any]) -> Overlap:
    """From a constructor's arguments. What `ub_bulk_dgrad` and `ub_bulk_wgrad` ask for is always done."""
    flags = (bool(options.get(name)) for name in ("ub_overlap_ag", "ub_overlap_rs", "ub_overlap_rs_dgrad"))
    return Overlap(next(flags), next(flags), next(flags), options.get("ub_name"))
