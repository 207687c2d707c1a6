"""The benchmark's rows. Each builds our step and the baseline's, and checks that they agree."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

import narrowgauge.torch as ng
from narrowgauge import _specs
from narrowgauge.cli.bench import (
    baselines,
    block_rows,
    conv_rows,
    expert_rows,
    fft_conv_rows,
    modal_rows,
    tiled_attention_rows,
)
from narrowgauge.cli.bench.baselines import LayerSize
from narrowgauge.cli.bench.harness import (
    BF16_DISTANCE,
    FP8_DISTANCE,
    Workload,
    check_agreement,
    random_leaf,
    training_step,
)
from narrowgauge.cli.bench.timing import replayed
from narrowgauge.cli.errors import UserError
from narrowgauge.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Recipe
from narrowgauge.torch._plans import Description

_LAYERS = 4


def _layer_pair(size: LayerSize, device: torch.device) -> tuple[ng.TransformerLayer, baselines.Layer]:
    """Our layer and the baseline's, with the same weights."""
    with device:
        plain = baselines.Layer(size).to(torch.bfloat16)
    ours = ng.TransformerLayer(
        size.hidden,
        size.ffn,
        size.heads,
        size.kv_heads,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=torch.bfloat16,
        fuse_qkv_params=True,
        bias=False,
        activation="swiglu",
        normalization="RMSNorm",
        attn_input_format="bshd",
        device=device,
    )
    by_group = [
        part.view(size.kv_heads, -1, size.hidden)
        for part in plain.qkv.weight.split([heads * size.head_size for heads in plain.heads])
    ]
    ours.load_state_dict(
        {
            "self_attention.layernorm_qkv.layer_norm_weight": plain.attention_norm.weight,
            "self_attention.layernorm_qkv.weight": torch.cat(by_group, dim=1).flatten(0, 1),
            "self_attention.proj.weight": plain.projection.weight,
            "layernorm_mlp.layer_norm_weight": plain.mlp_norm.weight,
            "layernorm_mlp.fc1_weight": plain.gate_up.weight,
            "layernorm_mlp.fc2_weight": plain.down.weight,
        }
    )
    return ours, plain


def layers(size: LayerSize, recipe: Recipe | None, device: torch.device, graphed: bool = False) -> Workload:
    """With `graphed`, our stack is one callable of `make_graphed_callables`."""
    pairs = [_layer_pair(size, device) for _ in range(_LAYERS)]
    ours = torch.nn.ModuleList(layer for layer, _ in pairs)
    plain = torch.nn.ModuleList(layer for _, layer in pairs)
    for layer in plain:
        layer.compile(fullgraph=True, dynamic=False, disable=device.type != "cuda")
    x = random_leaf(device, size.batch, size.length, size.hidden)
    angles = ng.RotaryPositionEmbedding(size.head_size).to(device)(size.length)
    half = angles[:, 0, :, : size.head_size // 2]
    cos, sin = half.cos(), half.sin()

    def stack(out: torch.Tensor) -> torch.Tensor:
        for layer in ours:
            out = layer(out, rotary_pos_emb=angles)
        return out

    run = ng.make_graphed_callables(stack, (x,), enabled=recipe is not None, recipe=recipe) if graphed else stack

    def forward() -> torch.Tensor:
        with ng.autocast(enabled=recipe is not None, recipe=recipe):
            return run(x)

    def plain_forward() -> torch.Tensor:
        out = x
        for layer in plain:
            out = layer(out, cos, sin)
        return out

    gradient = torch.randn_like(x)
    steps = (
        training_step(forward, [x, *ours.parameters()], gradient),
        training_step(plain_forward, [x, *plain.parameters()], gradient),
    )
    first, plain_first = pairs[0]
    leaves = {
        "x": (x, x),
        "the projection": (first.self_attention.proj.weight, plain_first.projection.weight),
        "the MLP's first weight": (first.layernorm_mlp.fc1_weight, plain_first.gate_up.weight),
    }
    check_agreement(*steps, leaves, FP8_DISTANCE if recipe else BF16_DISTANCE)
    return Workload(*steps, _LAYERS)


def host_linear(device: torch.device) -> Workload:
    plain = torch.nn.Linear(256, 256, dtype=torch.bfloat16, device=device)
    ours = ng.Linear(256, 256, params_dtype=torch.bfloat16, device=device)
    ours.load_state_dict(plain.state_dict())
    x, recipe = random_leaf(device, 128, 256), DelayedScaling()

    def forward() -> torch.Tensor:
        with ng.autocast(recipe=recipe):
            out: torch.Tensor = ours(x)
        return out

    gradient = torch.randn_like(x)
    steps = (
        training_step(forward, [x, *ours.parameters()], gradient),
        training_step(lambda: plain(x), [x, *plain.parameters()], gradient),
    )
    check_agreement(*steps, {"x": (x, x), "the weight": (ours.weight, plain.weight)}, FP8_DISTANCE)
    return Workload(*steps)


def quantize(rows: int, cols: int, device: torch.device) -> Workload:
    x = random_leaf(device, rows, cols).detach()
    scale, amax = torch.full((1,), 64.0, device=device), torch.zeros(1, device=device)

    description = Description("quantize", ["x", "scale", "amax"])
    description.spec = _specs.QuantizePass(0, _specs.Quantizer("delayed", "float8_e4m3fn"), 1, 2)

    def step() -> tuple[torch.Tensor, ...]:
        plan, slots = description.run((x, scale, amax))
        return plan.results(slots)

    rowwise, columnwise = (codes.view(torch.uint8) for codes in step()[:2])
    expected = (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    if not (torch.equal(rowwise, expected) and torch.equal(columnwise, expected.T) and amax == x.abs().max()):
        raise UserError("the codes or amax differ from PyTorch's. This is a bug.")

    # Two bytes an element are read and two are written, by both.
    destination, repeats = torch.empty_like(x), 10
    return Workload(replayed(step, repeats, device), replayed(lambda: destination.copy_(x), repeats, device), repeats)


def causal_attention(size: LayerSize, device: torch.device, window: int = -1) -> Workload:
    """With a `window`, our queries see that many earlier keys. The baseline's still see them all."""
    counts = size.heads, size.kv_heads, size.kv_heads
    inputs = [random_leaf(device, size.batch, size.length, heads, size.head_size) for heads in counts]
    ours = ng.DotProductAttention(size.heads, size.head_size, size.kv_heads, qkv_format="bshd", window_size=(window, 0))
    gradient = torch.randn_like(inputs[0]).flatten(2)
    steps = (
        training_step(lambda: ours(*inputs), inputs, gradient),
        training_step(lambda: baselines.attention(*inputs), inputs, gradient),
    )
    query, key, value = inputs
    in_window = training_step(lambda: baselines.window_attention(query, key, value, window), inputs, gradient)
    leaves = {name: (x, x) for name, x in zip("qkv", inputs, strict=True)}
    check_agreement(steps[0], steps[1] if window < 0 else in_window, leaves, BF16_DISTANCE)
    return Workload(*steps)


_LARGE = LayerSize(hidden=4096, ffn=14336, heads=32, kv_heads=8, batch=2, length=4096)
_MEDIUM = LayerSize(hidden=2048, ffn=8192, heads=32, kv_heads=8, batch=4, length=2048)
_SMALL = LayerSize(hidden=768, ffn=2048, heads=12, kv_heads=12, batch=8, length=1024)

ROWS: dict[str, Callable[[torch.device], Workload]] = {
    "layer-large-delayed": partial(layers, _LARGE, DelayedScaling()),
    "layer-large-current": partial(layers, _LARGE, Float8CurrentScaling()),
    "layer-large-bf16": partial(layers, _LARGE, None),
    "layer-medium-delayed": partial(layers, _MEDIUM, DelayedScaling()),
    "layer-small-delayed": partial(layers, _SMALL, DelayedScaling()),
    "graphed-layer-small": partial(layers, _SMALL, DelayedScaling(), graphed=True),
    "host-linear": host_linear,
    "quantize-delayed": partial(quantize, 8192, 14336),
    "block-quantize": partial(block_rows.block_quantize, 8192, 14336),
    "block-layer-large": partial(layers, _LARGE, Float8BlockScaling()),
    "mxfp8-quantize": partial(block_rows.mxfp8_quantize, 8192, 14336),
    "nvfp4-quantize": partial(block_rows.nvfp4_quantize, 8192, 14336),
    "attention-causal": partial(causal_attention, replace(_LARGE, batch=8)),
    "attention-window": partial(causal_attention, replace(_LARGE, length=16384), window=1024),
    **tiled_attention_rows.ROWS,
    **expert_rows.ROWS,
    **conv_rows.ROWS,
    **fft_conv_rows.ROWS,
    **modal_rows.ROWS,
}
