"""No option takes memory that is quadratic in the length."""

import ctypes
import os
import threading
from pathlib import Path

import pytest
import torch

from support.attention import CAUSAL, FASTEST, TILED, Extents, Problem, Results, Shape, assert_right, int32, run


def with_every_option(shape, **options):
    return Problem.random(
        shape,
        torch.bfloat16,
        query_extents=Extents(lengths=int32([shape.queries - 3])),
        key_extents=Extents(padding=torch.rand(1, shape.keys) < 0.1),
        hidden=torch.rand(1, 1, 1, shape.keys) < 0.1,
        bias=torch.randn(1, 1, 1, shape.keys),
        alibi=True,
        has_sink=True,
        sink_logits=torch.randn(shape.heads),
        wants_max_logit=True,
        deterministic=True,
        **options,
    )


def host_bytes(work):
    """How far resident memory rises during `work`, as another thread sees it."""

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    samples, done = [resident()], threading.Event()

    def watch():
        while not done.wait(0.002):
            samples.append(resident())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    assert len(samples) > 1
    return max(samples) - samples[0]


def device_bytes(work):
    """The most that `work` holds of the memory pool from which the C API takes its scratch memory."""
    driver, pool, peak = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64(0)
    used_memory_high = 8
    assert driver.cuDeviceGetMemPool(ctypes.byref(pool), torch.cuda.current_device()) == 0
    torch.cuda.synchronize()
    assert driver.cuMemPoolSetAttribute(pool, used_memory_high, ctypes.byref(peak)) == 0
    work()
    assert driver.cuMemPoolGetAttribute(pool, used_memory_high, ctypes.byref(peak)) == 0
    assert peak.value > 0
    return peak.value


def test_cpu_memory_is_less_than_a_byte_a_score():
    length = 8192
    run(with_every_option(Shape(1, 70, 70, 1, 1, 8, 8)), "cpu")  # This loads OpenBLAS.
    problem = with_every_option(Shape(1, length, length, 1, 1, 8, 8), window=CAUSAL)
    assert host_bytes(lambda: run(problem, "cpu")) < length**2 / 2


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("backend", [TILED, FASTEST], ids=["tiled", "fastest"])
def test_gpu_memory_is_less_than_a_byte_a_score(backend):
    shape = Shape(1, 32768, 32768, 2, 1)
    plain = Problem.random(shape, torch.bfloat16, deterministic=True)
    for problem in (plain, with_every_option(shape, dropout=0.1)):
        assert device_bytes(lambda problem=problem: run(problem, "cuda", backend)) < shape.keys**2 / 8


@pytest.mark.unsanitized
def test_a_window_costs_time_that_is_linear_too(device):
    """All of the scores would take many minutes on a CPU, and over a hundred gigabytes."""
    length, tail, reach = 2**18, 100, 8
    problem = Problem.random(Shape(1, length, length, 1, 1, 8, 8), torch.bfloat16, window=(reach, 0))
    problem = problem.but(bias=torch.randn(1, 1, 1, length), alibi=True)
    results = run(problem, device)

    # The last queries and their keys are a problem of their own.
    queries, keys = slice(-tail, None), slice(-tail - reach, None)
    tensors = problem.query[:, queries], problem.key[:, keys], problem.value[:, keys], problem.grad_out[:, queries]
    end = Problem(*tensors, window=(reach, 0), bottom_right=True, bias=problem.bias[..., keys], alibi=True)
    assert_right(end, Results(results.out[:, queries], query=results.query[:, queries]))
