"""The quantizers of the recipes. They run the kernels that the layers do, and so give the same bits."""

import functools
import math
from typing import Any, ClassVar, Self

import torch

from narrowgauge import _arguments, _specs
from narrowgauge._specs.tensor import StorePass
from narrowgauge.torch import _ranks
from narrowgauge.torch._call import add_random_state
from narrowgauge.torch._module import Device
from narrowgauge.torch._plans import Description
from narrowgauge.torch.tensor import formats
from narrowgauge.torch.tensor.quantized_tensor import Quantizer

__all__ = [
    "Float8BlockQuantizer",
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "MXFP8Quantizer",
    "NVFP4Quantizer",
]


@functools.cache
def _hadamard_signs(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(_specs.HADAMARD_SIGNS, dtype=dtype, device=device)


def _check_number(op: str, name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor) or value.numel() != 1 or value.dtype != torch.float32:
        raise ValueError(f"{op}: {name} is {_arguments.show(value)}. Pass a tensor of one float32.")


class NativeQuantizer(Quantizer):
    """One whose work is a native pass. `dtype` is that of its codes."""

    _storage_class: ClassVar[type[formats.NativeStorage]]
    _dtypes: ClassVar[tuple[str, tuple[torch.dtype, ...]]] = "fp8_dtype", (torch.float8_e4m3fn, torch.float8_e5m2)
    with_amax_reduction = False
    amax_reduction_group: Any = None

    def __init__(self, dtype: torch.dtype, rowwise: bool, columnwise: bool) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        _arguments.choose(type(self).__name__, self._dtypes[0], dtype, self._dtypes[1])
        self.dtype = dtype

    def _reduce_amax(self, enabled: bool, group: Any) -> None:
        """Has quantizing take the largest amax of the group's ranks, by default all, which must each call it."""
        _ranks.check_group(type(self).__name__, "amax_reduction_group", group)
        self.with_amax_reduction, self.amax_reduction_group = bool(enabled), group

    def _spec(self) -> _specs.Quantizer:
        raise NotImplementedError

    def _state(self, device: torch.device) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Delayed scaling's: the scale that it reads, and the amax that it raises."""
        return None, None

    def _is_stateless(self) -> bool:
        """Whether `_spec` says all that it does, so that a layer's own kernels can do its work."""
        return not self.with_amax_reduction and self._spec().random_signs

    def _format(self) -> object:
        return self._spec()

    def quantize_impl(self, tensor: torch.Tensor) -> formats.NativeStorage:
        return self._store(tensor, self._spec(), *self._state(tensor.device))

    def _store(
        self, tensor: torch.Tensor, spec: _specs.Quantizer, scale: torch.Tensor | None, amax: torch.Tensor | None
    ) -> formats.NativeStorage:
        """It reads `scale` and writes `amax`."""
        description = Description(type(self).__name__)
        x = description.add("tensor", tensor)
        state = description.add_optional("scale", scale), description.add_optional("amax", amax)
        noise = add_random_state(description, tensor.device) if spec.stochastic else None
        usages = self.rowwise_usage, self.columnwise_usage
        ranks = None
        if self.with_amax_reduction and scale is None:
            group = _ranks.group_or_world(description.op, "amax_reduction_group", self.amax_reduction_group)
            ranks = _ranks.ranks_of(group)
        signs = (
            None if spec.random_signs else description.add("the signs", _hadamard_signs(tensor.dtype, tensor.device))
        )
        results = formats.run(description, StorePass(x, spec, state[0], state[1], noise, *usages, ranks, signs))
        storage = self._storage_class(self._spec(), tensor.shape)
        storage._fill([way for way, usage in zip(formats.WAYS, usages, strict=True) if usage], iter(results))
        return storage


class _PerTensorQuantizer(NativeQuantizer):
    _tensor_class = formats.Float8Tensor
    _storage_class = formats.Float8TensorStorage

    def _format(self) -> object:
        return self.dtype


class Float8Quantizer(_PerTensorQuantizer):
    """Multiplies by `scale`, and raises `amax` to the tensor's. Each is one FP32 number on the tensor's device."""

    def __init__(
        self,
        scale: torch.Tensor,
        amax: torch.Tensor,
        fp8_dtype: torch.dtype,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
    ) -> None:
        super().__init__(fp8_dtype, rowwise, columnwise)
        for name, value in (("scale", scale), ("amax", amax)):
            _check_number("Float8Quantizer", name, value)
        readable = not (scale.is_meta or (scale.is_cuda and torch.cuda.is_current_stream_capturing()))
        if readable and not 0 < scale.item() < math.inf:
            raise ValueError(f"Float8Quantizer: scale is {scale.item()}. Pass one that is positive and finite.")
        self.scale, self.amax = scale, amax

    @classmethod
    def _of_state(cls, scale: torch.Tensor, amax: torch.Tensor, dtype: torch.dtype) -> Self:
        """A rowwise one, made without reading `scale`, for which the host would wait."""
        quantizer = cls.__new__(cls)
        NativeQuantizer.__init__(quantizer, dtype, True, False)
        quantizer.scale, quantizer.amax = scale, amax
        return quantizer

    def _spec(self) -> _specs.Quantizer:
        return _specs.Quantizer("delayed", formats.dtype_name(self.dtype))

    def _state(self, device: torch.device) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        return self.scale, self.amax


class Float8CurrentScalingQuantizer(_PerTensorQuantizer):
    """Takes its scale from each tensor's own amax. Unless it is given a tensor, it serves any `device`.

    `scale` and `amax`, each one FP32 number, are written by every call. `use_existing_amax` reads `amax` instead.
    """

    scale: torch.Tensor | None = None
    amax: torch.Tensor | None = None
    use_existing_amax = False

    def __init__(
        self,
        fp8_dtype: torch.dtype,
        device: Device = None,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        use_existing_amax: bool = False,
        with_amax_reduction: bool = False,
        amax_reduction_group: Any = None,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
        scale: torch.Tensor | None = None,
        amax: torch.Tensor | None = None,
    ) -> None:
        super().__init__(fp8_dtype, rowwise, columnwise)
        op = type(self).__name__
        self._reduce_amax(with_amax_reduction, amax_reduction_group)
        for name, value in (("scale", scale), ("amax", amax)):
            if value is not None:
                _check_number(op, name, value)
        self.scale, self.amax, self.use_existing_amax = scale, amax, bool(use_existing_amax)
        self.force_pow_2_scales = force_pow_2_scales
        self.amax_epsilon = _arguments.number(op, "amax_epsilon", amax_epsilon, least=0)

    def _spec(self) -> _specs.Quantizer:
        name = formats.dtype_name(self.dtype)
        return _specs.Quantizer("current", name, bool(self.force_pow_2_scales), float(self.amax_epsilon))

    def _is_stateless(self) -> bool:
        return super()._is_stateless() and self.scale is None and self.amax is None and not self.use_existing_amax

    def quantize_impl(self, tensor: torch.Tensor) -> formats.NativeStorage:
        if not self.use_existing_amax:
            storage: Any = self._store(tensor, self._spec(), None, self.amax)
        elif self.amax is None:
            raise ValueError(f"{type(self).__name__}: use_existing_amax is True, but amax is None. Pass or set it.")
        else:  # A tensor that holds only the amax gets the scale that is wanted.
            scale = self._store(self.amax.view(1), self._spec(), None, None)._scale
            storage = self._store(tensor, _specs.Quantizer("delayed", self._spec().format), scale, None)
        if self.scale is not None:
            self.scale.copy_(storage._scale.view_as(self.scale))
        return storage  # type: ignore[no-any-return]


class Float8BlockQuantizer(NativeQuantizer):
    """An FP32 scale for each 1x128 if `block_scaling_dim` is 1, and for each 128x128 if it is 2."""

    _tensor_class = formats.Float8BlockwiseQTensor
    _storage_class = formats.Float8BlockwiseQTensorStorage

    def __init__(
        self,
        fp8_dtype: torch.dtype,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        amax_epsilon: float = 0.0,
        force_pow_2_scales: bool = True,
        block_scaling_dim: int = 2,
    ) -> None:
        super().__init__(fp8_dtype, rowwise, columnwise)
        op = type(self).__name__
        _arguments.choose(op, "block_scaling_dim", block_scaling_dim, (1, 2))
        self.block_scaling_dim = block_scaling_dim
        self.force_pow_2_scales = force_pow_2_scales
        self.amax_epsilon = _arguments.number(op, "amax_epsilon", amax_epsilon, least=0)

    def _spec(self) -> _specs.Quantizer:
        name, square = formats.dtype_name(self.dtype), self.block_scaling_dim == 2
        return _specs.Quantizer("block", name, bool(self.force_pow_2_scales), float(self.amax_epsilon), square)


class MXFP8Quantizer(NativeQuantizer):
    """A power of two for each 32 elements."""

    _tensor_class = formats.MXFP8Tensor
    _storage_class = formats.MXFP8TensorStorage

    def __init__(self, fp8_dtype: torch.dtype, *, rowwise: bool = True, columnwise: bool = True) -> None:
        super().__init__(fp8_dtype, rowwise, columnwise)

    def _spec(self) -> _specs.Quantizer:
        return _specs.Quantizer("mxfp8", formats.dtype_name(self.dtype))


class NVFP4Quantizer(NativeQuantizer):
    """Four bits an element, in blocks of 1x16, or of 16x16 `with_2d_quantization`.

    `with_rht` puts the columnwise codes through the random Hadamard transform. It needs `with_post_rht_amax`, which
    measures them after it. Without `with_random_sign_mask` the transform is Hadamard's alone, in two more launches.
    """

    _tensor_class = formats.NVFP4Tensor
    _storage_class = formats.NVFP4TensorStorage
    _dtypes = "fp4_dtype", (torch.float4_e2m1fn_x2,)

    def __init__(
        self,
        fp4_dtype: torch.dtype = torch.float4_e2m1fn_x2,
        rowwise: bool = True,
        columnwise: bool = True,
        with_amax_reduction: bool = False,
        amax_reduction_group: Any = None,
        with_rht: bool = False,
        with_post_rht_amax: bool = False,
        with_2d_quantization: bool = False,
        stochastic_rounding: bool = False,
        with_random_sign_mask: bool = True,
    ) -> None:
        super().__init__(fp4_dtype, rowwise, columnwise)
        op = type(self).__name__
        self._reduce_amax(with_amax_reduction, amax_reduction_group)
        if with_rht:
            _arguments.only(op, "with_post_rht_amax", with_post_rht_amax, True)
        self.with_rht = with_rht
        self.with_random_sign_mask = with_random_sign_mask
        self.with_2d_quantization = with_2d_quantization
        self.stochastic_rounding = stochastic_rounding
        self._spec()

    def _spec(self) -> _specs.Quantizer:
        if self.with_rht and self.with_2d_quantization:
            raise ValueError(
                f"{type(self).__name__}: with_rht and with_2d_quantization are both True, but the orientations of a "
                "transformed tensor cannot share scales. Turn one off."
            )
        flags = self.with_2d_quantization, self.with_rht, self.stochastic_rounding
        square, hadamard, stochastic = map(bool, flags)
        spec = _specs.Quantizer("nvfp4", "float4_e2m1fn", square=square, hadamard=hadamard, stochastic=stochastic)
        return spec._replace(random_signs=bool(self.with_random_sign_mask) or not hadamard)


def from_spec(spec: _specs.Quantizer) -> NativeQuantizer:
    """The quantizer of a weight that is kept in the format of `spec`.

    Delayed scaling gets current scaling. A weight is at hand when it is written, and an earlier scale would clip it.
    """
    if spec.scaling == "nvfp4":
        return NVFP4Quantizer(with_2d_quantization=spec.square, stochastic_rounding=spec.stochastic)
    dtype = getattr(torch, spec.format)
    if spec.scaling == "mxfp8":
        return MXFP8Quantizer(dtype)
    rule: dict[str, Any] = {"force_pow_2_scales": spec.power_of_two, "amax_epsilon": spec.amax_epsilon}
    if spec.scaling == "block":
        return Float8BlockQuantizer(dtype, block_scaling_dim=2 if spec.square else 1, **rule)
    return Float8CurrentScalingQuantizer(dtype, **rule)
