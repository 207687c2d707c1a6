"""What a callable does on the host besides launching kernels, and how to run it without a trace."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from narrowgauge import _native, _specs
from narrowgauge.torch import _autocast, _recorder
from narrowgauge.torch._blocks import Blocks, OwedGradients
from narrowgauge.torch._products import ProductModule
from narrowgauge.torch._scaling import Pending, ScalingState
from narrowgauge.torch.graphs._caches import WeightCache

CacheKey = tuple[int, int, _specs.Quantizer]


class Snapshot:
    """Puts the values of tensors back."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}

    def add(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._saved and not tensor.is_inference() and 0 not in tensor.stride():
            values = tensor.data  # Writing to this fails no backward pass that has saved the tensor.
            self._saved[id(tensor)] = tensor, values.clone() if values.bool().any() else None

    def restore(self) -> None:
        for tensor, values in self._saved.values():
            tensor.data.zero_() if values is None else tensor.data.copy_(values)


class Effects:
    """The `_recorder.Recorder` of one sample. `caches` are those of all samples, or None if weights are not cached."""

    def __init__(self, mode: _autocast.Mode, caches: dict[CacheKey, WeightCache] | None) -> None:
        self._mode, self._all_caches = mode, caches
        self._undo = contextlib.ExitStack()
        self.snapshot: Snapshot | None = None  # Set during the warm-up.
        self.follows_mode = False  # Whether any pass takes its recipe from outside the callable.
        self.forward_states: Pending = {}
        self.backward_states: Pending = {}
        self.caches: dict[CacheKey, WeightCache] = {}
        self.weights: dict[int, torch.Tensor] = {}  # Of all products, by id.
        self.to_main_grad: dict[int, torch.Tensor] = {}  # Those whose main_grad the backward pass adds to.
        self.owed: list[tuple[ProductModule, OwedGradients]] = []  # By the last run.
        self._states: set[ScalingState] = set()  # A graph holds their addresses.
        self._owed_before: dict[ProductModule, int] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Scales that are due for an update, and gradients that are put off, come here and go nowhere else."""
        region = _autocast.current
        outside = _recorder.current.recorder, region.forward_states, region.awaits_first_pass
        _recorder.current.recorder, region.forward_states = self, {}
        self._owed_before = {module: len(module._owed_gradients) for module in self._owed_before}
        _native.outdate_descriptions()
        try:
            with self._undo:
                yield
        finally:
            _native.outdate_descriptions()
            self.forward_states |= region.forward_states
            _recorder.current.recorder, region.forward_states, region.awaits_first_pass = outside
            self.owed = []
            for module, before in self._owed_before.items():
                queue = module._owed_gradients
                self.owed += reversed([(module, queue.pop()) for _ in range(len(queue) - before)])

    def begin_pass(self, blocks: Blocks) -> bool | None:
        self.follows_mode |= blocks.mode is self._mode
        return None if self._all_caches is None else False

    def add_product(self, module: ProductModule, weight_names: Sequence[str]) -> None:
        self._owed_before.setdefault(module, len(module._owed_gradients))
        for weight in map(module._parameters.get, weight_names):
            if weight is not None and weight.requires_grad:
                self.weights[id(weight)] = weight
                if module.fuse_wgrad_accumulation and not module.delay_wgrad_compute:
                    self.to_main_grad[id(weight)] = weight

    def add_cache(
        self, module: ProductModule, index: int, weight_names: Sequence[str], recipe: _specs.Recipe, grouped: bool
    ) -> bool:
        # A weight that the graph itself computes is not there to be quantized before it.
        if self._all_caches is None or not module._parameters.keys() >= set(weight_names):
            return False
        key = id(module), index, recipe.weight
        if key not in self._all_caches:
            self._all_caches[key] = WeightCache(module, index, weight_names, recipe, grouped)
        cache = self.caches[key] = self._all_caches[key]
        self._undo.enter_context(cache.in_place_of_the_modules())
        return True

    def add_state(self, state: ScalingState) -> None:
        self._states.add(state)
        if self.snapshot:
            self.snapshot.add(state.scale)
            self.snapshot.add(state.amax_history)

    def defer_update(self, backward_states: Pending) -> None:
        self.backward_states |= backward_states
