"""The base of the modules that have matrix products."""

import functools
import string
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch

from narrowgauge import _arguments, _modes, _specs
from narrowgauge.recipe import CustomRecipe
from narrowgauge.torch import _custom, _inspection, _recorder, _regions, _repeats, _rng, _stored_state, _weight_slots
from narrowgauge.torch._blocks import Blocks, OwedGradients, Product
from narrowgauge.torch._blocks_module import BlocksModule
from narrowgauge.torch._compiler import not_compiled
from narrowgauge.torch._data_parallel.layouts import refuse_as_copies, replicating_ranks
from narrowgauge.torch._module import Device, Initializer, initialize_weight
from narrowgauge.torch._recipe_module import RecipeModule
from narrowgauge.torch._sharding import replica_marks, shard_marks
from narrowgauge.torch._weights import WeightsModule
from narrowgauge.torch.norm import present_margins


class ProductModule(RecipeModule, WeightsModule, BlocksModule):
    """A module with FP8 state, a weight cache, and the options of weight gradients."""

    use_bias: bool
    layer_norm_weight: torch.Tensor
    layer_norm_bias: torch.Tensor | None
    get_rng_state_tracker: _rng.GetTracker | None = None
    rng_tracker_name: str | None = None
    # Of the norm that it may begin with, as `LayerNorm` has them.
    _rounds_factor = False
    _sm_margins: Mapping[str, int] = MappingProxyType({})

    def __init__(
        self,
        products: int,
        device: Device,
        dtype: torch.dtype | None,
        fuse_wgrad_accumulation: bool,
        delay_wgrad_compute: bool,
        name: str | None,
    ) -> None:
        super().__init__(products, device, dtype)
        self.name = name
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.delay_wgrad_compute = delay_wgrad_compute
        self.save_original_input = False
        self.tp_size = 1
        self._custom_recipes: dict[int, tuple[CustomRecipe, _specs.Recipe]] = {}  # By product.
        self._result_quantizers: dict[str, tuple[CustomRecipe, Any]] = {}  # By role.
        # By product: the quantized weight, and the quantizer that it is from.
        self._weight_caches: dict[int, torch.Tensor] = {}
        self._cache_quantizers: dict[int, _specs.Quantizer] = {}
        self._owed_gradients: deque[OwedGradients] = deque()

    @not_compiled
    def backward_dw(self) -> None:
        """Computes the weight gradients of the oldest backward pass that `delay_wgrad_compute` put off."""
        if self._owed_gradients:
            self._owed_gradients[0]()
            self._owed_gradients.popleft()  # Only now, so that the call can be repeated after an error.

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if (
            name.rstrip(string.digits).endswith("bias")
            and param is not None
            and name != "layer_norm_bias"
            and not self.use_bias
        ):
            raise ValueError(f"{self._op}: {name} is being set, but would not be added. Build it with bias=True.")
        if param is not self._parameters.get(name):
            self._weight_caches.clear()
        super().register_parameter(name, param)

    def __getstate__(self) -> dict[str, Any]:
        """Owed gradients belong to this module's own weights, so a copy has none."""
        return {**super().__getstate__(), "_owed_gradients": deque()}

    @torch.no_grad()
    def _load_fp8_state(self, state: _stored_state.Fp8State, parameters: dict[str, Any]) -> None:
        self._load_weights(parameters, state)
        self._weight_caches.clear()
        super()._load_fp8_state(state, parameters)

    def _state_device(self) -> torch.device:
        return next(self.parameters()).device

    def _stored_scales(self, scale: torch.Tensor) -> torch.Tensor:
        return self._with_weight_scales(scale)

    def _track_rng(self, get_tracker: _rng.GetTracker | None, name: str | None = None) -> None:
        """Has the weights that are added from now on initialized from this stream, or from the default one."""
        _rng.check_tracker(self._op, get_tracker, name)
        self.get_rng_state_tracker, self.rng_tracker_name = get_tracker, name

    def _read_features(self, in_features: int, out_features: int, parallel_mode: str | None) -> None:
        """For the modules that have one size of product. Those that it keeps are this rank's."""
        _arguments.choose(self._op, "parallel_mode", parallel_mode, (None, "column", "row"))
        self.parallel_mode = parallel_mode
        self.in_features = _arguments.count(self._op, "in_features", in_features)
        self.out_features = _arguments.count(self._op, "out_features", out_features)
        if parallel_mode == "row":
            self.in_features = self._parallelism.share(self._op, "in_features", self.in_features)
        elif parallel_mode == "column":
            self.out_features = self._parallelism.share(self._op, "out_features", self.out_features)

    def _add_weight(self, name: str, shape: tuple[int, int], initializer: Initializer | None, product: int = 0) -> None:
        if get_tracker := self.get_rng_state_tracker:
            initializer = _rng.initializing(initializer or initialize_weight, get_tracker, self.rng_tracker_name)
        super()._add_weight(name, shape, initializer, product)

    def _mark_product(self, weights: Sequence[str], biases: Sequence[str], split: str | None) -> None:
        """`split` is its `parallel_mode`. As in Transformer Engine, a weight without one is marked as a column's."""
        partial = replica_marks(self._parallelism.sequence)
        for name in weights:
            self._mark(
                name, shard_marks(int(split == "row")) | (partial if self._parallelism.sequence and not split else {})
            )
        for name in biases:
            self._mark(name, shard_marks(0) if split == "column" else partial)

    def _add_layer_norm(self, size: int, eps: float, normalization: str, zero_centered_gamma: bool) -> None:
        """For the modules that begin with a norm."""
        _arguments.choose(self._op, "normalization", normalization, ("LayerNorm", "RMSNorm"))
        self.normalization = normalization
        self.eps = _arguments.number(self._op, "eps", eps, least=0)
        self.zero_centered_gamma = zero_centered_gamma
        self._add_norm_parameters("layer_norm_", (size,), zero_centered_gamma, normalization == "RMSNorm")
        self._mark_norm_parameters("layer_norm_", self._parallelism.sequence)

    def _after_layer_norm(self, blocks: Blocks, block: _specs.Block) -> _specs.Block:
        """The same block, beginning with this module's norm."""
        norm = _specs.Norm(
            self.normalization == "RMSNorm",
            blocks.add_parameter(self, "layer_norm_weight"),
            None if self.layer_norm_bias is None else blocks.add_parameter(self, "layer_norm_bias"),
            self.eps,
            bool(self.zero_centered_gamma),
            self._rounds_factor,
        )
        forward, backward = present_margins(self._sm_margins)
        return block._replace(norm=norm, forward_sm_margin=forward, backward_sm_margin=backward)

    def _describe_product(
        self,
        blocks: Blocks,
        index: int,
        weight_names: Sequence[str],
        bias_names: Sequence[str],
        row_counts: _specs.RowCounts | None = None,
        split: str | None = None,
        ub_name: str | None = None,
    ) -> _specs.Linear:
        mode = blocks.mode
        sharding = self._parallelism.describe(blocks.op, split, mode, ub_name)
        if self._parallelism.size > 1 and (replicas := replicating_ranks(self._parameters.values())):
            refuse_as_copies(blocks.op, self, weight_names[0], replicas, "DistributedDataParallel's process_group")
        self._check_recomputation(mode)
        self._enter(mode, blocks.device)
        self._quantize_materialized()
        own_recipe = (
            self._describe_custom(index, mode.recipe) if mode.spec and isinstance(mode.recipe, CustomRecipe) else None
        )
        recipe = own_recipe or mode.spec
        parts = tuple(_weight_slots.add_weight(blocks, self, name) for name in weight_names)
        biases = tuple(blocks.add_parameter(self, name) for name in bias_names)
        state, backward_state = self._describe_states(blocks, mode)

        # A weight that is kept quantized needs no cache.
        caches = recipe and recipe.weight != _specs.UNQUANTIZED and not any(part.stored for part in parts)
        if recorder := _recorder.current.recorder:
            recorder.add_product(self, weight_names)
            caches = recipe and caches and recorder.add_cache(self, index, weight_names, recipe, row_counts is not None)
        store_cache, cache = self._describe_cache(blocks, index, recipe.weight if recipe and caches else None)
        weight = _specs.Weight(parts, self._transposed, bool(store_cache), cache)

        asked = _inspection.ask(self, index, len(weight_names) if row_counts else 1, recipe, blocks.device)
        delays = bool(self.delay_wgrad_compute)
        blocks.add_product(
            Product(
                tuple(part.tensor for part in parts),
                backward_state,
                store_cache,
                bool(recipe and recipe.grad_output.stochastic) or asked.is_stochastic("gradient"),
                bool(self.fuse_wgrad_accumulation),
                self._owed_gradients if delays else None,
                asked.logs,
            )
        )
        stochastic = recipe and (recipe.input.stochastic or recipe.weight.stochastic)
        noise = blocks.random_state() if stochastic or asked.is_stochastic("activation", "weight") else None
        saves_input = bool(self.save_original_input)
        inspection = asked.describe(blocks)
        return _specs.Linear(
            weight, biases, state, index, saves_input, delays, noise, own_recipe, row_counts, inspection, sharding
        )

    def _describe_custom(self, index: int, recipe: CustomRecipe) -> _specs.Recipe:
        return _modes.kept_custom_spec(self._custom_recipes, index, recipe, _custom.describe)

    def _describe_cache(
        self, blocks: Blocks, index: int, quantizer: _specs.Quantizer | None
    ) -> tuple[Callable[[torch.Tensor], None] | None, _specs.Slot | None]:
        """Where to leave the quantized weight, or else where to find it, if it is cached."""
        if quantizer is None or blocks.is_first_microbatch is None:
            if blocks.is_first_microbatch:
                self._weight_caches.pop(index, None)  # The weight has changed since.
            return None, None
        if not blocks.is_first_microbatch and self._has_cache(index, quantizer, blocks.device):
            return None, blocks.repeating(
                _repeats.same, blocks.add_held("the weight cache", self._weight_caches, index)
            )
        if self._cache_quantizers.get(index) != quantizer:
            self._weight_caches.pop(index, None)
        self._cache_quantizers[index] = quantizer
        return functools.partial(self._weight_caches.__setitem__, index), None

    def _has_cache(self, index: int, quantizer: _specs.Quantizer, device: torch.device) -> bool:
        cache = self._weight_caches.get(index)
        if cache is None or (cache.is_inference() and (torch.is_grad_enabled() or _regions.trains())):
            return False
        return cache.device == device and self._cache_quantizers[index] == quantizer


def with_bias(results: Sequence[torch.Tensor], bias: torch.Tensor | None) -> Any:
    """What a module returns: its output, then the bias if there is one to return, then its other results."""
    if bias is not None:
        return results[0], bias, *results[1:]
    return tuple(results) if len(results) > 1 else results[0]
