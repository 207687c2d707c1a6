"""Loads the C++ library."""

import sys
from typing import Any

import tvm_ffi

from narrowgauge._library_file import LIBRARY_FILE

# The binding raises this kind, which would otherwise arrive as a RuntimeError.
tvm_ffi.register_error("NotImplementedError", NotImplementedError)

library: Any = tvm_ffi.load_module(LIBRARY_FILE)
for _folder in filter(None, sys.path):
    library.add_package_folder(str(_folder))

plan_pass = library.planner()

# The front ends' forward plans. They depend on the device limits, so changing those empties it.
plans: dict[Any, Any] = {}

# A description of a pass is used again for as long as this stays the same.
generation = 0


def outdate_descriptions() -> None:
    global generation
    generation += 1
