"""InferenceParams."""

import itertools
import operator
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch

from narrowgauge import _arguments
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._module import DTYPES, Device, resolve_device
from narrowgauge.torch._plans import plain
from narrowgauge.torch.attention.inference_caches import (
    OP,
    CacheFullError,
    Counts,
    KVCacheManager,
    NonPagedKVCacheManager,
    PagedKVCacheManager,
    device_zeros,
    upload,
)

__all__ = ["CacheFullError", "InferenceParams", "KVCacheManager", "NonPagedKVCacheManager", "PagedKVCacheManager"]

_FORMATS = "bshd", "sbhd", "thd"
_MOST_TOKENS = 2**31 - 1


class Step(NamedTuple):
    """What the host knows of the step that `pre_step` announced."""

    counts: list[int]  # Of each sequence's new tokens.
    totals: list[int]  # Each sequence's length with them.
    new_tokens: int
    most_new_tokens: int
    longest: int  # Of the sequences that have new tokens.
    layers: dict[int, int]  # The id of the module that has used each layer number.


class InferenceParams:
    """The keys and values of sequences that are being decoded, for every layer of a model.

    Before each pass through the model, `pre_step` says how many new tokens each sequence has. The attention layers
    that get this object as `inference_params` then append those to the cache of their `layer_number`, and attend to
    all of it. Lengths live in fixed buffers on the device, so a pass never waits for it, keeps its plan as sequences
    grow, and can be replayed as a CUDA graph.

    With `is_paged`, sequences share `total_num_pages` pages of `page_size` tokens, by default enough for all of
    them. `max_ctx_len` limits a sequence's new tokens in one step. `qkv_format` is the default of `step()`; layers
    use their own. `custom_cache_manager` is a subclass of `KVCacheManager`.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int,
        head_dim_k: int,
        dtype: torch.dtype,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: type[KVCacheManager] | None = None,
        *,
        device: Device = None,
    ) -> None:
        self.max_batch_size = _arguments.count(OP, "max_batch_size", max_batch_size, least=1)
        self.max_sequence_length = _arguments.count(OP, "max_sequence_length", max_sequence_length, least=1)
        if self.max_batch_size * self.max_sequence_length > _MOST_TOKENS:
            raise ValueError(
                f"{OP}: max_batch_size is {max_batch_size} and max_sequence_length is {max_sequence_length}. "
                "Keep their product below 2^31."
            )
        self.num_heads_kv = _arguments.count(OP, "num_heads_kv", num_heads_kv, least=1)
        self.head_dim_k = _arguments.count(OP, "head_dim_k", head_dim_k, least=1)
        self.head_dim_v = _arguments.count(OP, "head_dim_v", head_dim_k if head_dim_v is None else head_dim_v, least=1)
        self.max_ctx_len = None if max_ctx_len is None else _arguments.count(OP, "max_ctx_len", max_ctx_len, least=1)
        _arguments.choose(OP, "dtype", dtype, DTYPES)
        _arguments.choose(OP, "qkv_format", qkv_format, _FORMATS)
        _arguments.functions(OP, custom_cache_manager=custom_cache_manager)
        self.dtype = dtype
        self.qkv_format = qkv_format
        self.is_paged = bool(is_paged)
        paging = self._paging(total_num_pages, page_size)
        self.total_num_pages, self.page_size = paging.get("total_num_pages"), paging.get("page_size")

        # The rows are those of src/layers/cached_step.h, and then the lengths before the step. One copy renews them.
        self._lengths = device_zeros((5, self.max_batch_size + 1), torch.int32, resolve_device(device))
        self.device = self._lengths.device
        self.cu_seqlens_q, self.cu_seqlens_kv = self._lengths[0], self._lengths[1]
        self.pre_step_seqlens = self._lengths[4, :-1]
        self._slices: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        manager: Any = custom_cache_manager or (PagedKVCacheManager if is_paged else NonPagedKVCacheManager)
        with self.device:
            self.cache_manager: KVCacheManager = manager(
                max_batch_size=self.max_batch_size,
                max_seqlen=self.max_sequence_length,
                num_heads=self.num_heads_kv,
                head_dim_k=self.head_dim_k,
                head_dim_v=self.head_dim_v,
                dtype=dtype,
                **paging,
            )
        self.sequences: OrderedDict[Hashable, int] = OrderedDict()
        self._step: Step | None = None

    def _paging(self, pages: int | None, size: int | None) -> dict[str, int]:
        if self.is_paged:
            size = _arguments.count(OP, "page_size", size, least=1)
            pages = self.max_batch_size * -(-self.max_sequence_length // size) if pages is None else pages
            return {"total_num_pages": _arguments.count(OP, "total_num_pages", pages, least=1), "page_size": size}
        for name, value in (("total_num_pages", pages), ("page_size", size)):
            if value is not None:
                raise ValueError(f"{OP}: {name} is {value!r}, but is_paged is False. Leave it out, or set is_paged.")
        return {}

    def reset(self) -> None:
        """Forgets every sequence, and keeps the memory."""
        self.cache_manager.reset()
        self.sequences, self._step = OrderedDict(), None

    def allocate_memory(self, layer_number: int) -> None:
        """Makes a layer's cache, unless it has one. Otherwise the layer's first pass does."""
        if _arguments.count(OP, "layer_number", layer_number) not in self.cache_manager.cache:
            self._refuse_capture("allocate_memory")
            with self.device:
                self.cache_manager.allocate_memory(layer_number)

    @not_compiled
    def pre_step(self, step_dict: Counts) -> None:
        """Announces the next pass: each sequence's id and its number of new tokens, in the order of the batch.

        An unknown id joins, and a sequence that is left out leaves. One with no new tokens stays and sits the step
        out. If the step does not fit, this raises `CacheFullError` and changes nothing.
        """
        new = _counts("step_dict", step_dict)
        self._check_room(new)
        self._refuse_capture("pre_step")
        self.sequences = self.cache_manager.pre_step(new)
        counts = list(new.values())
        totals = [self.sequences[sequence] for sequence in new]
        idle = [0] * (self.max_batch_size - len(new))
        lengths = array("i", itertools.accumulate(counts + idle, initial=0))
        lengths.extend(itertools.accumulate(totals + idle, initial=0))
        for row in (counts, totals, map(operator.sub, totals, counts)):
            lengths.extend([*row, *idle, 0])
        upload(lengths, self._lengths)
        longest = max(itertools.compress(totals, counts), default=0)
        self._step = Step(counts, totals, sum(counts), max(counts, default=0), longest, {})

    def rollback(self, rejected: Counts) -> None:
        """Forgets the last `rejected[id]` tokens of some sequences, and frees the pages that only those used."""
        rejected = _counts("rejected", rejected)
        for sequence, count in rejected.items():
            if sequence not in self.sequences:
                raise ValueError(
                    f"{OP}: rejected has the sequence {sequence!r}, which is not in the cache. "
                    f"Pass ids of the last step: {list(self.sequences)}."
                )
            if count > self.sequences[sequence]:
                raise ValueError(
                    f"{OP}: rejected[{sequence!r}] is {count}, but that sequence has {self.sequences[sequence]} "
                    "tokens. Pass that many or fewer."
                )
        self.sequences, self._step = self.cache_manager.rollback(rejected), None

    def get_seqlens_pre_step(self) -> torch.Tensor:
        """INT32 [max_batch_size] on the device: each sequence's length before the step, where RoPE continues."""
        return self.pre_step_seqlens

    @not_compiled
    def step(
        self, layer_number: int, new_k: torch.Tensor, new_v: torch.Tensor, qkv_format: str | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, int, str]:
        """Appends a layer's new tokens, for attention of the caller's own. Repeating it changes nothing.

        Returns the key cache, the value cache, the running sums of the new tokens and of the sequences' lengths,
        `max_sequence_length`, and the formats of queries and cache, as in "bshd" or "thd_2bshd".
        """
        form = self.qkv_format if qkv_format is None else qkv_format
        _arguments.choose(OP, "qkv_format", form, _FORMATS)
        new_k, new_v = plain(OP, "new_k", new_k), plain(OP, "new_v", new_v)
        for name, tensor, size in (("new_k", new_k, self.head_dim_k), ("new_v", new_v, self.head_dim_v)):
            if tensor.ndim != len(form) or tensor.shape[-2:] != (self.num_heads_kv, size):
                raise ValueError(
                    f"{OP}: {name} has shape {list(tensor.shape)}. "
                    f"Pass a {form} tensor with {self.num_heads_kv} heads of size {size}."
                )
        self._check_input(OP, "new_k", new_k, form)
        self.allocate_memory(layer_number)
        cumulative = self.cu_seqlens_q, self.cu_seqlens_kv
        keys, values = self.cache_manager.step(layer_number, new_k, new_v, *cumulative, form)
        return keys, values, *cumulative, self.max_sequence_length, form if form == "bshd" else f"{form}_2bshd"

    def _check_room(self, new: Counts) -> None:
        if len(new) > self.max_batch_size:
            raise CacheFullError(
                f"{OP}: step_dict has {len(new)} sequences, but max_batch_size is {self.max_batch_size}. "
                "Leave some out, or make a larger cache."
            )
        for sequence, count in new.items():
            if self.max_ctx_len is not None and count > self.max_ctx_len:
                raise ValueError(
                    f"{OP}: step_dict[{sequence!r}] is {count}, but max_ctx_len is {self.max_ctx_len}. "
                    "Spread the tokens over several steps."
                )
            if (total := self.sequences.get(sequence, 0) + count) > self.max_sequence_length:
                raise CacheFullError(
                    f"{OP}: step_dict[{sequence!r}] is {count}, which makes {total} tokens, but max_sequence_length "
                    f"is {self.max_sequence_length}. Leave that sequence out, or make a larger cache."
                )

    def _check_input(self, op: str, name: str, tensor: torch.Tensor, form: str) -> Step:
        """Sees that the leading axes of `tensor` hold the step's new tokens."""
        step, shape = self._step, tensor.shape
        if step is None:
            raise ValueError(f"{op}: inference_params has no step. Call its pre_step() before each pass.")
        if tensor.device != self.device:
            raise ValueError(
                f"{op}: {name} is on {tensor.device}, but inference_params is on {self.device}. "
                f"Make it with device='{tensor.device}'."
            )
        if form == "thd":
            if len(shape) < 2 or shape[0] < step.new_tokens:
                raise ValueError(
                    f"{op}: {name} has shape {list(shape)}, but pre_step() announced {step.new_tokens} tokens. "
                    "Pass them all, packed along the first axis."
                )
        elif len(shape) < 3 or not (
            len(step.counts) <= shape[form.index("b")] <= self.max_batch_size
            and step.most_new_tokens <= shape[form.index("s")]
        ):
            raise ValueError(
                f"{op}: {name} has shape {list(shape)} in the format {form}, but pre_step() announced "
                f"{len(step.counts)} sequences of up to {step.most_new_tokens} new tokens. Pass at least those, in a "
                f"batch of at most {self.max_batch_size}."
            )
        return step

    def _leading_lengths(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """`pre_step_seqlens` and `cu_seqlens_q` for a batch of `count`. To slice them would slow every layer's call."""
        if count not in self._slices:
            self._slices[count] = self.pre_step_seqlens[:count], self.cu_seqlens_q[: count + 1]
        return self._slices[count]

    def _refuse_capture(self, method: str) -> None:
        if self._lengths.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{OP}: {method}() is called while a CUDA graph is captured, and every replay would repeat it. "
                "Call it before the capture."
            )

    def __repr__(self) -> str:
        names = ["max_batch_size", "max_sequence_length", "num_heads_kv", "head_dim_k", "dtype", "head_dim_v"]
        names += ["is_paged", "total_num_pages", "page_size"] if self.is_paged else []
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)}' for name in names)})"


def _counts(name: str, given: Counts) -> OrderedDict[Hashable, int]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{OP}: {name} is {_arguments.show(given)}. Pass a dict from sequence ids to counts of tokens.")
    counts = OrderedDict(given)
    for sequence, count in given.items():
        if isinstance(sequence, torch.Tensor):  # It hashes by identity, so every step would start a new sequence.
            raise TypeError(f"{OP}: {name} has a tensor as a sequence id. Pass integers, as from tolist().")
        if type(count) is not int or count < 0:
            counts[sequence] = _arguments.count(OP, f"{name}[{sequence!r}]", count)
    return counts
