"""What the norms have in common."""

import functools
from typing import Any

from narrowgauge.torch import norm

from .. import _variables
from .._extra_state import ExtraState


class Norm(ExtraState, norm._Norm):
    """It comes first among a norm's bases."""

    @functools.wraps(norm._Norm.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("sm_margin", _variables.sm_margins())
        super().__init__(*args, **kwargs)
        self._rounds_factor = _variables.rounds_norm_factor()

    def reset_parameters(self, defer_init: bool | None = None) -> None:
        if not defer_init:
            super().reset_parameters()


class L2Normalization(ExtraState, norm.L2Normalization, fuses=True):
    """As a QK norm, it has a key in its parent's state dict."""
