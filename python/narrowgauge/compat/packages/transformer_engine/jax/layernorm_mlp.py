"""A norm and an MLP."""

import functools
import inspect
from typing import Any

import jax

from narrowgauge import _arguments
from narrowgauge.compat._missing import missing
from narrowgauge.jax import layernorm_mlp as _native

from .cpp_extensions.gemm import CollectiveOp, forward_of

__all__ = ["layernorm_mlp"]
__getattr__ = missing(__name__)

_SIGNATURE = inspect.signature(_native.layernorm_mlp)


@functools.wraps(_native.layernorm_mlp)
def layernorm_mlp(*args: Any, **kwargs: Any) -> jax.Array:
    # Under sequence parallelism the pass has the one pair of collectives that an MLP can ask for.
    op, name = "layernorm_mlp", "collective_op_sets"
    given = _SIGNATURE.bind(*args, **kwargs).arguments
    if (sets := given.pop(name, None)) is not None:
        if not isinstance(sets, tuple | list) or len(sets) != 2:
            raise ValueError(f"{op}: {name} is {sets!r}. Pass a pair, with one for each product.")
        for index, usual in enumerate((CollectiveOp.ALL_GATHER, CollectiveOp.REDUCE_SCATTER)):
            own = f"{name}[{index}]"
            _arguments.choose(op, own, forward_of(op, own, sets[index]), (CollectiveOp.NONE, usual))
    return _native.layernorm_mlp(**given)
