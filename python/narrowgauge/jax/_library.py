"""Loads the C++ library, and registers its handlers with XLA.

It goes through ctypes, since tvm-ffi's Python package imports PyTorch wherever that is installed.
"""

import builtins
import ctypes
import importlib.metadata
import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from narrowgauge._library_file import LIBRARY_FILE

TARGET = "narrowgauge_pass"
TRITON_TARGET = "narrowgauge_triton"

_tvm_ffi = importlib.metadata.distribution("apache-tvm-ffi").locate_file("tvm_ffi/lib/libtvm_ffi.so")
ctypes.CDLL(str(_tvm_ffi), ctypes.RTLD_GLOBAL)
_library = ctypes.CDLL(str(LIBRARY_FILE))
_library.ng_xla_describe.restype = ctypes.c_char_p
for _folder in filter(None, sys.path):
    _library.ng_xla_add_package_folder(os.fsencode(_folder))

jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_library.ng_xla_run_on_cpu), "cpu")
for _name, _handler in ((TARGET, _library.ng_xla_run_on_cuda), (TRITON_TARGET, _library.ng_xla_launch_triton)):
    jax.ffi.register_ffi_target(_name, dict.fromkeys(("initialize", "execute"), jax.ffi.pycapsule(_handler)), "CUDA")


def describe(request: str, gpu: int | None) -> Any:
    """What src/bindings/xla_plans.cpp says of the plan on the GPU of that index, or on the CPU."""
    answer = json.loads(_library.ng_xla_describe(request.encode(), -1 if gpu is None else gpu))
    if "error" in answer:
        raise getattr(builtins, answer["error"])(answer["message"])
    return answer


def describe_aliases(aliases: Mapping[int, int], operands: Sequence[jax.Array]) -> np.ndarray:
    """What lets a handler keep a call's `input_output_aliases` where XLA does not."""
    rows = [(operand, result, operands[operand].dtype.itemsize) for operand, result in aliases.items()]
    return np.array(rows, np.int32).ravel()
