"""The `is_*` and `get_*` queries, and `limit_device`."""

import pytest
import torch
from layer_harness import CURRENT, Subject, quantizing

import narrowgauge
import narrowgauge.torch as ng
from narrowgauge.recipe import DelayedScaling, Float8CurrentScaling, MXFP8BlockScaling

# Compute capability and shared memory, by the values of the suite's --cap option.
CAPS = {None: (None, None), "a100": ((8, 0), 163 << 10), "rtx4090": ((8, 9), 99 << 10)}


@pytest.fixture
def capability(request):
    """What dispatch should see. The suite's own cap returns after the test."""
    cap = CAPS[request.config.getoption("--cap")]
    real = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    yield min(real, cap[0] or real)
    narrowgauge.limit_device(*cap)


def test_queries_describe_the_device(capability):
    assert ng.get_device_compute_capability() == capability
    assert ng.is_bf16_available() is (capability >= (8, 0))
    assert ng.is_fp8_available() is (capability >= (8, 9))
    available, reason = ng.is_fp8_available(return_reason=True)
    assert reason == "" if available else "emulated" in reason
    default = DelayedScaling if capability < (10, 0) else MXFP8BlockScaling
    assert ng.get_default_recipe() == (Float8CurrentScaling() if capability >= (12, 0) else default())


@pytest.mark.parametrize(
    ("query", "least"),
    [(ng.is_fp8_block_scaling_available, (9, 0)), (ng.is_mxfp8_available, (10, 0)), (ng.is_nvfp4_available, (10, 0))],
)
def test_block_recipes_are_available_where_they_are_native(query, least, capability):
    available, reason = query(return_reason=True)
    assert query() is available is (capability >= least), reason
    assert reason == "" if available else f"capability {least[0]}.0 or more" in reason and "emulated" in reason


def test_the_cudnn_version_is_that_of_pytorchs_copy():
    major, minor, patch = ng.get_cudnn_version()
    allowed = [torch.backends.cudnn.version()] + ([] if torch.cuda.is_available() else [0])
    assert 10000 * major + 100 * minor + patch in allowed


@pytest.mark.parametrize(
    ("name", "value"),
    [("compute_capability", 80), ("compute_capability", (7, 5)), ("shared_memory", 1024), ("shared_memory", -1)],
)
def test_bad_limits_are_named_and_change_nothing(name, value, capability):
    with pytest.raises((TypeError, ValueError), match=f"limit_device: {name} is"):
        narrowgauge.limit_device(**{name: value})
    assert ng.get_device_compute_capability() == capability


@pytest.mark.gpu
@pytest.mark.usefixtures("capability")
def test_a_limit_changes_the_path_and_keeps_the_results():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 tensor cores")
    subject, peaks = Subject("Linear", "cuda", torch.bfloat16, in_features=512, out_features=512), {}
    x = subject.input((4096, 512))
    for cap in (None, "a100"):
        narrowgauge.limit_device(*CAPS[cap])
        assert ng.is_fp8_available() is (cap is None)
        subject.check(CURRENT, x)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with quantizing(CURRENT):
            subject.module(x)
        peaks[cap] = torch.cuda.max_memory_allocated() - before
    assert ng.get_device_compute_capability() == (8, 0)
    assert peaks["a100"] != peaks[None], "emulation has a workspace of its own, for its widened operands"
