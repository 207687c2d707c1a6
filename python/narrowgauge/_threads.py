"""Keeps a CUDA graph capture apart from other threads' device-wide synchronisation, which it would make fail."""

import operator
import sys
from collections.abc import Callable, Sequence
from itertools import chain, starmap
from typing import Any


def unless_synchronizing(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """`function(*arguments)`, or False if some thread is inside a function named `synchronize`.

    `function` must be native, and hold the interpreter's lock. The look at the threads and the call are lazy
    iterators that one `next` drives, so no bytecode runs between them, and no thread can start synchronising.
    """
    frames = chain.from_iterable(map(dict.values, map(operator.call, [sys._current_frames])))
    # A frame's repr ends with its function's name. Reading `f_code` would run audit hooks, which are bytecode.
    synchronizing = filter(operator.methodcaller("endswith", " code synchronize>"), map(repr, frames))
    return next(chain(map(operator.not_, synchronizing), starmap(function, [arguments])))
