"""Takes the steps that its arguments name in that order, and checks that the process then works with one copy of each
shared library. It prints their paths as JSON.

A step is a module to import, or `cuda`: narrowgauge opens its CUDA libraries, even before it has met a framework.
"""

import importlib
import json
import re
import sys
from pathlib import Path

SHARED = r"/\S*/(lib(?:nvrtc|cublasLt|cudnn|narrowgauge|tvm_ffi))\.so\S*"


def open_cuda_libraries():
    hides_torch = "torch" not in sys.modules  # From tvm-ffi, which would import it.
    if hides_torch:
        sys.modules["torch"] = None
    from narrowgauge import _native

    if hides_torch:
        del sys.modules["torch"]
    for name in ("NVRTC", "cuBLASLt", "cuDNN"):
        _native.library.library_info(name)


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
    paths = {}
    for match in re.finditer(SHARED, Path("/proc/self/maps").read_text()):
        assert paths.setdefault(match[1], match[0]) == match[0], f"{match[0]} is loaded beside {paths[match[1]]}"
    print(json.dumps(paths))


if __name__ == "__main__":
    main(sys.argv[1:])
