"""One suite for both devices: a test that takes `device` runs on the CPU, and on the GPU if there is one."""

import functools
import gc
import os
import sys

import pytest
import torch

from support.caps import CAPS


def pytest_addoption(parser):
    parser.addoption("--cap", choices=sorted(CAPS), help="run the paths of this lesser GPU")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What importing the tests makes lives for good, and walking it again and again takes a tenth of the time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)  # Tracing and compiling make objects by the million, and few cycles.
        gc.enable()


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "huge: needs tens of gigabytes, or many seconds")
    config.addinivalue_line("markers", "unsanitized: needs the caching allocator, the profiler or NCCL")
    # For the workers, which start later. NumPy's threads spin for minutes in a long convolution on a busy machine.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // int(workers)))
    if cap := config.getoption("--cap"):
        import narrowgauge

        capability, shared_memory = CAPS[cap]
        narrowgauge.limit_device(compute_capability=capability, shared_memory=shared_memory)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs the huge tests, since no two of them fit a GPU together."""
    for item in items:
        if item.get_closest_marker("huge"):
            item.add_marker(pytest.mark.xdist_group("huge"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("unsanitized") and "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ:
        pytest.skip("cannot run under `make sanitize`")


def pytest_runtest_teardown(item):
    if item.get_closest_marker("huge"):
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=sorted(CAPS))
def lesser_gpu(request):
    """Runs a test under each cap in turn. The suite's own returns after it."""
    import narrowgauge

    narrowgauge.limit_device(*CAPS[request.param])
    yield
    narrowgauge.limit_device(*CAPS.get(request.config.getoption("--cap"), ()))


@pytest.fixture
def hopper(request):
    """For the tests of a kernel that needs all of an H100."""
    if request.config.getoption("--cap") or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper has this kernel")


@pytest.fixture(autouse=True, scope="session")
def _undisturbed_captures():
    """What other tests leave behind would end a capture at random: graphs in cycles, and XLA's polling thread."""
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.is_available():
            patch.setattr(torch.compiler.config, "force_cudagraph_gc", True)
        if "jax" in sys.modules:  # Without it, captures stay strict about every thread's calls.
            lenient = functools.partialmethod(torch.cuda.graph.__init__, capture_error_mode="thread_local")
            patch.setattr(torch.cuda.graph, "__init__", lenient)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    """torch.manual_seed would also record a traceback for each kind of device that is absent."""
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(0)
