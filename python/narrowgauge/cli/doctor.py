"""Show the devices and libraries that narrowgauge finds, and what to do about any that are missing."""

import argparse
import contextlib
import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import narrowgauge
from narrowgauge.cli.recipes import RECIPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if something that a device needs is missing or too old."


def run(args: argparse.Namespace) -> int:
    _show("narrowgauge", f"{narrowgauge.__version__}, on Python {platform.python_version()}")
    torch = _report_torch()
    for label, package in (("JAX", "jax"), ("Paddle", "paddlepaddle"), ("Paddle", "paddlepaddle-gpu")):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            _show(label, importlib.metadata.version(package))
    try:
        from narrowgauge import _native
    except ImportError as error:
        _show("Library", f"UNUSABLE. {error}")
        return 1
    library = _native.library

    print(f"\nCPU, {library.thread_count()} threads")
    healthy = _report_library(library, "OpenBLAS")
    _report_recipes("widened to FP32 and multiplied by OpenBLAS", None)

    try:
        gpus = library.device_count()
    except RuntimeError as error:
        print(f"\nNo GPU. {error}")
        return int(not healthy)
    print("\nCUDA")
    for name in ("CUDA driver", "NVRTC", "cuBLASLt"):
        healthy &= _report_library(library, name)
    _report_library(library, "cuDNN")  # Without it, attention is only slower.
    _report_cache(library.kernel_cache_folder())
    if torch is not None and not torch.cuda.is_available():
        _show("PyTorch", "sees no GPU. Install a build of it for this driver's CUDA version.")
        healthy = False

    for index in range(gpus):
        try:
            gpu = library.device_info(index)
        except NotImplementedError as error:
            print(f"\nGPU {index}: {error}")
            continue
        print(
            f"\nGPU {index}, {gpu['name']}: compute capability {gpu['architecture'] / 10}, "
            f"{gpu['multiprocessors']} multiprocessors, {gpu['shared_memory'] >> 10} KiB of shared memory a block"
        )
        if not _report_compiler(library, index):
            healthy = False
        _report_recipes("native, on 16-bit tensor cores through cuBLASLt", index)
        _show("attention", library.attention_path(index))
    return int(not healthy)


def _show(label: str, text: str) -> None:
    print(f"  {label:14}{text}")


def _report_torch() -> Any:
    """Imports PyTorch, so that the CUDA libraries reported are the ones that it brings."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        _show("PyTorch", "not installed. For the layers, train and bench, run: pip install 'narrowgauge[torch]'")
        return None
    _show("PyTorch", torch.__version__)
    return torch


def _report_library(library: Any, name: str) -> bool:
    try:
        info = library.library_info(name)
    except RuntimeError as error:
        _show(name, f"UNUSABLE. {error}")
        return False
    _show(name, f"{info['version']}, {info['path']}")
    return True


def _report_compiler(library: Any, gpu: int) -> bool:
    try:
        library.check_compiler(gpu)
    except RuntimeError as error:
        _show("Kernels", f"UNUSABLE. {error}")
        return False
    return True


def _report_recipes(bf16: str, gpu: int | None) -> None:
    from narrowgauge import _paths

    for name, (_, recipe) in RECIPES.items():
        try:
            _show(name, bf16 if recipe is None else _paths.find(recipe._spec(), gpu).text)
        except RuntimeError:  # A library is missing, and has been reported.
            _show(name, "cannot run")


def _report_cache(folder: str) -> None:
    existing = next(path for path in (Path(folder).absolute(), *Path(folder).absolute().parents) if path.exists())
    if folder and existing.is_dir() and os.access(existing, os.W_OK):
        _show("Kernel cache", folder)
    else:
        remedy = "so each process compiles the kernels that it lacks. Set NARROWGAUGE_CACHE_DIR to a writable folder."
        _show("Kernel cache", f"{folder or 'none'} cannot be written, {remedy}")
