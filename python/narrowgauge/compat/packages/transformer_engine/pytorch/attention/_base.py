"""The arguments that Transformer Engine's attention overlooks, and that narrowgauge's would refuse."""

from collections.abc import Mapping
from typing import Any

import torch

from narrowgauge import _attention
from narrowgauge.torch._compiler import is_tracing
from narrowgauge.torch.attention._base import AttentionModule
from narrowgauge.torch.attention._request import Request, read_request

# The default window of a causal mask, which under any other type stands for no window.
_CAUSAL_WINDOWS = (-1, 0), [-1, 0]


class LenientAttention(AttentionModule):
    def _read_request(
        self, arguments: Mapping[str, Any], names: _attention.MaskNames, mask_type: str, window: tuple[int, int]
    ) -> Request:
        request = read_request(arguments, names, mask_type, window)
        if request.attention_mask is not None and not self._reads_mask(request):
            request = request._replace(attention_mask=None)
        if request.window_size in _CAUSAL_WINDOWS and not self._mask_type(request).causal:
            request = request._replace(window_size=_attention.UNBOUNDED)
        if request.max_seqlen_q is not None or request.max_seqlen_kv is not None:
            queries, keys = _length(request.max_seqlen_q), _length(request.max_seqlen_kv)
            if queries is not request.max_seqlen_q or keys is not request.max_seqlen_kv:
                request = request._replace(max_seqlen_q=queries, max_seqlen_kv=keys)
        return request

    def _mask_type(self, request: Request) -> _attention.MaskType:
        return _attention.mask_type(self._op, request.names.type, request.attn_mask_type)

    def _reads_mask(self, request: Request) -> bool:
        """Offsets and a cache's lengths take precedence over a mask of padding."""
        kind = self._mask_type(request)
        if not kind.padding:
            return kind.arbitrary
        if request.names.tensor == "enc_dec_attn_mask" or getattr(self, "attention_type", "self") == "cross":
            return request.cu_seqlens_q is None or request.cu_seqlens_kv is None
        return request.cu_seqlens_q is None and request.inference_params is None


def _length(longest: Any) -> Any:
    """It is only a hint, which a graph does without."""
    if not isinstance(longest, torch.Tensor) or longest.numel() != 1:
        return longest
    return None if is_tracing() else longest.item()
