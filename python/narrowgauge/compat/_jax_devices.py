"""The GPUs that JAX sees."""

import jax

from narrowgauge import _arguments


def capabilities() -> list[int]:
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    return [int(device.compute_capability.replace(".", "")) for device in gpus]


def get_device_compute_capability(gpu_id: int) -> int:
    """Such as 90. With -1, the least among this process's GPUs. Without any it is 0."""
    found = capabilities() or [0]
    _arguments.choose("get_device_compute_capability", "gpu_id", gpu_id, range(-1, len(found)))
    return min(found) if gpu_id == -1 else found[gpu_id]
