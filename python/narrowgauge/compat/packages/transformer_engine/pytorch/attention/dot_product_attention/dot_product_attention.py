"""DotProductAttention."""

import functools
from typing import Any

import narrowgauge.torch as ng
from narrowgauge._modes import Mode
from narrowgauge.compat import _kernel_choice
from narrowgauge.compat._missing import missing

from ... import _variables
from ...module.base import TransformerEngineBaseModule
from .._base import LenientAttention

__all__ = ["DotProductAttention"]
__getattr__ = missing(__name__)


class DotProductAttention(TransformerEngineBaseModule, ng.DotProductAttention, LenientAttention, fuses=True):
    __doc__ = ng.DotProductAttention.__doc__
    _stays_wide = False

    @functools.wraps(ng.DotProductAttention.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.sequence_parallel:  # Megatron has then forked the stream, and would not repeat a second fork's draws.
            self.get_rng_state_tracker = None
        self.backend = _kernel_choice.pytorch_backend()
        self.deterministic = _kernel_choice.is_repeatable()
        self.fp8_backward = _variables.has_fp8_attention_backward()
        self._stays_wide = _variables.keeps_attention_wide()

    def _follows(self, mode: Mode) -> bool:
        return not self._stays_wide and super()._follows(mode)
