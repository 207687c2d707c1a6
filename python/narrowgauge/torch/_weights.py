"""A module's weights, which `quantized_model_init` has it keep as quantized tensors."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

from narrowgauge import _arguments
from narrowgauge.torch import _model_init
from narrowgauge.torch._module import DTYPES, Device, Initializer, Module
from narrowgauge.torch.tensor import Float8Quantizer, Float8Tensor, QuantizedTensor


class _InitialValue:
    def __init__(self, values: torch.Tensor) -> None:
        self._values: torch.Tensor | None = values.detach().to("cpu", copy=True)

    def get(self) -> torch.Tensor | None:
        return self._values

    def clear(self) -> None:
        self._values = None


class WeightsModule(Module):
    """A weight that is on the meta device is quantized when it is given values, by a reset or by loading."""

    _transposed: bool = False  # Its weight is [in_features, out_features].

    def __init__(self, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__(device, dtype)
        self._weight_formats: dict[str, _model_init.WeightFormat] = {}  # Of the weights that are kept quantized.
        self._weight_products: dict[str, int] = {}

    def _add_weight(self, name: str, shape: tuple[int, int], initializer: Initializer | None, product: int = 0) -> None:
        self._weight_products[name] = product
        if weight_format := _model_init.weight_format():
            self._weight_formats[name] = weight_format
        self._add_parameter(name, shape, initializer)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if not self._is_renewing and self._parameters.get(name, param) is not param:
            self._weight_formats.pop(name, None)  # A caller's parameter, which may be tied, stays as it is given.
        super().register_parameter(name, param)

    @torch.no_grad()
    def _initialize(self, name: str) -> None:
        weight = getattr(self, name)
        # An initializer may take several steps, which must not each be rounded.
        values = weight.dequantize() if isinstance(weight, QuantizedTensor) else weight
        self._initializers[name](values)
        self._set_weight(name, values)
        self._preserve(name, values)

    @torch.no_grad()
    def _set_weight(self, name: str, values: torch.Tensor, scale: torch.Tensor | None = None) -> None:
        """Quantizes `values` into the weight, if it is kept so. `scale` overrules per-tensor scaling's own."""
        weight, kept = self._parameters.get(name), self._weight_formats.get(name)
        if weight is None or weight.is_meta or not (kept or isinstance(weight, QuantizedTensor)):
            return
        values = values.detach().to(weight.device, weight.dtype)
        if kept and not isinstance(weight, QuantizedTensor):
            kept.quantizer.set_usage(rowwise=not self._transposed, columnwise=self._transposed)
            _become(weight, kept.quantizer.quantize(values))
        elif scale is None:
            weight.copy_(values)
        if scale is not None and isinstance(weight, Float8Tensor):
            scale = scale.to(weight.device, torch.float32)
            Float8Quantizer(scale, torch.zeros_like(scale), weight._fp8_dtype).update_quantized(values, weight)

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
        products = list(self._weight_products.values())
        whole = {name for name, product in self._weight_products.items() if products.count(product) == 1}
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
            self._set_weight(name, values)
            initial_value = getattr(weight, "get_high_precision_init_val", None)
            if initial_value is None or initial_value() is not None:  # Unless it has been cleared.
                self._preserve(name, values)
            if "scale_fwd" in state and name in self._whole_float8_weights():
                scale, history = (state[key][..., self._weight_slot(name)] for key in ("scale_fwd", "amax_history_fwd"))
                if scale != 1 or history[1:].any():  # Otherwise it has never been set.
                    self._set_weight(name, values, scale)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for name, weight in self._quantized_weights().items():
                destination[prefix + name] = weight.detach().dequantize()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        result: Self = super()._apply(functools.partial(_keeping_codes, fn), recurse)  # type: ignore[no-untyped-call]
        return result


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
