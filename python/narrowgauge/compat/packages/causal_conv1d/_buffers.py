"""Results that the caller has allocated."""

import torch


def fill(op: str, name: str, buffer: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """An alias of `buffer` that holds `result` and passes on its gradient. `buffer` itself joins no graph."""
    if (buffer.shape, buffer.dtype, buffer.device) != (result.shape, result.dtype, result.device):
        raise ValueError(
            f"{op}: {name} is {buffer.dtype} {list(buffer.shape)} on {buffer.device}. "
            f"Pass {result.dtype} {list(result.shape)} on {result.device}, or None."
        )
    return buffer.detach().copy_(result)
