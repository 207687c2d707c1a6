"""Turns a model's own linear layer into ours in place, by giving it a class that derives from both.

The object stays, so its parameters, hooks and aliases do. So do the `isinstance` checks by which the model
initializes it, and by which adapters find it.
"""

import functools
import sys
from typing import Any, ClassVar

import torch

from narrowgauge import _specs
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch.linear import Linear


def known_base(module: torch.nn.Module) -> type[torch.nn.Module] | None:
    """`nn.Linear` or Hugging Face's `Conv1D`, if the module is one. A model that has a `Conv1D` has imported it."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", torch.nn.Linear)
    return next((base for base in (torch.nn.Linear, conv1d) if isinstance(module, base)), None)


def features(module: Any) -> tuple[int, int]:
    """The input's and the output's, of a module that has a `known_base` or is our `Linear`."""
    return (module.in_features, module.out_features) if hasattr(module, "in_features") else (module.nx, module.nf)


class _Converted(Linear):
    """It keeps the conventions of `_original`: the layout of its weight, its initializer, and None for no bias."""

    _original: ClassVar[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        vars(self).update(vars(self._original(*args, **kwargs)))
        adopt(self)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name == "bias":
            self.use_bias = param is not None
        super().register_parameter(name, param)

    def reset_parameters(self) -> None:
        getattr(self._original, "reset_parameters", Linear.reset_parameters)(self)
        if not self._quantized_weights():
            self._quantize_weight()

    def _quantize_weight(self) -> None:
        if self._weight_formats:
            values = self.get_parameter("weight").data
            self._set_weight("weight", values)
            self._preserve("weight", values)

    def _describe(self, blocks: Blocks, add_bias: bool = True) -> _specs.Linear:
        biases = self.bias_names if add_bias and self.bias is not None else ()
        return self._describe_product(blocks, 0, self.weight_names, biases)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._original,), self.__getstate__()


@functools.cache
def _converted_class(original: type) -> Any:
    members = {"_original": original, "__repr__": torch.nn.Module.__repr__, "__module__": __name__}
    return type(f"Converted{original.__name__}", (_Converted, original), members)


def _blank(original: type) -> Any:
    """Pickles name this function, since they cannot name a class that is made at run time."""
    return object.__new__(_converted_class(original))


def adopt(module: Any, may_quantize: bool = True) -> None:
    """Inside `quantized_model_init`, the weight is quantized too, unless `may_quantize` is False."""
    original: type = getattr(module, "_original", type(module))
    ours = Linear(*features(module), bias=module.bias is not None, device="meta")
    for name, value in vars(ours).items():
        if not hasattr(module, name):
            vars(module)[name] = value
    module.__class__ = _converted_class(original)
    module._transposed = known_base(module) is not torch.nn.Linear
    if not may_quantize:
        module._weight_formats.clear()
    module._quantize_weight()
