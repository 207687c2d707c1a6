"""The base classes of fusible operations."""

from narrowgauge.compat._missing import missing
from narrowgauge.torch import ops
from narrowgauge.torch.ops import FusedOperation, FusibleOperation, OperationContext

from .._extra_state import ExtraState

__all__ = ["BasicOperation", "FusedOperation", "FusibleOperation", "OperationContext"]
__getattr__ = missing(__name__)


class BasicOperation(ExtraState, ops.BasicOperation):
    __doc__ = ops.BasicOperation.__doc__
