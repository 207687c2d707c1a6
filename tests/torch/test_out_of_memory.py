"""Running out of memory raises, and leaves the library as it was. As a script, this is the test on a GPU."""

import gc
import os
import subprocess
import sys

import pytest
import torch
from layer_harness import DELAYED, HIDDEN, SHAPE, assert_same_bits, build, noise, quantizing, step


def steps_of(layer, device):
    """Enough of them that a GPU replays graphs."""
    for seed in range(6):
        results = step(layer, noise(SHAPE, seed, torch.bfloat16, device), DELAYED)
    return results | layer.state_dict()


def test_on_the_cpu():
    layer, twin = (build("LayerNormMLP", "cpu", torch.bfloat16) for _ in "ab")
    assert_same_bits(steps_of(layer, "cpu"), steps_of(twin, "cpu"))
    vast = torch.ones(HIDDEN, dtype=torch.bfloat16).expand(2**43, HIDDEN)  # Its result is a petabyte.
    with pytest.raises(RuntimeError, match="allocate"), quantizing(DELAYED):
        layer(vast)
    assert_same_bits(steps_of(layer, "cpu"), steps_of(twin, "cpu"))


def allow(more_bytes):
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more_bytes) / total)


def run_out_on_the_gpu():
    torch.use_deterministic_algorithms(True)
    layer, twin = (build("LayerNormMLP", "cuda", torch.bfloat16) for _ in "ab")
    assert_same_bits(steps_of(layer, "cuda"), steps_of(twin, "cuda"))
    large = torch.ones(2**20, HIDDEN, dtype=torch.bfloat16, device="cuda", requires_grad=True)  # 128 MiB.
    held = torch.cuda.memory_allocated()

    for room in (2**25, 5 * 2**25):  # For nothing, and for the result but not the arenas.
        allow(room)
        with pytest.raises(torch.OutOfMemoryError), quantizing(DELAYED):
            layer(large)
        gc.collect()
        assert torch.cuda.memory_allocated() <= held
    assert_same_bits(steps_of(layer, "cuda"), steps_of(twin, "cuda"))

    allow(2**33)
    with quantizing(DELAYED):
        y, twins = layer(large), twin(large)
    allow(2**25)
    with pytest.raises(torch.OutOfMemoryError):
        torch.autograd.grad(y, large, large.detach(), retain_graph=True)
    allow(2**33)
    assert torch.equal(*(torch.autograd.grad(result, large, large.detach())[0] for result in (y, twins)))
    assert_same_bits(steps_of(layer, "cuda"), steps_of(twin, "cuda"))


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_on_a_gpu_in_forward_and_in_backward():
    """In a process of its own, since the limit is the process's."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    run_out_on_the_gpu()
