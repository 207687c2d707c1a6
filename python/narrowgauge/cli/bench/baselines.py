"""What the benchmarks compare with: plain PyTorch, written to be fast."""

from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


@dataclass(frozen=True)
class LayerSize:
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    batch: int
    length: int
    gpt_style: bool = False  # LayerNorm, GELU and biases, in place of Llama's RMSNorm and SwiGLU.

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads


def attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Causal attention on [batch, length, heads, size], by cuDNN on a GPU, with the heads merged."""
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if query.is_cuda else SDPBackend.FLASH_ATTENTION):
        out = functional.scaled_dot_product_attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), is_causal=True, enable_gqa=True
        )
    return out.transpose(1, 2).flatten(2)


def window_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int) -> torch.Tensor:
    """The same over `window` earlier keys, under an explicit mask, a run of queries at a time. It is not timed."""
    key, value = (x.repeat_interleave(query.shape[2] // key.shape[2], dim=2) for x in (key, value))
    positions = torch.arange(query.shape[1], device=query.device)
    parts = []
    for first in range(0, len(positions), window):
        queries, keys = slice(first, first + window), slice(max(first - window, 0), first + window)
        distance = positions[queries, None] - positions[keys]
        heads = [x.transpose(1, 2) for x in (query[:, queries], key[:, keys], value[:, keys])]
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            out = functional.scaled_dot_product_attention(
                heads[0], heads[1], heads[2], attn_mask=(distance >= 0) & (distance <= window)
            )
        parts.append(out.transpose(1, 2))
    return torch.cat(parts, dim=1).flatten(2)


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(x.dtype)


class Layer(torch.nn.Module):
    """A layer with fused QKV and gate/up weights. `cos` and `sin` are [length, 1, head size / 2]."""

    def __init__(self, size: LayerSize) -> None:
        super().__init__()
        self.heads = size.heads, size.kv_heads, size.kv_heads
        self.head_size = size.head_size
        self.gated = not size.gpt_style
        norm = partial(torch.nn.LayerNorm if size.gpt_style else torch.nn.RMSNorm, size.hidden, eps=1e-5)
        linear = partial(torch.nn.Linear, bias=size.gpt_style)
        self.attention_norm = norm()
        self.qkv = linear(size.hidden, sum(self.heads) * size.head_size)
        self.projection = linear(size.hidden, size.hidden)
        self.mlp_norm = norm()
        self.up = linear(size.hidden, 2 * size.ffn if self.gated else size.ffn)
        self.down = linear(size.ffn, size.hidden)

    def _activate(self, x: torch.Tensor) -> torch.Tensor:
        if not self.gated:
            return functional.gelu(x, approximate="tanh")
        gate, up = x.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(2, (-1, self.head_size)).split(self.heads, 2)
        x = x + self.projection(attention(_rotate(query, cos, sin), _rotate(key, cos, sin), value))
        out: torch.Tensor = x + self.down(self._activate(self.up(self.mlp_norm(x))))
        return out
