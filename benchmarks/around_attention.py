"""The kernels around attention against a copy of as many bytes. Needs a GPU, and prints a Markdown table.

python benchmarks/around_attention.py
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch

import narrowgauge.torch as ng
from narrowgauge.cli.bench.timing import Step, kernel_times

BF16 = torch.bfloat16
LENGTH, BATCH = 4096, 2
SCORES = 1 << 27

Function = Callable[[torch.Tensor], torch.Tensor | tuple[torch.Tensor, ...]]


@dataclass(frozen=True)
class Case:
    name: str
    function: Function
    x: torch.Tensor
    # The least bytes that each direction reads and writes.
    forward_bytes: float
    backward_bytes: float
    kernel: str = "ng::"  # What the names of the kernels that count contain.


def normal(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def rope_cases() -> Iterator[Case]:
    angles = ng.RotaryPositionEmbedding(128)(2 * LENGTH)
    integers = partial(torch.tensor, dtype=torch.int32, device="cuda")
    rope = partial(ng.apply_rotary_pos_emb, freqs=angles)
    x = normal(LENGTH, BATCH, 48, 128)
    functions: dict[str, tuple[Function, torch.Tensor]] = {
        "RoPE": (rope, x),
        "RoPE, `start_positions`": (partial(rope, start_positions=integers([5, 900])), x),
        "RoPE, `thd`": (partial(rope, tensor_format="thd", cu_seqlens=integers([0, 700, 4000, 8192])), x.flatten(0, 1)),
        "Fused QKV RoPE": (
            partial(
                ng.apply_fused_qkv_rotary_pos_emb, q_freqs=angles, k_freqs=angles, qkv_split_arg_list=[512, 128, 128]
            ),
            x.view(LENGTH, BATCH, 8, 768),
        ),
    }
    for name, (function, given) in functions.items():
        yield Case(name, function, given, 2 * x.nbytes, 2 * x.nbytes)
    yield Case("`L2Normalization`", ng.L2Normalization(), x, 2 * x.nbytes, 3 * x.nbytes)


def qk_norm_case(kind: str, head_size: int) -> Case:
    """The layer leaves the values where they are."""
    heads, kv_heads = 4096 // head_size, 1024 // head_size
    layer = ng.MultiheadAttention(
        256, heads, head_size, 0.0, num_gqa_groups=kv_heads, window_size=(63, 0), qk_norm_type=kind, params_dtype=BF16
    )
    function = partial(layer, rotary_pos_emb=ng.RotaryPositionEmbedding(head_size)(LENGTH))
    size = LENGTH * BATCH * (heads + kv_heads) * head_size * BF16.itemsize
    name = f"RoPE and `{kind}`, heads of {head_size}"
    return Case(name, function, normal(LENGTH, BATCH, 256), 2 * size, 3 * size, "ng::normalize_heads")


def qk_norm_cases() -> Iterator[Case]:
    for kind, head_size in (("RMSNorm", 64), ("RMSNorm", 128), ("RMSNorm", 256), ("LayerNorm", 128)):
        yield qk_norm_case(kind, head_size)


def softmax_case(keys: int, causal: str | None = None, masked: bool = False, dtype: torch.dtype = BF16) -> Case:
    queries = min(keys, SCORES // 32 // keys)
    x = normal(SCORES // (16 * queries * keys), 16, queries, keys, dtype=dtype)
    mask = torch.rand(len(x), 1, queries, keys, device="cuda") < 0.3 if masked else None
    name = f"Softmax, {keys:,} keys" + ", causal" * bool(causal) + ", masked" * masked + ", FP32" * (dtype != BF16)
    read = 0.5 if causal else 1
    function = partial(ng.scaled_masked_softmax, mask=mask, scale=0.125, causal=causal)
    mask_bytes = 0 if mask is None else mask.nbytes
    return Case(name, function, x, (1 + read) * x.nbytes + mask_bytes, (1 + 2 * read) * x.nbytes)


def softmax_cases() -> Iterator[Case]:
    for keys in (128, 197, 2048, 2049, 8192, 32768, 131072):
        yield softmax_case(keys)
    yield softmax_case(2048, dtype=torch.float32)
    yield softmax_case(2048, "top_left")
    yield softmax_case(2048, masked=True)
    yield softmax_case(197, masked=True)


def milliseconds(step: Step, kernel: str = "") -> float:
    step()
    return sum(ms for ms, _, name in kernel_times(step) if kernel in name)


def time_case(case: Case) -> tuple[float, float]:
    x = case.x.detach().requires_grad_()
    results = case.function(x)
    grads = [torch.randn_like(result) for result in (results if isinstance(results, tuple) else [results])]
    forward = milliseconds(lambda: case.function(x), case.kernel)
    return forward, milliseconds(lambda: torch.autograd.grad(results, x, grads, retain_graph=True), case.kernel)


def report(cases: Iterator[Case]) -> None:
    source, destination = normal(SCORES), normal(SCORES)
    copy_rate = 2 * source.nbytes / milliseconds(lambda: destination.copy_(source))
    print(f"A copy moves {copy_rate / 1e9:.2f} TB/s.\n")
    print("| Case | Forward, µs | Of a copy's rate | Backward, µs | Of a copy's rate |\n|---|--:|--:|--:|--:|")
    for case in cases:
        forward, backward = time_case(case)
        cells = [
            f"{1e3 * ms:.0f} | {size / ms / copy_rate:.0%}"
            for ms, size in ((forward, case.forward_bytes), (backward, case.backward_bytes))
        ]
        print(f"| {case.name} | {cells[0]} | {cells[1]} |", flush=True)


if __name__ == "__main__":
    report(chain(rope_cases(), qk_norm_cases(), softmax_cases()))
