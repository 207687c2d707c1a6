"""Times the optimizers against PyTorch's on a GPU. docs/optimizers.md has the results."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from narrowgauge.torch import optimizers

BF16, FP8 = torch.bfloat16, torch.uint8
REMAINDERS = {"master_weights": True, "store_param_remainders": True}


def llama(hidden: int, ffn: int, layers: int, dtype: torch.dtype) -> list[torch.nn.Parameter]:
    shapes = [(3 * hidden, hidden), (hidden, hidden), (2 * ffn, hidden), (hidden, ffn), (hidden,), (hidden,)] * layers
    params = [torch.nn.Parameter(torch.randn(shape, dtype=dtype, device="cuda")) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def report(name: str, step: Callable[[], Any], bytes_moved: int = 0) -> None:
    """Medians of the time to queue a step, and of the time to run one that was queued behind a delay."""
    for _ in range(6):
        step()
    device, host = [], []
    torch.cuda.synchronize()
    for _ in range(9):
        began = time.perf_counter()
        step()
        host.append((time.perf_counter() - began) * 1e3)
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(40_000_000)
        start.record()
        step()
        end.record()
        end.synchronize()
        device.append(start.elapsed_time(end))
    median = statistics.median(device)
    speed = f", {bytes_moved / median / 1e6:.0f} GB/s" if bytes_moved else ""
    print(f"{name:44} GPU {median:7.3f} ms, host {statistics.median(host):6.3f} ms{speed}", flush=True)


def time_model(hidden: int, ffn: int, layers: int) -> None:
    params = llama(hidden, ffn, layers, torch.float32)
    size = sum(param.numel() for param in params)
    gradients = [param.grad for param in params if param.grad is not None]
    print(f"{size:,} elements in {len(params)} tensors, on {torch.cuda.get_device_name()}")
    report("FusedAdam", optimizers.FusedAdam(params).step, 28 * size)
    report("torch AdamW", torch.optim.AdamW(params, fused=True).step, 28 * size)
    report("FusedAdam, clipped", optimizers.FusedAdam(params, max_grad_norm=1).step, 32 * size)
    adam = torch.optim.AdamW(params, fused=True)
    report("torch AdamW, clipped", lambda: (torch.nn.utils.clip_grad_norm_(params, 1, foreach=True), adam.step()))
    report("FusedSGD", optimizers.FusedSGD(params, 1e-3, 0.9).step, 20 * size)
    report("torch SGD", torch.optim.SGD(params, 1e-3, 0.9, fused=True).step, 20 * size)
    report("multi_tensor_l2norm", lambda: optimizers.multi_tensor_l2norm(1, None, [gradients]), 4 * size)
    report("torch get_total_norm", lambda: torch.nn.utils.get_total_norm(gradients, foreach=True), 4 * size)
    report("multi_tensor_scale", lambda: optimizers.multi_tensor_scale(1, None, [gradients] * 2, 1.0), 8 * size)
    report("torch _foreach_mul_", lambda: torch._foreach_mul_(gradients, 1.0), 8 * size)
    matrices = [param for param in params if param.ndim == 2]
    report("Muon", optimizers.Muon(matrices).step)
    report("torch Muon", torch.optim.Muon(matrices).step)

    params = llama(hidden, ffn, layers, BF16)
    for name, options, traffic in (
        ("masters", {"master_weights": True}, 28),
        ("remainders", REMAINDERS, 26),
        ("remainders, BF16 moments", REMAINDERS | {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16}, 18),
        ("remainders, FP8 moments", REMAINDERS | {"exp_avg_dtype": FP8, "exp_avg_sq_dtype": FP8}, 14),
    ):
        report(f"FusedAdam, BF16, {name}", optimizers.FusedAdam(params, **options).step, traffic * size)


if __name__ == "__main__":
    time_model(384, 1024, 6)
    time_model(2048, 5632, 8)
