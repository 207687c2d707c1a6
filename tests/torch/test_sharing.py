"""Threads, streams and forked processes share the library. tests/cpp/fork_test.cpp forks under each kind of lock."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from layer_harness import CURRENT, HIDDEN, SHAPE, assert_same_bits, build, deterministic, noise, quantizing, step

import narrowgauge.torch as ng
from narrowgauge import _native, _plans

THREADS = 4


@pytest.fixture
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def on_threads(work, device):
    """Each has a stream of its own on a GPU."""
    barrier = threading.Barrier(THREADS)

    def run(index):
        barrier.wait()
        if device == "cpu":
            return work(index)
        with torch.cuda.stream(torch.cuda.Stream()):
            result = work(index)
            torch.cuda.current_stream().synchronize()
            return result

    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


@pytest.mark.usefixtures("frequent_switches")
def test_threads_infer_with_one_module_while_its_plans_come_and_go(device, monkeypatch):
    monkeypatch.setattr(_plans, "_MOST_KEYS", 3)
    layer = build("LayerNormMLP", device, torch.bfloat16).eval()
    inputs = [noise((16 * rows, HIDDEN), rows, torch.bfloat16, device) for rows in range(1, 8)]

    def infer(first, count=60):
        with torch.no_grad(), quantizing(CURRENT):
            return [layer(inputs[index % len(inputs)]) for index in range(first, first + count)]

    expected = infer(0, len(inputs))
    for first, results in enumerate(on_threads(infer, device)):
        assert all(torch.equal(y, expected[index % len(inputs)]) for index, y in enumerate(results, first))
    assert len(_native.plans) <= 3


def test_threads_train_on_the_same_plans_with_values_of_their_own(device):
    """A plan's library handles and descriptors are shared, and on a GPU so many steps capture graphs meanwhile."""
    layers = [build("TransformerLayer", device, torch.bfloat16) for _ in range(THREADS)]
    inputs = [noise(SHAPE, index, torch.bfloat16, device) for index in range(THREADS)]

    def train(index, steps=10):
        for _ in range(steps):
            results = step(layers[index], inputs[index], CURRENT)
        return {name: tensor.cpu() for name, tensor in results.items()}

    with deterministic():
        expected = [train(index, 1) for index in range(THREADS)]
        for results, alone in zip(on_threads(train, device), expected, strict=True):
            assert_same_bits(results, alone)


@contextlib.contextmanager
def meanwhile(work):
    """Another thread calls work(0), work(1) and so on."""
    begun, done = threading.Event(), threading.Event()

    def repeat():
        index = 0
        while not done.is_set():
            begun.set()
            work(index)
            index += 1

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        begun.wait()
        try:
            yield
        finally:
            done.set()
        running.result()


@pytest.mark.unsanitized
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_a_forked_data_loader_uses_the_cpu_while_another_thread_plans_and_runs(device):
    busy, linear = build("LayerNormMLP", device, torch.bfloat16), build("Linear", "cpu").requires_grad_(False)
    samples = [noise((300, HIDDEN), index) for index in range(3)]

    def embed(x):
        with quantizing(CURRENT):
            quantized = linear(x)
        return linear(x), quantized

    def work(index):
        with torch.no_grad():
            busy(torch.ones(1 + index % 500, HIDDEN, dtype=torch.bfloat16, device=device))

    options = {"num_workers": 3, "multiprocessing_context": "fork", "timeout": 120}
    with meanwhile(work):
        batches = list(torch.utils.data.DataLoader(samples, None, collate_fn=embed, **options))

    for x, (y, quantized) in zip(samples, batches, strict=True):
        exact = F.linear(x.double(), linear.weight.double(), linear.bias.double())
        assert (y - exact).norm() < 1e-6 * exact.norm()
        assert 1e-3 < (quantized - exact).norm() / exact.norm() < 0.05  # Two roundings to E4M3.


def test_work_on_the_cpu_asks_nothing_of_cuda(monkeypatch):
    """In the child of a process that has used a GPU, CUDA seems available and refuses every call."""

    def refuse(*_):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    for name in ("_lazy_init", "current_device", "current_stream", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, refuse)
    x = noise((1, 4, 9), 0)
    assert not ng.is_fp8_available()
    with torch.no_grad(), ng.autocast():
        assert build("TransformerLayer", "cpu")(noise(SHAPE, 0)).isfinite().all()
        assert torch.equal(ng.causal_conv1d(x, torch.ones(4, 1), tap_order="fir"), x)
