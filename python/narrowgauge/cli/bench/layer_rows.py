"""Stacks of Transformer layers, ours and the baseline's."""

import torch

import narrowgauge.torch as ng
from narrowgauge.cli.bench import baselines
from narrowgauge.cli.bench.baselines import LayerSize
from narrowgauge.cli.bench.harness import (
    BF16_DISTANCE,
    FP8_DISTANCE,
    Forward,
    Workload,
    check_agreement,
    random_leaf,
    training_step,
)
from narrowgauge.recipe import Recipe

LARGE = LayerSize(hidden=4096, ffn=14336, heads=32, kv_heads=8, batch=2, length=4096)
MEDIUM = LayerSize(hidden=2048, ffn=8192, heads=32, kv_heads=8, batch=4, length=2048)
SMALL = LayerSize(hidden=768, ffn=2048, heads=12, kv_heads=12, batch=8, length=1024)


def our_layer(size: LayerSize, device: torch.device) -> ng.TransformerLayer:
    return ng.TransformerLayer(
        size.hidden,
        size.ffn,
        size.heads,
        size.kv_heads,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=torch.bfloat16,
        fuse_qkv_params=True,
        bias=size.gpt_style,
        activation="gelu" if size.gpt_style else "swiglu",
        normalization="LayerNorm" if size.gpt_style else "RMSNorm",
        attn_input_format="bshd",
        device=device,
    )


def _layer_pair(size: LayerSize, device: torch.device) -> tuple[ng.TransformerLayer, baselines.Layer]:
    """Our layer and the baseline's, with the same weights."""
    with device:
        plain = baselines.Layer(size).to(torch.bfloat16)
    prefixes = {
        "attention_norm": "self_attention.layernorm_qkv.layer_norm_",
        "qkv": "self_attention.layernorm_qkv.",
        "projection": "self_attention.proj.",
        "mlp_norm": "layernorm_mlp.layer_norm_",
        "up": "layernorm_mlp.fc1_",
        "down": "layernorm_mlp.fc2_",
    }
    state = {}
    for name, values in plain.state_dict().items():
        child, kind = name.split(".")
        if child == "qkv":  # Ours has each group's queries, key and value together.
            parts = values.split([heads * size.head_size for heads in plain.heads])
            values = torch.cat([part.unflatten(0, (size.kv_heads, -1)) for part in parts], dim=1).flatten(0, 1)
        state[prefixes[child] + kind] = values
    ours = our_layer(size, device)
    ours.load_state_dict(state)
    return ours, plain


class Stacks:
    """So many of our layers and of the baseline's, on one input."""

    def __init__(self, size: LayerSize, count: int, device: torch.device) -> None:
        self._pairs = [_layer_pair(size, device) for _ in range(count)]
        self._x = random_leaf(device, size.batch, size.length, size.hidden)
        self._gradient = torch.randn_like(self._x)
        self._angles = ng.RotaryPositionEmbedding(size.head_size).to(device)(size.length)
        self.baseline = self._baseline_step(size.head_size)

    def _baseline_step(self, head_size: int) -> Forward:
        x, plain = self._x, torch.nn.ModuleList(layer for _, layer in self._pairs)
        for layer in plain:
            layer.compile(fullgraph=True, dynamic=False, disable=not x.is_cuda)
        half = self._angles[:, 0, :, : head_size // 2]
        cos, sin = half.cos(), half.sin()

        def forward() -> torch.Tensor:
            out = x
            for layer in plain:
                out = layer(out, cos, sin)
            return out

        return training_step(forward, [x, *plain.parameters()], self._gradient)

    def our_step(self, recipe: Recipe | None, graphed: bool = False) -> Forward:
        """With `graphed`, our stack is one callable of `make_graphed_callables`."""
        x, angles, ours = self._x, self._angles, torch.nn.ModuleList(layer for layer, _ in self._pairs)

        def stack(out: torch.Tensor) -> torch.Tensor:
            for layer in ours:
                out = layer(out, rotary_pos_emb=angles)
            return out

        run = ng.make_graphed_callables(stack, (x,), enabled=recipe is not None, recipe=recipe) if graphed else stack

        def forward() -> torch.Tensor:
            with ng.autocast(enabled=recipe is not None, recipe=recipe):
                return run(x)

        return training_step(forward, [x, *ours.parameters()], self._gradient)

    def workload(self, recipe: Recipe | None, graphed: bool = False) -> Workload:
        step, (ours, plain) = self.our_step(recipe, graphed), self._pairs[0]
        leaves = {
            "x": (self._x, self._x),
            "the projection": (ours.self_attention.proj.weight, plain.projection.weight),
            "the MLP's first weight": (ours.layernorm_mlp.fc1_weight, plain.up.weight),
        }
        check_agreement(step, self.baseline, leaves, FP8_DISTANCE if recipe else BF16_DISTANCE)
        return Workload(step, self.baseline, len(self._pairs))


def layers(size: LayerSize, recipe: Recipe | None, device: torch.device, graphed: bool = False) -> Workload:
    return Stacks(size, 4, device).workload(recipe, graphed)
