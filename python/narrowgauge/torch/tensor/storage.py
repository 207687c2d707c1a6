"""What a quantizer makes, apart from any tensor that stands for it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

__all__ = ["QuantizedTensorStorage", "prepare_for_saving", "restore_from_saved"]


class QuantizedTensorStorage:
    """A matrix's codes and scales. A subclass keeps them as tensor attributes, and defines `dequantize`.

    A product that sums along the matrix's rows reads it *rowwise*, and one that sums down its columns *columnwise*.
    A format whose blocks have a direction quantizes it once for each.
    """

    def dequantize(self, *, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values that the codes stand for, in the shape that was quantized."""
        raise NotImplementedError(f"{type(self).__name__}: dequantize is not defined. Define it in the subclass.")

    def dequantize_columnwise(self, *, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The same for the columnwise codes: not transposed, and with any rotation undone."""
        return self.dequantize(dtype=dtype)

    def update_usage(self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None) -> None:
        """Adds or drops an orientation's codes."""
        raise NotImplementedError(f"{type(self).__name__}: update_usage is not defined. Define it in the subclass.")

    def prepare_for_saving(self) -> tuple[list[torch.Tensor], Self]:
        """Its tensors, for `save_for_backward`, and a copy that lacks them until `restore_from_saved`."""
        tensors, hollow = self._tensors(), copy.copy(self)
        vars(hollow).update(dict.fromkeys(tensors), _saved_names=list(tensors))
        return list(tensors.values()), hollow

    def restore_from_saved(self, tensors: Sequence[Any]) -> list[Any]:
        """Takes its own from the front of `tensors`, and returns the others."""
        names = vars(self)["_saved_names"]
        vars(self).update(zip(names, tensors[: len(names)], strict=True))
        return list(tensors[len(names) :])

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}

    def _mapped(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        result = copy.copy(self)
        vars(result).update({name: function(tensor) for name, tensor in self._tensors().items()})
        return result

    def _take(self, other: Self) -> None:
        """Takes the contents of `other`, in place where it can: others may hold, or own, this memory."""
        ours = self._tensors()
        for name, value in vars(other).items():
            if name in ours and isinstance(value, torch.Tensor) and ours[name].shape == value.shape:
                ours[name].copy_(value)
            else:
                vars(self)[name] = value


def prepare_for_saving(*items: Any) -> tuple[list[torch.Tensor | None], list[QuantizedTensorStorage | None]]:
    """Splits tensors, storages and Nones into tensors for `save_for_backward`, and objects to keep on `ctx`."""
    tensors: list[torch.Tensor | None] = []
    objects = []
    for item in items:
        own, hollow = item.prepare_for_saving() if isinstance(item, QuantizedTensorStorage) else ([item], None)
        tensors += own
        objects.append(hollow)
    return tensors, objects


def restore_from_saved(
    tensors: Sequence[QuantizedTensorStorage | None],
    saved_tensors: Sequence[torch.Tensor | None],
    return_saved_tensors: bool = False,
) -> Any:
    """The items of `prepare_for_saving`, from its objects and its tensors; and those left over, if asked for."""
    items: list[Any] = []
    rest = list(saved_tensors)
    for hollow in tensors:
        if hollow is None:
            items.append(rest.pop(0))
        else:
            items.append(storage := copy.copy(hollow))
            rest = storage.restore_from_saved(rest)
    return (items, rest) if return_saved_tensors else items
