"""Caches are bounded: memory stays flat while shapes and strides keep changing."""

import ctypes
import gc
import itertools
import math
import random
import sys

import pytest
import torch
from layer_harness import DELAYED, HIDDEN, build, quantizing

import narrowgauge.torch as ng

LIBC = ctypes.CDLL(None)
STEPS = 10_000
pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")


class HeapInfo(ctypes.Structure):
    _fields_ = (("unused", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("old", ctypes.c_size_t * 2))
    _fields_ += (("allocated", ctypes.c_size_t), ("free", ctypes.c_size_t * 2))


def in_use(device):
    """Bytes from malloc, Python's small objects, and bytes on the device. The resident size would hide a slow leak."""
    gc.collect()
    LIBC.mallinfo2.restype = HeapInfo
    heap = LIBC.mallinfo2()
    on_device = torch.cuda.memory_allocated() if device == "cuda" else 0
    return heap.mapped + heap.allocated, sys.getallocatedblocks(), on_device


def assert_flat(step, count, device, heap_slack):
    """The first half of the steps fills the caches."""
    readings = []
    for half in (range(count // 2), range(count // 2, count)):
        for index in half:
            step(index)
        readings.append(in_use(device))
    heap, objects, on_device = (after - before for before, after in zip(*readings, strict=True))
    assert heap < heap_slack
    assert objects < count // 4
    assert on_device < 2**16


def train(layer, x, recipe=DELAYED):
    with quantizing(recipe):
        y = layer(x.requires_grad_())
    y.backward(y.detach())
    layer.zero_grad()


def shuffled(shapes):
    shapes = random.Random(0).sample(list(shapes), STEPS)
    assert len(set(shapes)) == STEPS
    return shapes


def test_ten_thousand_shapes():
    """Many short axes make many shapes of few elements."""
    shapes = shuffled(shape for shape in itertools.product(range(1, 9), repeat=6) if math.prod(shape) <= 256)
    linear, taps = build("Linear", "cpu", in_features=8, out_features=8), torch.ones(8, 4, requires_grad=True)
    attention = build("MultiheadAttention", "cpu", hidden_size=8, num_attention_heads=1)

    def step(index):
        if index % 50 == 0:
            train(attention, torch.ones(1 + index // 50 % 25, 1 + index // 1250, 8))
        elif index % 50 == 1:
            ng.causal_conv1d(torch.ones(1, 8, 1 + index // 50), taps, tap_order="fir").sum().backward()
        else:
            train(linear, torch.ones(*shapes[index], 8))

    assert_flat(step, STEPS, "cpu", 2**19)


@pytest.mark.gpu
@pytest.mark.huge
def test_ten_thousand_shapes_on_a_gpu():
    """cuBLASLt's and cuDNN's plans, loaded kernels and CUDA graphs all take memory from malloc too."""
    shapes = shuffled(itertools.product(range(1, 1251), range(1, 9)))
    # The first four lengths have cuDNN graphs of their own, for each batch size. That cache has to fill early too.
    steady = {length for length, _ in shapes[:4]}
    shapes.sort(key=lambda shape: shape[0] not in steady)
    layer = build("TransformerLayer", "cuda", torch.bfloat16)

    def step(index):
        for _ in range(6 if index % 25 == 0 else 1):  # So many that a graph is captured.
            train(layer, torch.ones(*shapes[index], HIDDEN, dtype=torch.bfloat16, device="cuda"))

    assert_flat(step, STEPS, "cuda", 2**25)


def test_one_shape_whose_strides_keep_changing(device):
    """As the last tokens of a growing sequence have."""
    norm, memory = build("RMSNorm", device), torch.ones(2**16, device=device)

    def step(index):
        view = memory.as_strided((2, HIDDEN), (HIDDEN + 8 * index, 1))
        norm(view).sum().backward()
        norm(memory[: 2 * HIDDEN].view(2, HIDDEN)).backward(view)

    assert_flat(step, 600, device, 2**17 if device == "cpu" else 2**22)
