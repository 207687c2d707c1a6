"""Weight caches at fixed addresses. A graph always reads them, and a first microbatch refills them before it."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from narrowgauge import _native, _specs
from narrowgauge._specs.weight_cache import CacheRefillPass
from narrowgauge.torch import _weight_slots
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._call import add_random_state, autocast_dtype
from narrowgauge.torch._products import ProductModule
from narrowgauge.torch.tensor.formats import dtype_name


class WeightCache:
    """That of product `index`. It takes turns with those that the module's eager passes make."""

    def __init__(
        self, module: ProductModule, index: int, weight_names: Sequence[str], recipe: _specs.Recipe, grouped: bool
    ) -> None:
        self._module, self._index, self._quantizer = module, index, recipe.weight
        self._tensor: torch.Tensor | None = None  # The first pass of the warm-up makes it.

        first = module.get_parameter(weight_names[0])
        self._refill = refill = Blocks(module._op, (), first.device, False)
        parts = tuple(_weight_slots.add_weight(refill, module, name) for name in weight_names)
        cache = refill.add_held("the weight cache", module._weight_caches, index)
        state = module.fp8_meta["scaling_fwd"].describe(refill) if refill.mode.delayed else None
        noise = add_random_state(refill, first.device) if recipe.weight.stochastic else None
        no_rows = _specs.RowCounts(None, (0,) * len(parts)) if grouped else None
        weight = _specs.Weight(parts, module._transposed, False, cache)
        linear = _specs.Linear(weight, (), state, index, False, False, noise, recipe, no_rows)
        refill.spec = CacheRefillPass(linear, autocast_dtype(first) or dtype_name(first.dtype))

    def update(self, is_first_microbatch: bool) -> None:
        """Leaves in it what an eager pass would use."""
        module, index, tensor = self._module, self._index, self._tensor
        assert tensor is not None
        if module._cache_quantizers.get(index) != self._quantizer:
            _native.outdate_descriptions()
            module._weight_caches.pop(index, None)
            module._cache_quantizers[index] = self._quantizer
        latest, module._weight_caches[index] = module._weight_caches.get(index), tensor
        if is_first_microbatch or latest is None or latest.shape != tensor.shape:
            self._refill.run(self._refill.gather())
        elif latest is not tensor:
            tensor.copy_(latest)

    @contextlib.contextmanager
    def in_place_of_the_modules(self) -> Iterator[None]:
        caches, quantizers, index = self._module._weight_caches, self._module._cache_quantizers, self._index
        own, own_quantizer = caches.pop(index, None), quantizers.get(index, self._quantizer)
        quantizers[index] = self._quantizer
        if self._tensor is not None:
            caches[index] = self._tensor
        try:
            yield
        finally:
            self._tensor, quantizers[index] = caches.pop(index, None), own_quantizer
            if own is not None:
                caches[index] = own
