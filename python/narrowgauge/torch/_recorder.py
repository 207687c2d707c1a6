"""How passes tell `make_graphed_callables` of what they do besides launching kernels, which a replay must repeat."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from narrowgauge import _specs

if TYPE_CHECKING:
    from narrowgauge.torch._blocks import Blocks
    from narrowgauge.torch._products import ProductModule
    from narrowgauge.torch._scaling import Pending, ScalingState


class Recorder(Protocol):
    """While one is set, every pass is described anew."""

    def begin_pass(self, blocks: "Blocks") -> bool | None:
        """Returns the `is_first_microbatch` to run with, in place of the caller's."""

    def add_product(self, module: "ProductModule", weight_names: Sequence[str]) -> None: ...

    def add_cache(
        self, module: "ProductModule", index: int, weight_names: Sequence[str], recipe: _specs.Recipe, grouped: bool
    ) -> bool:
        """Returns whether this product's weight may be cached."""

    def add_state(self, state: "ScalingState") -> None:
        """A pass is about to write to it."""

    def defer_update(self, backward_states: "Pending") -> None: ...


class _Thread(threading.local):
    recorder: Recorder | None = None


current = _Thread()
