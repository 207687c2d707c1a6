"""The bases of quantizers and of the tensors that they make."""

import copy
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import torch

from narrowgauge import _arguments, _formats
from narrowgauge.torch._compiler import not_compiled, only_inlined
from narrowgauge.torch._module import DTYPES, Device, resolve_device
from narrowgauge.torch._plans import require_tensor
from narrowgauge.torch.tensor._encoded import Assembler, Encoded
from narrowgauge.torch.tensor.storage import QuantizedTensorStorage

__all__ = ["QuantizedTensor", "Quantizer"]


class QuantizedTensor(Encoded):
    """A tensor that is kept as codes and scales, and reports the dtype that it was quantized from.

    PyTorch's operators see its values and return plain tensors, except that `detach`, `clone` and a move to another
    device keep it quantized. An operator that changes it in place quantizes the result. Its gradient is plain, and
    its storage's attributes serve as its own. Quantizers make it.
    """

    _codes: QuantizedTensorStorage
    _quantizer: "Quantizer"

    @only_inlined
    def __new__(
        cls, codes: QuantizedTensorStorage, quantizer: "Quantizer", shape: Any, dtype: torch.dtype, device: torch.device
    ) -> Self:
        tensor: Self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor._codes, tensor._quantizer = codes, quantizer
        return tensor

    def dequantize_columnwise(self, *, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The values that a product which sums down its columns sees. They have no gradient."""
        return self._codes.dequantize_columnwise(dtype=dtype or self.dtype)

    def quantize_(self, tensor: torch.Tensor) -> Self:
        """Takes the values of `tensor`, after rounding them to its own dtype."""
        self._quantizer.update_quantized(tensor, self)
        return self

    def update_usage(self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None) -> None:
        """Adds or drops an orientation, for now and for later writes. One that is added is made from the other."""
        quantizer = self._quantizer.copy()
        quantizer.set_usage(rowwise=rowwise_usage, columnwise=columnwise_usage)
        quantizer._check_usage()
        self._codes.update_usage(quantizer.rowwise_usage, quantizer.columnwise_usage)
        self._quantizer.set_usage(rowwise=rowwise_usage, columnwise=columnwise_usage)

    # These are how master weights are made, so they give plain tensors even if the dtype is the same.
    def float(self, memory_format: Any = None) -> torch.Tensor:
        return self.dequantize(dtype=torch.float32)

    def half(self, memory_format: Any = None) -> torch.Tensor:
        return self.dequantize(dtype=torch.float16)

    def bfloat16(self, memory_format: Any = None) -> torch.Tensor:
        return self.dequantize(dtype=torch.bfloat16)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, tensor: torch.Tensor) -> None:
        new = tensor if type(tensor) is type(self) else self._quantizer.quantize(tensor.detach())
        torch._C.TensorBase.data.__set__(self, new)  # type: ignore[attr-defined]
        self._codes, self._quantizer = new._codes, new._quantizer

    def __getattr__(self, name: str) -> Any:
        attribute = name.removeprefix(INNER)
        if name != "_codes" and not name.startswith("__") and hasattr(self._codes, attribute):
            return getattr(self._codes, attribute)
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        """A tensor that kept its own copy of a storage's attribute would hide the codes that the passes read."""
        codes = vars(self).get("_codes")
        if codes is not None and name.startswith("_") and not hasattr(type(self), name) and hasattr(codes, name):
            setattr(codes, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return _formats.stamped(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_formats.unstamped(self, state))

    def _read(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or self.dtype
        return checked_values(self._codes, self._codes.dequantize(dtype=dtype), self.shape).to(dtype).contiguous()

    def _write(self, values: torch.Tensor) -> None:
        self._quantizer.update_quantized(values, self)

    def _like(self, codes: QuantizedTensorStorage, quantizer: "Quantizer", dtype: torch.dtype, device: Any) -> Self:
        """It keeps this one's attributes, since `Module.to` puts it in a parameter's place."""
        tensor = type(self)(codes, quantizer, self.shape, dtype, device)
        vars(tensor).update({name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES})
        return tensor

    def _alias(self) -> Self:
        return self._like(self._codes, self._quantizer, self.dtype, self.device)

    def _apart(self) -> tuple[list[torch.Tensor], Assembler]:
        tensors, hollow = self._codes.prepare_for_saving()
        kind, quantizer, count, form = type(self), self._quantizer, len(tensors), (self.shape, self.dtype, self.device)

        def assemble(others: Iterator[torch.Tensor]) -> torch.Tensor:
            codes = copy.copy(hollow)
            codes.restore_from_saved([next(others) for _ in range(count)])
            return kind(codes, quantizer.copy(), *form)

        return tensors, assemble

    def _copy(self, device: torch.device, dtype: torch.dtype | None = None) -> Self:
        device = torch.empty(0, device=device).device
        codes = self._codes._mapped(lambda tensor: tensor.to(device, copy=True))
        return self._like(codes, self._quantizer._on(device), dtype or self.dtype, device)

    @classmethod
    @only_inlined
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default):
            tensor, options = args[0], kwargs or {}
            same_layout = options.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
            if same_layout and options.get("dtype") in (None, tensor.dtype):
                return tensor._copy(options.get("device") or tensor.device)
        if func in _RESHAPING and _is_whole(func(torch.empty(args[0].shape, device="meta"), *args[1:]), args[0]):
            with torch.inference_mode(args[0].is_inference()):  # FSDP2 and DTensor take such views of a weight.
                return args[0]._alias()
        return super().__torch_dispatch__(func, types, args, kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        _, hollow = self._codes.prepare_for_saving()
        return [INNER + name for name in self._codes._tensors()], (type(self), hollow, self._quantizer, self.dtype)

    @classmethod
    def __metadata_guard__(cls, traced: Any, given: Any) -> bool:
        """Whether a compiled graph serves another tensor. Both arguments are contexts of `__tensor_flatten__`."""

        def layout(kind: type, hollow: QuantizedTensorStorage, quantizer: Quantizer, dtype: torch.dtype) -> Any:
            return kind, vars(hollow), quantizer._format(), dtype

        return bool(layout(*traced) == layout(*given))

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, torch.Tensor], context: Any, shape: Any, strides: Any) -> Any:
        kind, hollow, quantizer, dtype = context
        codes = copy.copy(hollow)
        vars(codes).update({name.removeprefix(INNER): tensor for name, tensor in tensors.items()})
        return kind(codes, quantizer, shape, dtype, next(iter(tensors.values())).device)


INNER = "_inner_"  # Before the name of a storage's tensor, which may be `data` or another that a tensor has.
_OWN_ATTRIBUTES = "_codes", "_quantizer", "_is_param"
_RESHAPING = torch.ops.aten.view.default, torch.ops.aten.as_strided.default


def _is_whole(view: torch.Tensor, tensor: torch.Tensor) -> bool:
    return view.shape == tensor.shape and view.is_contiguous() and view.storage_offset() == 0


class Quantizer:
    """Turns tensors into `QuantizedTensor`s. A new format is a subclass that defines `quantize_impl`.

    `rowwise` and `columnwise` say which orientations are wanted. With `internal` set, it returns bare storages.
    """

    rowwise_usage = True
    columnwise_usage = True
    internal = False
    _tensor_class: ClassVar[type[QuantizedTensor]] = QuantizedTensor

    def __init__(self, *, rowwise: bool = True, columnwise: bool = True) -> None:
        self.rowwise_usage, self.columnwise_usage = bool(rowwise), bool(columnwise)

    def quantize_impl(self, tensor: torch.Tensor) -> QuantizedTensorStorage | torch.Tensor:
        """The codes of `tensor`; or, for a format that is only simulated, its rounded values."""
        raise NotImplementedError(f"{type(self).__name__}: quantize_impl is not defined. Define it in the subclass.")

    @not_compiled
    def quantize(
        self, tensor: torch.Tensor, *, out: QuantizedTensor | None = None, dtype: torch.dtype | None = None
    ) -> Any:
        """The result reports `dtype`, by default that of `tensor`, and passes its gradient straight through."""
        if dtype is not None:
            _arguments.choose(type(self).__name__, "dtype", dtype, DTYPES if out is None else (out.dtype,))
        if out is not None:
            return self.update_quantized(tensor, out)
        self._check_input("tensor", tensor)
        if self.internal:
            return self._encode(tensor)
        return _Quantize.apply(tensor, self, dtype or tensor.dtype)  # type: ignore[no-untyped-call]

    def __call__(self, tensor: torch.Tensor) -> Any:
        return self.quantize(tensor)

    @not_compiled
    def update_quantized(self, src: torch.Tensor, dst: QuantizedTensor) -> QuantizedTensor:
        """Quantizes `src`, rounded to the dtype of `dst`, into the memory and the orientations that `dst` has."""
        op = type(self).__name__
        self._check_input("src", src)
        if not isinstance(dst, QuantizedTensor) or dst._quantizer._format() != self._format():
            raise TypeError(
                f"{op}: dst is a {type(dst).__name__} of another format. Pass one that this quantizer made."
            )
        if (src.shape, src.device) != (dst.shape, dst.device):
            raise ValueError(
                f"{op}: src has shape {list(src.shape)} on {src.device}, and dst {list(dst.shape)} on {dst.device}. "
                "Make them the same."
            )
        writer = self if self is dst._quantizer else self.copy()
        writer.set_usage(rowwise=dst._quantizer.rowwise_usage, columnwise=dst._quantizer.columnwise_usage)
        dst._codes._take(writer._encode(src.detach().to(dst.dtype)))
        # A backward pass has saved the codes, whose versions no copy inside __torch_dispatch__ changes.
        torch.autograd.graph.increment_version([dst, *dst._codes._tensors().values()])
        return dst

    def make_empty(
        self, shape: Any, *, dtype: torch.dtype = torch.float32, device: Device = None, requires_grad: bool = False
    ) -> QuantizedTensor:
        """A tensor to quantize into. It holds zeros."""
        zeros = torch.zeros(shape, dtype=dtype, device=resolve_device(device))
        tensor = self._wrap(self._encode(zeros), zeros, dtype)
        tensor.requires_grad = requires_grad
        return tensor

    def set_usage(self, *, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        if rowwise is not None:
            self.rowwise_usage = bool(rowwise)
        if columnwise is not None:
            self.columnwise_usage = bool(columnwise)

    def copy(self) -> Self:
        """One with its own usage, which shares any tensors that this one holds."""
        return copy.copy(self)

    def _format(self) -> object:
        """Equal for quantizers whose codes can take each other's place."""
        return type(self)

    def _on(self, device: torch.device) -> Self:
        moved = self.copy()
        vars(moved).update({name: t.to(device) for name, t in vars(self).items() if isinstance(t, torch.Tensor)})
        return moved

    def _check_usage(self) -> None:
        if not (self.rowwise_usage or self.columnwise_usage):
            raise ValueError(f"{type(self).__name__}: rowwise and columnwise are both False. Set one of them.")

    def _check_input(self, name: str, tensor: torch.Tensor) -> None:
        require_tensor(type(self).__name__, name, tensor)
        _arguments.choose(type(self).__name__, f"{name}'s dtype", tensor.dtype, DTYPES)

    @torch.no_grad()
    def _encode(self, tensor: torch.Tensor) -> QuantizedTensorStorage:
        self._check_usage()
        tensor = tensor._read() if isinstance(tensor, Encoded) else tensor.detach()
        return as_storage(self, self.quantize_impl(tensor))

    def _wrap(self, codes: QuantizedTensorStorage, like: torch.Tensor, dtype: torch.dtype) -> QuantizedTensor:
        quantizer = self.copy()
        quantizer.internal = False
        return self._tensor_class(codes, quantizer, like.shape, dtype, like.device)


class _Values(QuantizedTensorStorage):
    """The storage of a format that is only simulated."""

    def __init__(self, values: torch.Tensor) -> None:
        self.rounded = values.clone()  # A quantizer may return its input.

    def dequantize(self, *, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return self.rounded.to(dtype, copy=True)


def as_storage(quantizer: Quantizer, result: object) -> QuantizedTensorStorage:
    """What a subclass's `quantize` or `quantize_impl` returned."""
    if isinstance(result, torch.Tensor):
        return result._codes if isinstance(result, QuantizedTensor) else _Values(result)
    if not isinstance(result, QuantizedTensorStorage):
        raise TypeError(
            f"{type(quantizer).__name__}: quantizing returned a {type(result).__name__}. "
            "Return a QuantizedTensorStorage, or a tensor of rounded values."
        )
    return result


def checked_values(codes: QuantizedTensorStorage, values: object, shape: torch.Size) -> torch.Tensor:
    if not isinstance(values, torch.Tensor) or values.shape != shape:
        raise ValueError(
            f"{type(codes).__name__}: dequantizing returned {_arguments.show(values)}. "
            f"Return the shape that was quantized, {list(shape)}."
        )
    return values


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, quantizer: Quantizer, dtype: torch.dtype) -> QuantizedTensor:
        return quantizer._wrap(quantizer._encode(tensor), tensor, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, None, None
