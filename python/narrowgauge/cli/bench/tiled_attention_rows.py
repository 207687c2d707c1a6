"""The rows of the library's own attention kernels: decoding, and training where cuDNN does not serve."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import narrowgauge.torch as ng
from narrowgauge.cli.bench.baselines import LayerSize
from narrowgauge.cli.bench.harness import BF16_DISTANCE, FP32_DISTANCE, Workload, check_agreement, training_step
from narrowgauge.cli.bench.timing import replayed
from narrowgauge.torch.attention.inference import PagedKVCacheManager

_PAGE_SIZE = 16


def _plain(inputs: Sequence[torch.Tensor], causal: bool) -> torch.Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in inputs)
    out = functional.scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2).flatten(2)


def _ours(size: LayerSize) -> ng.DotProductAttention:
    return ng.DotProductAttention(size.heads, size.head_size, size.kv_heads, qkv_format="bshd", layer_number=1)


def decode(size: LayerSize, device: torch.device) -> Workload:
    """One new token for each sequence, appended to a cache of shuffled pages. The baseline moves as many bytes."""

    def random(length: int, heads: int) -> torch.Tensor:
        return torch.randn(size.batch, length, heads, size.head_size, dtype=torch.bfloat16, device=device)

    query, keys, values = random(1, size.heads), random(size.length, size.kv_heads), random(size.length, size.kv_heads)
    cache = ng.InferenceParams(
        size.batch,
        size.length,
        size.kv_heads,
        size.head_size,
        torch.bfloat16,
        is_paged=True,
        page_size=_PAGE_SIZE,
        device=device,
    )
    pages = cache.cache_manager
    assert isinstance(pages, PagedKVCacheManager)
    pages.free_pages = torch.randperm(pages.total_num_pages).tolist()
    cache.pre_step(dict.fromkeys(range(size.batch), size.length - 1))
    cache.step(1, keys[:, :-1], values[:, :-1])
    cache.pre_step(dict.fromkeys(range(size.batch), 1))
    attention = _ours(size)

    @torch.no_grad()
    def step() -> torch.Tensor:
        out: torch.Tensor = attention(query, keys[:, -1:], values[:, -1:], inference_params=cache)
        return out

    check_agreement(step, lambda: _plain((query, keys, values), causal=False), {}, BF16_DISTANCE)
    destination, repeats = torch.empty_like(keys), 10

    def copy() -> None:
        """Reads the keys, and writes as much as the values. It is eager, as a graph's copy of this size is slower."""
        for _ in range(repeats):
            destination.copy_(keys)

    return Workload(replayed(step, repeats, device), copy, repeats)


def training(size: LayerSize, dtype: torch.dtype, device: torch.device) -> Workload:
    """Causal, against PyTorch's FlashAttention-2, or in FP32 its memory-efficient kernel."""
    inputs = [
        torch.randn(size.batch, size.length, heads, size.head_size, dtype=dtype, device=device, requires_grad=True)
        for heads in (size.heads, size.kv_heads, size.kv_heads)
    ]
    attention = _ours(size)
    ng.set_attention_backend(attention, "tiled")
    exact = dtype == torch.float32

    def baseline() -> torch.Tensor:
        efficient = exact and device.type == "cuda"
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if efficient else SDPBackend.FLASH_ATTENTION):
            return _plain(inputs, causal=True)

    gradient = torch.randn_like(inputs[0]).flatten(2)
    steps = training_step(lambda: attention(*inputs), inputs, gradient), training_step(baseline, inputs, gradient)
    leaves = {name: (x, x) for name, x in zip("qkv", inputs, strict=True)}
    check_agreement(*steps, leaves, FP32_DISTANCE if exact else BF16_DISTANCE)
    return Workload(*steps)


def _size(batch: int, length: int, heads: int, kv_heads: int, head_size: int) -> LayerSize:
    return LayerSize(hidden=heads * head_size, ffn=0, heads=heads, kv_heads=kv_heads, batch=batch, length=length)


ROWS: dict[str, Callable[[torch.device], Workload]] = {
    "attention-decode": partial(decode, _size(32, 8192, 32, 8, 128)),
    "attention-tiled": partial(training, _size(8, 4096, 32, 8, 128), torch.bfloat16),
    "attention-fp32": partial(training, _size(2, 4096, 16, 16, 64), torch.float32),
}
