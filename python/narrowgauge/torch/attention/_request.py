"""What one call asks of attention, in the keywords that layers hand down to DotProductAttention."""

import functools
from collections.abc import Mapping
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch

from narrowgauge import _arguments, _attention, _specs
from narrowgauge._attention import MaskNames, MaskType
from narrowgauge.torch._compiler import is_dynamo_compiling
from narrowgauge.torch._plans import Inputs, plain
from narrowgauge.torch.attention._sequences import Sequences

_BothExtents = tuple[_specs.Extents | None, _specs.Extents | None]  # Of the queries, and of the keys.


class Request(NamedTuple):
    names: MaskNames
    attn_mask_type: str
    window_size: _attention.WindowSize
    attention_mask: Any = None
    # Every attention module's `forward` has the rest under these names.
    core_attention_bias_type: str = "no_bias"
    core_attention_bias: torch.Tensor | None = None
    alibi_slopes: torch.Tensor | None = None
    cu_seqlens_q: torch.Tensor | None = None
    cu_seqlens_kv: torch.Tensor | None = None
    cu_seqlens_q_padded: torch.Tensor | None = None
    cu_seqlens_kv_padded: torch.Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_kv: int | None = None
    pad_between_seqs: bool | None = None
    fast_zero_fill: bool = True
    checkpoint_core_attention: bool = False
    inference_params: Any = None

    def keywords(self) -> dict[str, Any]:
        """For a child's `forward`. Defaults are left out, since a replacement may not know them."""
        return {
            name: value
            for name, value in zip(self._fields[1:], self[1:], strict=True)
            if value is not self._field_defaults.get(name, self)
        }

    def among_queries(self) -> "Request":
        """For a decoder's self-attention, whose keys are not those that the `*_kv` arguments describe."""
        return self._replace(cu_seqlens_kv=None, cu_seqlens_kv_padded=None, max_seqlen_kv=None)

    def has_diagonal(self, op: str) -> bool:
        """Whether a score depends on where its key lies from its query."""
        window = _attention.window_size(op, self.names, self.attn_mask_type, self.window_size)
        causal = _attention.mask_type(op, self.names.type, self.attn_mask_type).causal
        return causal or window != _attention.UNBOUNDED or self.core_attention_bias_type == "alibi"

    def describe(
        self, inputs: Inputs, layout: str, keys: torch.Tensor | None, cross: bool, ranks: int = 1
    ) -> _specs.Attention:
        """Adds its tensors to `inputs`, whose first holds the queries' tokens. `keys` holds the keys', if others.

        So many `ranks` have a share of each sequence.
        """
        deterministic = torch.are_deterministic_algorithms_enabled()
        op, names, mask_type, window = inputs.op, self.names, self.attn_mask_type, self.window_size
        if layout != "thd" and not is_dynamo_compiling() and self._is_plain():
            return _describe_plain(op, names, mask_type, window, layout, deterministic)
        return self._describe_all(inputs, layout, keys, cross, deterministic, ranks)

    def _is_plain(self) -> bool:
        """Whether it has only a mask type and a window, of types that can be a key."""
        window = self.window_size
        return (
            all(map(is_, self[3:], _DEFAULTS))
            and type(self.attn_mask_type) is str
            and (window is _attention.UNBOUNDED or (type(window) is tuple and [*map(type, window)] == [int, int]))
        )

    def _describe_all(
        self, inputs: Inputs, layout: str, keys: torch.Tensor | None, cross: bool, deterministic: bool, ranks: int
    ) -> _specs.Attention:
        op, names = inputs.op, self.names
        _arguments.choose(op, "checkpoint_core_attention", self.checkpoint_core_attention, (False, True, None))
        # Padding is always zeroed, by the fastest means.
        _arguments.choose(op, "fast_zero_fill", self.fast_zero_fill, (True, False))
        mask = _attention.mask_type(op, names.type, self.attn_mask_type)
        self._check_mask(op, mask, layout)
        sequences = self.sequences(op, layout, cross)
        if mask.padding and self.attention_mask is not None:
            extents = self._describe_padding(inputs, cross)
        else:
            extents = self._describe_sequences(inputs, layout, keys, *sequences, ranks)

        bias_type = self.core_attention_bias_type
        _attention.check_bias(op, bias_type, self.core_attention_bias, self.alibi_slopes)
        window = _attention.window_size(op, names, self.attn_mask_type, self.window_size)
        return _specs.Attention(
            layout,
            _attention.describe_window(mask, window, bias_type),
            *extents,
            mask_name=names.tensor,
            hidden=_add_mask(inputs, names.tensor, self.attention_mask) if mask.arbitrary else None,
            bias=inputs.add_optional("core_attention_bias", self.core_attention_bias),
            bias_before_scale=bias_type == "pre_scale_bias",
            alibi=bias_type == "alibi",
            alibi_slopes=inputs.add_optional("alibi_slopes", self.alibi_slopes),
            deterministic=deterministic,
            recompute=bool(self.checkpoint_core_attention),
        )

    def _check_mask(self, op: str, mask: MaskType, layout: str) -> None:
        """The mask's type says which tensors must come with it."""
        names, has_offsets = self.names, self.cu_seqlens_q is not None or self.cu_seqlens_kv is not None
        _attention.check_mask(op, names, self.attn_mask_type, self.attention_mask)
        if self.attention_mask is None:
            if mask.padding and not has_offsets and layout != "thd":
                raise ValueError(
                    f"{op}: {names.type} is '{self.attn_mask_type}', but {names.tensor} and cu_seqlens_q are None. "
                    "Pass one, to say where the padding is."
                )
        elif mask.padding and (has_offsets or layout == "thd"):
            raise ValueError(
                f"{op}: {names.tensor} is {_arguments.show(self.attention_mask)}, but cu_seqlens_q and cu_seqlens_kv "
                f"say where the padding is{' in the format thd' if layout == 'thd' else ' too'}. Leave it out."
            )

    def padding_masks(self, op: str, cross: bool) -> tuple[Any, Any]:
        """Those of the queries and of the keys, where `attention_mask` says where the padding is."""
        name, mask = self.names.tensor, self.attention_mask
        if mask is None or not _attention.mask_type(op, self.names.type, self.attn_mask_type).padding:
            return None, None
        is_pair = isinstance(mask, tuple | list)
        if not (is_pair or cross):
            return mask, mask
        if not is_pair or len(mask) != 2:
            raise ValueError(
                f"{op}: {name} is {f'a sequence of {len(mask)}' if is_pair else _arguments.show(mask)}. Pass a "
                "(queries, keys) pair of masks, with None for a side that has no padding."
            )
        return mask[0], mask[1]

    def _describe_padding(self, inputs: Inputs, cross: bool) -> _BothExtents:
        def describe(mask: Any) -> _specs.Extents | None:
            return None if mask is None else _specs.Extents(padding=_add_mask(inputs, self.names.tensor, mask))

        queries, keys = self.padding_masks(inputs.op, cross)
        of_queries = describe(queries)
        return of_queries, describe(keys) if isinstance(self.attention_mask, tuple | list) else of_queries

    def sequences(self, op: str, layout: str, cross: bool) -> tuple[Sequences | None, Sequences | None]:
        """Those of the queries and of the keys, where offsets describe them."""
        _arguments.choose(op, "pad_between_seqs", self.pad_between_seqs, (None, True, False))
        queries = self._sequences_of(op, "q", layout == "thd")
        return queries, self._sequences_of(op, "kv", layout == "thd" and cross) or (None if cross else queries)

    def _sequences_of(self, op: str, side: str, needed: bool) -> Sequences | None:
        offsets, padded, longest = (
            (self.cu_seqlens_q, self.cu_seqlens_q_padded, self.max_seqlen_q)
            if side == "q"
            else (self.cu_seqlens_kv, self.cu_seqlens_kv_padded, self.max_seqlen_kv)
        )
        if longest is not None:
            longest = _arguments.count(op, f"max_seqlen_{side}", longest)
        if offsets is not None:
            return Sequences(side, offsets, padded, longest, self.pad_between_seqs)
        if needed or padded is not None or (self.pad_between_seqs and side == "q"):
            reason = "the format is 'thd'" if needed else "padding between sequences is asked for"
            raise ValueError(f"{op}: cu_seqlens_{side} is None, but {reason}. Pass the running sum of the lengths.")
        return None

    def _describe_sequences(
        self,
        inputs: Inputs,
        layout: str,
        key_tokens: torch.Tensor | None,
        queries: Sequences | None,
        keys: Sequences | None,
        ranks: int,
    ) -> _BothExtents:
        op, tokens = inputs.op, inputs.tensors[0]
        scores = {self.names.tensor: self.attention_mask, "core_attention_bias": self.core_attention_bias}
        of_queries = queries and queries.describe(inputs, layout, queries.check(op, tokens, -2, layout, scores, ranks))
        if keys is None:
            return of_queries, None
        if keys is queries and key_tokens is not None:
            _check_same_rows(op, tokens, key_tokens, layout)
        longest = keys.check(op, tokens if key_tokens is None else key_tokens, -1, layout, scores, ranks)
        return of_queries, of_queries if queries and keys.is_same(queries) else keys.describe(inputs, layout, longest)


_DEFAULTS = tuple(Request._field_defaults.values())
_SHARED_NAMES = Request._fields[4:]
_SHARED_ARGUMENTS = itemgetter(*_SHARED_NAMES)  # Faster than a loop, but the compiler cannot follow it.


def read_request(arguments: Mapping[str, Any], names: MaskNames, mask_type: str, window: tuple[int, int]) -> Request:
    """From the arguments of a `forward`. The module's own mask type and window serve where those have none."""
    given_type, given_window = arguments[names.type], arguments[names.window]
    return Request(
        names,
        mask_type if given_type is None else given_type,
        window if given_window is None else given_window,
        arguments[names.tensor],
        *([arguments[name] for name in _SHARED_NAMES] if is_dynamo_compiling() else _SHARED_ARGUMENTS(arguments)),
    )


@functools.lru_cache
def _describe_plain(
    op: str, names: MaskNames, mask_type: str, window: tuple[int, int], layout: str, deterministic: bool
) -> _specs.Attention:
    """The common call has no tensor, and costs only this look-up."""
    no_inputs = Inputs(op, "", torch.empty(0))
    return Request(names, mask_type, window)._describe_all(no_inputs, layout, None, False, deterministic, 1)


def _check_same_rows(op: str, queries: torch.Tensor, keys: torch.Tensor, layout: str) -> None:
    """Keys that borrow the queries' offsets would otherwise be cut short."""
    axis = int(layout == "bshd")
    if min(queries.ndim, keys.ndim) > axis and queries.shape[axis] != keys.shape[axis]:
        raise ValueError(
            f"{op}: cu_seqlens_kv is None, but the keys have a length of {keys.shape[axis]} and the queries of "
            f"{queries.shape[axis]}. Pass the running sum of the keys' lengths."
        )


def _add_mask(inputs: Inputs, name: str, mask: torch.Tensor) -> _specs.Slot:
    if plain(inputs.op, name, mask).dtype is not torch.bool:
        raise ValueError(f"{inputs.op}: {name} has dtype {mask.dtype}. Pass a bool tensor, True where masked out.")
    return inputs.add(name, mask)
