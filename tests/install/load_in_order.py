"""Takes the steps that its arguments name in that order, and checks that each front end then works, and that
narrowgauge and PyTorch call the same CUDA libraries. It prints the paths of those as JSON.

A step is a module to import, or `cuda`: narrowgauge opens its CUDA libraries, even before it has met a framework.
"""

import ctypes
import importlib
import json
import sys
from pathlib import Path

FUNCTIONS = {"NVRTC": "nvrtcVersion", "cuBLASLt": "cublasLtGetVersion", "cuDNN": "cudnnGetVersion"}


def open_cuda_libraries():
    hides_torch = "torch" not in sys.modules  # From tvm-ffi, which would import it.
    if hides_torch:
        sys.modules["torch"] = None
    from narrowgauge import _native

    if hides_torch:
        del sys.modules["torch"]
    return {name: _native.library.library_info(name)["path"] for name in FUNCTIONS}


def address(library, function):
    """As that library and those that it needs resolve it, or None."""
    return ctypes.cast(getattr(ctypes.CDLL(str(library)), function, None), ctypes.c_void_p).value


def sum_of_product(front_end):
    """Of a 4x32 matrix of ones and a 32x16 one."""
    ng, framework = sys.modules[front_end], sys.modules[front_end.partition(".")[2]]
    if framework.__name__ == "jax":
        return float(
            importlib.import_module("narrowgauge.jax.dense")
            .dense(framework.numpy.ones((4, 32)), framework.numpy.ones((32, 16)))
            .sum()
        )
    if framework.__name__ == "paddle":
        layer = ng.Linear(32, 16, bias_attr=False)
        layer.weight.set_value(framework.ones_like(layer.weight))
        return float(layer(framework.ones([4, 32])).sum())
    layer = ng.Linear(32, 16, bias=False, init_method=framework.nn.init.ones_)
    return layer(framework.ones(4, 32, device=layer.weight.device)).sum().item()


def main(steps):
    for step in steps:
        open_cuda_libraries() if step == "cuda" else importlib.import_module(step)
    for step in steps:
        if step.startswith("narrowgauge."):
            assert sum_of_product(step) == 4 * 32 * 16, step
    paths = open_cuda_libraries()
    for library in Path(importlib.import_module("torch").__file__).parent.glob("lib/libtorch_cuda.so"):
        for name, function in FUNCTIONS.items():
            assert address(library, function) in (None, address(paths[name], function)), f"PyTorch has another {name}"
    print(json.dumps(paths))


if __name__ == "__main__":
    main(sys.argv[1:])
