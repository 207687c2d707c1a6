"""Counts what a rank hands to torch.distributed's collectives."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The argument that holds what a rank gives, where that is not the first.
_GIVEN_SECOND = "allgather", "_allgather", "reduce_scatter", "_reduce_scatter", "alltoall"
_SILENT = "recv", "wait", "barrier", "monitored_barrier", "_wrap", "irecv"


class Message(NamedTuple):
    op: str
    dtype: torch.dtype
    bytes: int


class Traffic(TorchDispatchMode):
    """Inside it, `messages` gets each collective or send, with the size of this rank's input."""

    def __init__(self):
        super().__init__()
        self.messages = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if any(kind is not torch.Tensor and kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back as collectives on plain tensors.
        space, op = function._schema.name.split("::")
        if space in ("c10d", "_c10d_functional") and not op.startswith(_SILENT):
            given = tree_leaves(arguments[space == "c10d" and op.startswith(_GIVEN_SECOND)])
            self.messages.append(Message(op.strip("_"), given[0].dtype, sum(tensor.nbytes for tensor in given)))
        return function(*arguments, **(keywords or {}))

    @property
    def bytes(self):
        return sum(message.bytes for message in self.messages)
