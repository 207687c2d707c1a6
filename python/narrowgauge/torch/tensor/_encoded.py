"""Lets PyTorch's operators work on a tensor whose values are not in memory."""

from collections.abc import Callable, Iterator
from typing import Any, Self, cast

import torch
from torch.utils import _pytree

from narrowgauge.torch._compiler import not_compiled, only_inlined

_aten: Any = torch.ops.aten

Assembler = Callable[[Iterator[torch.Tensor]], torch.Tensor]  # It takes only what it needs.


class Encoded(torch.Tensor):
    """An operator reads all its values. One that changes it, or a view of it, writes them all back."""

    _is_encoded = True  # For the modules that this one depends on.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __init_subclass__(cls, **options: Any) -> None:
        """Megatron's checkpoints take a tensor for quantized only if its own class holds `dequantize`."""
        super().__init_subclass__(**options)
        cls.dequantize = cls.dequantize  # type: ignore[method-assign]

    def _read(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        raise NotImplementedError

    def _write(self, values: torch.Tensor) -> None:
        raise NotImplementedError

    def _alias(self) -> Self:
        raise NotImplementedError

    def _apart(self) -> tuple[list[torch.Tensor], Assembler]:
        """The plain tensors that it consists of, and what makes another like it from as many others."""
        raise NotImplementedError

    def _fp8_codes(self) -> tuple[torch.Tensor, torch.dtype, torch.Tensor] | None:
        """If it is FP8 with one scale: a byte for each element, their format, and the inverse of that scale."""
        return None

    @not_compiled
    def dequantize(self, *, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Its values, in its own dtype by default. The gradient passes straight through."""
        values: torch.Tensor = _Read.apply(self, dtype)  # type: ignore[no-untyped-call]
        return values

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError(f"{type(self).__name__}: its values are not in memory. Export its dequantize().")

    def __format__(self, format_spec: str) -> str:
        return format(self._read(), format_spec) if format_spec else repr(self)

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    @classmethod
    @only_inlined
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # In inference mode, operators such as `to` and `reshape` arrive whole.
        if torch.is_inference_mode_enabled() and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if args and isinstance(first := args[0], Encoded):
            if func.is_view:
                with torch.inference_mode(first.is_inference()):  # A view is of its base's kind.
                    if func in (_aten.detach.default, _aten.alias.default):
                        return first._alias()
                    return _views(first, lambda tensor: func(tensor, *args[1:], **kwargs))
            if torch.Tag.inplace_view in func.tags:
                raise NotImplementedError(
                    f"{type(first).__name__}: {func} would change its shape or memory. Call dequantize() first."
                )
        return _run_on_values(func, args, kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.shape if self.is_meta else self._read()})"


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Encoded, dtype: torch.dtype | None) -> torch.Tensor:
        return tensor._read(dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, None


def _run_on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    encoded = {id(leaf): leaf for leaf in _pytree.tree_leaves(given) if isinstance(leaf, Encoded)}
    values = {key: tensor._read() for key, tensor in encoded.items()}
    args, kwargs = _pytree.tree_map_only(Encoded, lambda tensor: values[id(tensor)], (args, kwargs))
    results = func(*args, **kwargs)

    outputs = [given.get(each.name) for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
    written = {id(values[id(leaf)]): leaf for leaf in _pytree.tree_leaves(outputs) if isinstance(leaf, Encoded)}
    for tensor in written.values():
        tensor._write(values[id(tensor)])
    return _pytree.tree_map_only(torch.Tensor, lambda result: written.get(id(result), result), results)


class _View(Encoded):
    """The part of `_whole` that `_take` picks from a plain tensor."""

    _whole: Encoded
    _take: Callable[[torch.Tensor], torch.Tensor]

    def __new__(cls, whole: Encoded, take: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        like = take(_blank(whole))
        view: Self = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=whole.device
        )
        view._whole, view._take = whole, take
        return view

    def _read(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._take(self._whole._read()).to(dtype or self.dtype)

    def _write(self, values: torch.Tensor) -> None:
        whole = self._whole._read()
        self._take(whole).copy_(values)
        self._whole._write(whole)

    def _alias(self) -> Self:
        return type(self)(self._whole, self._take)

    def _apart(self) -> tuple[list[torch.Tensor], Assembler]:
        (tensors, assemble), take = self._whole._apart(), self._take
        return tensors, lambda others: _View(cast(Encoded, assemble(others)), take)

    def _fp8_codes(self) -> tuple[torch.Tensor, torch.dtype, torch.Tensor] | None:
        whole = self._whole._fp8_codes() if self.dtype == self._whole.dtype else None
        return None if whole is None or self.is_neg() else (self._take(whole[0]), *whole[1:])


def _blank(tensor: Encoded) -> torch.Tensor:
    """A meta tensor with the layout of what `_read` returns."""
    if isinstance(tensor, _View):
        return tensor._take(_blank(tensor._whole))
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _views(whole: Encoded, take: Callable[[torch.Tensor], Any]) -> Any:
    def part(index: int) -> Callable[[torch.Tensor], Any]:
        return lambda tensor: take(tensor)[index]

    taken = take(_blank(whole))
    if isinstance(taken, torch.Tensor):
        return _View(whole, take)
    return [_View(whole, part(index)) for index in range(len(taken))]
