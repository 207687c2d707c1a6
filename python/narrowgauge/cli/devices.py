"""The device that a subcommand runs on."""

import contextlib
import os
import re
from collections.abc import Iterator

import torch

from narrowgauge.cli.errors import OutOfMemoryError, UserError


def choose(name: str | None, local_rank: int = 0) -> torch.device:
    """Unless `name` has an index, a machine's ranks take its GPUs in turn."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if not match:
        raise UserError(f"--device {name!r} is not a device. Use cpu, cuda or cuda:N.")
    if not torch.cuda.is_available():
        raise UserError(f"--device {name}: PyTorch sees no GPU. Use --device cpu, or run `narrowgauge doctor`.")
    count = torch.cuda.device_count()
    index = int(match.group(1) or local_rank % count)
    if index >= count:
        raise UserError(f"--device {name}: the last GPU that PyTorch sees is cuda:{count - 1}.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def memory_of(device: torch.device) -> int:
    """All of it, in bytes."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@contextlib.contextmanager
def memory_errors(device: torch.device, remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"out of memory on {device}. {remedy}") from None
