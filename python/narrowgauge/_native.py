"""Loads the C++ library."""

import sys
from pathlib import Path
from typing import Any

import tvm_ffi

_PATH = Path(__file__).with_name("lib") / "libnarrowgauge_python.so"
if not _PATH.exists():
    raise ImportError(f"narrowgauge's native library, {_PATH}, is not built. Run `make build` or `pip install .`.")

# The binding raises this kind, which would otherwise arrive as a RuntimeError.
tvm_ffi.register_error("NotImplementedError", NotImplementedError)

library: Any = tvm_ffi.load_module(_PATH)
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
