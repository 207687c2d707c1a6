"""Which way a recipe's products run on a device."""

import functools
import logging
from typing import NamedTuple

from narrowgauge import _native, _specs

_FORMATS = {"block": "Block-scaled FP8", "mxfp8": "MXFP8", "nvfp4": "NVFP4"}
# In the order of TensorCores, in src/ops/gemm/tensor_cores.h.
_CORES = "", "FP8", "FP8", "MXFP8", "FP4"


class Path(NamedTuple):
    format: str
    native: bool
    text: str


def find(recipe: _specs.Recipe, gpu: int | None) -> Path:
    """On the GPU of that index, or on the CPU."""
    quantizers = recipe.input, recipe.weight, recipe.grad_output
    # One operand with scales of any value takes its products off the paths for powers of two.
    quantizer = recipe.input._replace(power_of_two=all(each.power_of_two for each in quantizers))
    return _find(quantizer, gpu, None if gpu is None else _native.library.device_info(gpu)["capability"])


def log(recipe: _specs.Recipe, gpu: int | None, device: str) -> None:
    """Says once how a recipe's products run on a device."""
    path = find(recipe, gpu)
    _log(f"{path.format} on {device}: {path.text}")


@functools.cache
def _log(line: str) -> None:
    logging.getLogger("narrowgauge").info(line)


@functools.cache
def _find(quantizer: _specs.Quantizer, gpu: int | None, capability: int | None) -> Path:
    """`capability` is part of the key, since `limit_device` changes it."""
    name = _FORMATS.get(quantizer.scaling, "FP8")
    if gpu is None:
        return Path(name, False, "emulated: the same bits, multiplied in FP32 by OpenBLAS")
    cores = _native.library.tensor_cores(gpu, _specs.as_fields(quantizer))
    if cores["kind"] and not cores["fault"]:
        return Path(name, True, f"native, on {_CORES[cores['kind']]} tensor cores")
    where = "in FP32" if quantizer.scaling == "block" and not quantizer.power_of_two else "on 16-bit tensor cores"
    text = f"emulated: the same bits, multiplied {where} through cuBLASLt"
    return Path(name, False, f"{text}, since {cores['fault'].rstrip('.')}" if cores["fault"] else text)
