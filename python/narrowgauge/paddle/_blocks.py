"""The pass of every layer that follows a recipe: src/layers/block.h, and the bookkeeping around it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle

from narrowgauge import _modes, _specs
from narrowgauge._plans import Slots
from narrowgauge.paddle import _autocast, _scaling, _settings
from narrowgauge.paddle._call import Backward, Call, add_random_state
from narrowgauge.paddle._plans import Description, Plan
from narrowgauge.paddle._scaling import ScalingState


class Product(NamedTuple):
    """What one linear stage needs in backward."""

    state: ScalingState | None
    rounds_stochastically: bool
    accumulating_weight: paddle.Tensor | None  # The weight, if its gradient goes to its `main_grad`.


class _BlocksBackward(Backward):
    def __init__(self, place: Any, overwrites: bool) -> None:
        self._place, self._overwrites = place, overwrites
        self.products: list[Product] = []
        self.attention_states: list[ScalingState] = []  # For the gradients of FP8 attention.
        self.pending: _scaling.Pending = {}

    def describe(self, description: Description, results: int) -> _specs.BackwardPass:
        linears = tuple(self._describe_product(description, product) for product in self.products)
        states = tuple(state.describe(description) for state in self.attention_states)
        return _specs.BackwardPass(tuple(range(results)), linears, states)

    def _describe_product(self, description: Description, product: Product) -> _specs.LinearBackward:
        # Paddle's mixed precision starts a `main_grad` as None, and makes it from the first ordinary gradient.
        main_grad = getattr(product.accumulating_weight, "main_grad", None)
        return _specs.LinearBackward(
            product.state.describe(description) if product.state else None,
            () if main_grad is None else (description.add("main_grad", main_grad),),
            self._overwrites,
            add_random_state(description, self._place) if product.rounds_stochastically else None,
        )

    def finish(self) -> None:
        if self.pending:
            _scaling.gradients.add(self.pending)


class Blocks(Call):
    """One call of a layer, under the enclosing `fp8_autocast` unless `quantizes` is False."""

    backward: _BlocksBackward

    def __init__(
        self,
        op: str,
        name: str,
        x: paddle.Tensor,
        quantizes: bool,
        sm_margins: tuple[int, int],
        is_first_microbatch: bool | None = None,
    ) -> None:
        super().__init__(op, name, x)
        self._sm_margins = sm_margins
        self._region, self._tape = _autocast.current.region, _autocast.current.tape
        self.mode = self._region.mode if quantizes else _modes.PLAIN
        self.is_repeat = self._tape is not None and self._tape.is_repeat
        self.is_first_microbatch = None if is_first_microbatch is None else bool(is_first_microbatch)
        self.backward = _BlocksBackward(self.place, bool(is_first_microbatch))
        self.cache_stores: list[Callable[[paddle.Tensor], None]] = []  # For the stages that fill a cache.
        self._pending: _scaling.Pending = {}

    def as_at_first(self, look: Callable[[], _autocast.T]) -> _autocast.T:
        """What `look` returns, or returned in the run that is being recomputed."""
        return self._tape.read(look) if self._tape else look()

    def add_states(
        self, forward: ScalingState, backward: ScalingState
    ) -> tuple[_specs.ScaleState | None, ScalingState | None]:
        """Those that the forward and the backward pass use, if they use any. They are updated after them."""
        recipe = self.mode.delayed
        if recipe is None:
            return None, None
        rule = _scaling.Rule(recipe, self._region.group)
        for state in (forward, backward):
            state.fit(recipe.amax_history_len, self.place)
        scale, history = forward.scale, forward.amax_history
        if self._tape:
            with _settings.without_amp():
                scale = self._tape.read(scale.clone)
        if self.is_repeat:
            history = paddle.zeros([1, len(scale)], paddle.float32, device=self.place)
        else:
            self._pending[forward] = rule
        if self.mode.spec:
            self.backward.pending[backward] = rule
        return _scaling.describe(self, scale, history), backward if self.mode.spec else None

    def run_chain(self, blocks: Sequence[_specs.Block]) -> tuple[paddle.Tensor, ...]:
        dtype = _settings.amp_dtype()
        tf32 = dtype is None and _settings.allows_tf32(self.place)
        if any(self._sm_margins):
            forward, backward = self._sm_margins
            blocks = [block._replace(forward_sm_margin=forward, backward_sm_margin=backward) for block in blocks]
        return self(_specs.BlocksPass(0, tuple(blocks), self.mode.spec, dtype, tf32))

    def _ran(self, plan: Plan, slots: Slots) -> None:
        _autocast.current.forward_states.update(self._pending)
        if not self.is_repeat:
            for store, cache in zip(self.cache_stores, plan.weight_caches(slots), strict=True):
                store(cache)
