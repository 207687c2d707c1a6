"""`is_first_microbatch` for every module inside a graphed callable that runs eagerly."""

import contextlib
from collections.abc import Iterator, Sequence

from narrowgauge import _native, _specs
from narrowgauge.torch import _recorder, _scaling
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._products import ProductModule


class _Microbatch:
    """A `_recorder.Recorder` that records nothing."""

    def __init__(self, is_first: bool, caches_weights: bool) -> None:
        self._is_first, self._caches_weights = is_first, caches_weights

    def begin_pass(self, blocks: Blocks) -> bool | None:
        return self._is_first

    def add_product(self, module: ProductModule, weight_names: Sequence[str]) -> None:
        pass

    def add_cache(
        self, module: ProductModule, index: int, weight_names: Sequence[str], recipe: _specs.Recipe, grouped: bool
    ) -> bool:
        return self._caches_weights

    def add_state(self, state: _scaling.ScalingState) -> None:
        pass

    def defer_update(self, backward_states: _scaling.Pending) -> None:
        _scaling.backward_run().pending.update(backward_states)


@contextlib.contextmanager
def imposed(is_first: bool | None, caches_weights: bool) -> Iterator[None]:
    """In place of the value that each module is passed, unless there is none or an outer callable has its own."""
    if is_first is None or _recorder.current.recorder:
        yield
        return
    _recorder.current.recorder = _Microbatch(bool(is_first), caches_weights)
    _native.outdate_descriptions()
    try:
        yield
    finally:
        _recorder.current.recorder = None
        _native.outdate_descriptions()
