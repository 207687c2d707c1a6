"""JAX shares the GPU with PyTorch and with other workers, and has eight CPU devices for the meshes."""

import importlib.util
import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")
# The arrays are tiny, so on the CPU the time goes into compiling.
if importlib.util.find_spec("jax_plugins") is None:
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it no longer has.
        _QUICK = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ["XLA_FLAGS"] = f"{_QUICK} {os.environ.get('XLA_FLAGS', '')}"


@pytest.fixture
def device(device):
    """Makes the suite's device JAX's default one."""
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")
    with jax.default_device(jax.devices(device)[0]):
        yield device


@pytest.fixture(autouse=True)
def on_the_cpu_unless_asked(request):
    if "device" in request.fixturenames or request.node.get_closest_marker("gpu"):
        yield
    else:
        with jax.default_device(jax.devices("cpu")[0]):
            yield
