"""The dtypes and queries of Transformer Engine's native module for JAX. Without a GPU, each query gives 0."""

import enum

from jax._src import lib

from narrowgauge.compat._jax_devices import capabilities, get_device_compute_capability
from narrowgauge.compat._missing import missing

__all__ = ["DType", "get_cublasLt_version", "get_cuda_version", "get_cudnn_version", "get_device_compute_capability"]
__getattr__ = missing(__name__)


class DType(enum.IntEnum):
    kByte = 0
    kInt32 = 2
    kInt64 = 3
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat8E8M0 = 9
    kFloat4E2M1 = 10


def _version(query: str) -> int:
    """Of the library that JAX has loaded, which is the one that narrowgauge uses."""
    return int(getattr(lib.cuda_versions, query)()) if capabilities() else 0


def get_cuda_version() -> int:
    return _version("cuda_runtime_get_version")


def get_cudnn_version() -> int:
    return _version("cudnn_get_version")


def get_cublasLt_version() -> int:
    return _version("cublas_get_version")
