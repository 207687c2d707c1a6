"""Turns a model's own linear layer into ours in place, by giving it a class that derives from both.

The object stays, so its parameters, hooks and aliases do. So do the `isinstance` checks by which the model
initializes it, and by which adapters find it.
"""

import functools
import sys
from typing import Any, ClassVar, NamedTuple

import torch

from narrowgauge import _specs
from narrowgauge._specs.parallel import Sharding
from narrowgauge.torch import _amax_reduction, _model_init, _ranks
from narrowgauge.torch._blocks import Blocks
from narrowgauge.torch._data_parallel import layouts
from narrowgauge.torch._sharding import Parallelism
from narrowgauge.torch._tracing.handles import make_handle
from narrowgauge.torch.linear import Linear


def known_base(module: torch.nn.Module) -> type[torch.nn.Module] | None:
    """`nn.Linear` or Hugging Face's `Conv1D`, if the module is one. A model that has a `Conv1D` has imported it."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", torch.nn.Linear)
    return next((base for base in (torch.nn.Linear, conv1d) if isinstance(module, base)), None)


def features(module: Any) -> tuple[int, int]:
    """The input's and the output's, of a module that has a `known_base` or is our `Linear`."""
    return (module.in_features, module.out_features) if hasattr(module, "in_features") else (module.nx, module.nf)


def is_transposed(module: Any) -> bool:
    """Whether the weight of such a module is [in_features, out_features]."""
    return known_base(module) not in (None, torch.nn.Linear)


class _Style(NamedTuple):
    group: Any
    split: str | None  # As a `parallel_mode`.

    def __deepcopy__(self, memo: object) -> "_Style":
        return self


def _style_of(op: str, weight: Any, transposed: bool) -> _Style:
    mesh, (placement, *others) = weight.device_mesh, weight.placements
    if others or placement.is_partial():
        raise NotImplementedError(
            f"{op}: the weight has placements {weight.placements}. Split it over a mesh of one axis, with "
            "ColwiseParallel or RowwiseParallel, and leave the other axes to fully_shard."
        )
    if placement.is_replicate():
        return _Style(mesh.get_group(), None)
    split, name = ("column", "out_features") if placement.dim == int(transposed) else ("row", "in_features")
    Parallelism(size=mesh.size()).share(op, name, weight.shape[placement.dim])
    return _Style(mesh.get_group(), split)


class _Converted(Linear):
    """It keeps the conventions of `_original`: the layout of its weight, its initializer, and None for no bias."""

    _original: ClassVar[Any]
    _style: _Style | None = None
    _split: str | None = None  # The style's, where a compiler can read it.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        vars(self).update(vars(self._original(*args, **kwargs)))
        adopt(self)
        if kept := _model_init.weight_format():
            self._keep_quantized("weight", kept)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs and (name := "x" if self._transposed else "input") in kwargs:  # The original's name for it.
            args = kwargs.pop(name), *args
        if self._style is not None:
            return self._split_forward(*args, **kwargs)
        return super().forward(*args, **kwargs)

    def _split_forward(self, inp: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        from narrowgauge.torch._data_parallel import dtensors

        return dtensors.linear(self._op, self._split, inp, lambda x: Linear.forward(self, x, *args, **kwargs))

    def _read_style(self, weight: Any) -> None:
        """Notes how `parallelize_module` has split the weight, if it has."""
        style = _style_of(self._op, weight, self._transposed) if layouts.is_dtensor(weight) else None
        self._style, self._split = style, style and style.split

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name == "bias":
            self.use_bias = param is not None
        if name == "weight" and not self._is_assigning:
            self._read_style(param)
        super().register_parameter(name, param)

    def reset_parameters(self) -> None:
        if not hasattr(self._original, "reset_parameters"):
            Linear.reset_parameters(self)
        elif "weight" not in self._quantized_weights():
            self._original.reset_parameters(self)
            if kept := self._weight_formats.get("weight"):
                self._keep_quantized("weight", kept)
        else:
            # The initializer's values are preserved unrounded, and it may take several steps.
            weight = self.get_parameter("weight")
            values = self._parameters["weight"] = torch.nn.Parameter(weight.detach().dequantize())
            try:
                self._original.reset_parameters(self)
            finally:
                self._parameters["weight"] = weight
            self._set_weight("weight", values)
            self._preserve("weight", values)

    def _describe(self, blocks: Blocks, add_bias: bool = True) -> _specs.Linear:
        biases = self.bias_names if add_bias and self.bias is not None else ()
        linear = self._describe_product(blocks, 0, self.weight_names, biases)
        ranks = _ranks.ranks_of(self._style.group) if self._style and self._split else None
        if ranks is None:
            return linear
        return linear._replace(sharding=Sharding(ranks._replace(sums_products=False), str(self._split), False))

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._original,), self.__getstate__()


@functools.cache
def _converted_class(original: type) -> Any:
    members = {"_original": original, "__repr__": torch.nn.Module.__repr__, "__module__": __name__}
    return type(f"Converted{original.__name__}", (_Converted, original), members)


def _blank(original: type) -> Any:
    """Pickles name this function, since they cannot name a class that is made at run time."""
    return object.__new__(_converted_class(original))


def adopt(module: Any) -> None:
    original: type = getattr(module, "_original", type(module))
    with _model_init.quantized_model_init(enabled=False):
        ours = Linear(*features(module), bias=module.bias is not None, device="meta")
    for name, value in vars(ours).items():
        if not hasattr(module, name):
            vars(module)[name] = value
    module.__class__ = _converted_class(original)
    module._handle = make_handle(module)
    module._transposed = is_transposed(module)
    _amax_reduction.enrol(module)
