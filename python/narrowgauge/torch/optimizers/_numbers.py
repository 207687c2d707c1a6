"""Carries a step's numbers to the device."""

from collections.abc import Sequence

import torch

from narrowgauge._specs.optimizer import StepNumbers


def _is_captured(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def for_one_call(op: str, numbers: StepNumbers, device: torch.device) -> torch.Tensor:
    """A CUDA graph keeps these as they are, as it does any other argument."""
    holder = DeviceNumbers(1, device)
    if _is_captured(holder.tensor):
        for element, number in zip(holder.tensor[0], numbers, strict=True):
            element.fill_(number)
    else:
        holder.set(op, [numbers])
    return holder.tensor


class DeviceNumbers:
    """A row of FP64 for each group. Its address stays, so a CUDA graph of the step reads the latest."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.tensor = torch.empty((rows, len(StepNumbers._fields)), dtype=torch.float64, device=device)
        self._rows: Sequence[StepNumbers] = ()

    def set(self, op: str, rows: Sequence[StepNumbers]) -> None:
        if rows == self._rows:
            return
        if _is_captured(self.tensor):
            raise RuntimeError(
                f"{op}: a CUDA graph is being captured, and would freeze a step count or an option that has changed. "
                "Pass capturable=True to FusedAdam, keep lr in a tensor, and take one step before the capture."
            )
        # The driver takes so few bytes into its queue at once, and does not wait for the device.
        self.tensor.copy_(torch.tensor(rows, dtype=torch.float64, device="cpu"), non_blocking=True)
        self._rows = rows
