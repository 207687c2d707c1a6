"""A module's weights, which `quantized_model_init` has it keep as quantized tensors."""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

from narrowgauge import _arguments
from narrowgauge.torch import _model_init
from narrowgauge.torch._data_parallel import layouts
from narrowgauge.torch._data_parallel.gathering import Gathering, WeightShard
from narrowgauge.torch._main_grad import fuse_into_grad
from narrowgauge.torch._module import DTYPES, Device, Initializer, Module
from narrowgauge.torch.tensor import Float8Quantizer, Float8Tensor, QuantizedTensor
from narrowgauge.torch.tensor.quantizers import NativeQuantizer


class _InitialValue:
    def __init__(self, values: torch.Tensor) -> None:
        self._values: torch.Tensor | None = values.detach().to("cpu", copy=True)

    def get(self) -> torch.Tensor | None:
        return self._values

    def clear(self) -> None:
        self._values = None


class WeightsModule(Module):
    """A weight that is on the meta device is quantized when it is given values, by a reset or by loading.

    Values that an initializer writes after `to_empty` arrive unseen, so the first pass quantizes those. A weight
    that has become a DTensor holds values, and FSDP2 gathers it quantized.
    """

    _transposed: bool = False  # Its weight is [in_features, out_features].
    fuse_wgrad_accumulation: bool = False

    def __init__(self, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__(device, dtype)
        self._weight_formats: dict[str, _model_init.WeightFormat] = {}  # Of the weights that are kept quantized.
        self._weight_products: dict[str, int] = {}
        self._materialized: dict[str, torch.Tensor] = {}  # Those that have left the meta device unquantized.
        self._gatherings: dict[str, Gathering] = {}  # Of those that FSDP2 shards.

    def _add_weight(self, name: str, shape: tuple[int, int], initializer: Initializer | None, product: int = 0) -> None:
        self._weight_products[name] = product
        if weight_format := _model_init.weight_format():
            self._weight_formats[name] = weight_format
        self._add_parameter(name, shape, initializer)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        old = self._parameters.get(name, param)
        if layouts.is_dtensor(param):
            _pass_initial_value(old, param)
        elif not self._is_renewing and old is not param:
            self._weight_formats.pop(name, None)  # A caller's parameter, which may be tied, stays as it is given.
        self._materialized.pop(name, None)
        super().register_parameter(name, param)

    def _begin_sharding(self, name: str, whole: torch.Tensor) -> None:
        super()._begin_sharding(name, whole)
        kept = self._weight_formats.get(name)
        if kept and isinstance(kept.quantizer, NativeQuantizer) and not self._transposed:
            split = dict(layouts.splits_in(self)).get(name)
            groups = layouts.sharding_groups(whole) + ((split.group,) if split else ())
            self._gatherings[name] = Gathering(kept.quantizer, groups)

    def _swap(self, name: str, param: Any) -> None:
        super()._swap(name, param)
        if self._is_shard(name, param):
            self._mark_shard(name)
        elif name in self._weight_products and self.fuse_wgrad_accumulation and not layouts.is_dtensor(param):
            fuse_into_grad(param)

    def _mark_shard(self, name: str) -> None:
        shard: Any = self._parameters[name]
        if name in self._gatherings and self._is_shard(name, shard) and type(shard._local_tensor) is not WeightShard:
            shard._local_tensor = WeightShard.of(shard._local_tensor, self._gatherings[name])

    @torch.no_grad()
    def _initialize(self, name: str) -> None:
        weight = getattr(self, name)
        # An initializer may take several steps, which must not each be rounded.
        values = weight.dequantize() if isinstance(weight, QuantizedTensor) else weight
        self._initializers[name](values)
        self._set_weight(name, values)
        self._preserve(name, values)

    @torch.no_grad()
    def _set_weight(self, name: str, values: torch.Tensor) -> None:
        """Quantizes `values` into the weight, if it is kept so."""
        weight, kept = self._parameters.get(name), self._weight_formats.get(name)
        if isinstance(weight, QuantizedTensor):
            weight.quantize_(values.to(weight.device))
        elif kept and weight is not None and not (weight.is_meta or layouts.is_dtensor(weight)):
            _become(weight, quantize_weight(kept, values.to(weight.device, weight.dtype), self._transposed))

    def _keep_quantized(
        self, name: str, kept: _model_init.WeightFormat, quantized: QuantizedTensor | None = None
    ) -> None:
        """Quantizes a plain weight's own values, unless the caller has done so."""
        self._weight_formats[name] = kept
        weight = self.get_parameter(name)
        if not (weight.is_meta or layouts.is_dtensor(weight)):
            values = weight.data
            _become(weight, quantize_weight(kept, values, self._transposed) if quantized is None else quantized)
            self._preserve(name, values)

    def _quantize_materialized(self) -> None:
        for name, weight in list(self._materialized.items()):
            if weight is not self._parameters.get(name):
                continue  # `functional_call` has swapped in a caller's tensor.
            if not isinstance(weight, QuantizedTensor):
                with torch.inference_mode(weight.is_inference()):
                    if is_held(weight):
                        raise RuntimeError(
                            f"{self._op}: {name} was made under quantized_model_init and is not quantized yet, but a "
                            "view, an autograd graph or a wrapper such as DistributedDataParallel holds it. Call "
                            "model.load_state_dict(model.state_dict()) right after you initialize it."
                        )
                    self._keep_quantized(name, self._weight_formats[name])
            del self._materialized[name]

    def _preserve(self, name: str, values: torch.Tensor) -> None:
        weight, kept = self._quantized_weights().get(name), self._weight_formats.get(name)
        if weight is not None and kept and kept.preserves_initial_value:
            initial = _InitialValue(values)
            vars(weight).update(get_high_precision_init_val=initial.get, clear_high_precision_init_val=initial.clear)

    def _quantized_weights(self) -> dict[str, QuantizedTensor]:
        parameters: Mapping[str, object] = self._parameters
        return {name: weight for name, weight in parameters.items() if isinstance(weight, QuantizedTensor)}

    def _weight_slot(self, name: str) -> int:
        """In delayed scaling's forward state."""
        return 3 * self._weight_products[name] + 1

    def _whole_float8_weights(self) -> dict[str, QuantizedTensor]:
        """Those whose one scale is that of their product's weight operand."""
        parts = Counter(self._weight_products.values())
        whole = {name for name, product in self._weight_products.items() if parts[product] == 1}
        weights = self._quantized_weights().items()
        return {name: weight for name, weight in weights if name in whole and isinstance(weight, Float8Tensor)}

    def _with_weight_scales(self, scales: torch.Tensor) -> torch.Tensor:
        """Delayed scaling's forward scales for a checkpoint, with those that the weights are quantized by."""
        weights = self._whole_float8_weights()
        scales = scales.clone() if weights else scales
        for name, weight in weights.items():
            scales[self._weight_slot(name)] = weight._scale[0]
        return scales

    def _load_weights(self, entries: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        """Follows PyTorch's loading, which has copied each entry, or assigned it unquantized."""
        for name in entries.keys() & self._weight_products.keys():
            values: Any = entries[name]
            weight: Any = self._parameters[name]
            if getattr(values, "shape", None) != getattr(weight, "shape", ()):
                continue  # A hook let it through, and PyTorch has reported it.
            if weight is values and name in self._weight_formats and not isinstance(weight, QuantizedTensor):
                setattr(self, name, torch.nn.Parameter(values.detach(), values.requires_grad))  # It is the caller's.
            if name not in self._quantized_weights():  # Otherwise PyTorch's copy has quantized it.
                self._set_weight(name, values)
            initial_value = getattr(weight, "get_high_precision_init_val", None)
            if initial_value is None or initial_value() is not None:  # Unless it has been cleared.
                self._preserve(name, values)
            kept = self._weight_formats.get(name)
            if "scale_fwd" in state and kept and kept.recipe.delayed() and name in self._whole_float8_weights():
                scale, history = (state[key][..., self._weight_slot(name)] for key in ("scale_fwd", "amax_history_fwd"))
                if scale != 1 or history[1:].any():  # Otherwise it has never been set.
                    _rescale(self._quantized_weights()[name], values, scale)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for name, weight in self._quantized_weights().items():
                destination[prefix + name] = weight.detach().dequantize()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        result: Self = super()._apply(functools.partial(_keeping_codes, fn), recurse)  # type: ignore[no-untyped-call]
        self._materialized = {
            name: weight
            for name in self._weight_formats
            if type(weight := self._parameters.get(name)) is torch.nn.Parameter and not weight.is_meta
        }
        for name in self._gatherings:
            self._mark_shard(name)
        return result


def quantize_weight(kept: _model_init.WeightFormat, values: torch.Tensor, transposed: bool) -> QuantizedTensor:
    """In the orientation that the forward product reads."""
    kept.quantizer.set_usage(rowwise=not transposed, columnwise=transposed)
    quantized: QuantizedTensor = kept.quantizer.quantize(values.detach())
    return quantized


def _rescale(weight: QuantizedTensor, values: torch.Tensor, scale: torch.Tensor) -> None:
    """Quantizes by a checkpoint's scale, unless that clips by more than a rounding step: it may be long out of date."""
    values, scale = values.detach().to(weight.device, weight.dtype), scale.to(weight.device, torch.float32)
    limits = torch.finfo(weight._fp8_dtype)
    last_step = limits.eps * 2 ** math.floor(math.log2(limits.max))
    if values.numel() and values.abs().max().item() * scale.item() <= limits.max + last_step:
        Float8Quantizer(scale, torch.zeros_like(scale), weight._fp8_dtype).update_quantized(values, weight)


@torch.no_grad()
def unrounded(weight: QuantizedTensor) -> torch.Tensor:
    """The values that it has kept, unless a write since then has left them behind; or else its own."""
    values = weight.float()
    kept: torch.Tensor | None = getattr(weight, "get_high_precision_init_val", lambda: None)()
    if kept is None:
        return values
    kept = kept.to(weight.device)
    rounded = weight._copy(weight.device).quantize_(kept)
    if isinstance(weight, Float8Tensor):  # Its scale may be a checkpoint's.
        _rescale(rounded, kept, weight._scale.clone())
    return kept if torch.equal(rounded.float(), values) else values


@torch.no_grad()
def _pass_initial_value(weight: Any, shard: Any) -> None:
    """Gives a DTensor that was cut from a quantized weight the values that the weight has kept from before rounding."""
    if not (isinstance(weight, QuantizedTensor) and hasattr(weight, "get_high_precision_init_val")):
        return
    own = layouts.local(shard)  # On the host, if FSDP2 offloads it.
    if torch.equal(layouts.local_part(weight.dequantize(), shard).to(own.device), own):
        own.copy_(layouts.local_part(unrounded(weight), shard))


def is_held(weight: Any) -> bool:
    """PyTorch lets a tensor change its kind only while nothing but its gradient's accumulator refers to it."""
    accumulator = [torch.autograd.graph.get_gradient_edge(weight)] if weight.requires_grad else []
    return bool(weight._use_count() > 1 + len(accumulator) or weakref.getweakrefcount(weight))


def _become(weight: torch.Tensor, quantized: QuantizedTensor) -> None:
    """The parameter stays the same object, since an optimizer may hold it."""
    replacement = torch.nn.Parameter(quantized, weight.requires_grad)
    vars(replacement).update(vars(weight))
    hooks = {name: getattr(weight, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    torch.utils.swap_tensors(weight, replacement)
    for name, value in hooks.items():
        if value:
            setattr(weight, name, value)


def _keeping_codes(convert: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """A module that changes its dtype changes only what its quantized weights report."""
    if not isinstance(tensor, QuantizedTensor):
        return convert(tensor)
    like = convert(torch.empty(1, 1, dtype=tensor.dtype, device=tensor.device))
    _arguments.choose(type(tensor).__name__, "the new dtype", like.dtype, DTYPES)
    if like.is_meta:
        return like.new_empty(tensor.shape)
    if like.device != tensor.device:
        return tensor._copy(like.device, like.dtype)
    if like.is_shared():
        tensor._codes._mapped(convert)
    return tensor._like(tensor._codes, tensor._quantizer, like.dtype, like.device)
