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
from narrowgauge.cli.bench.layer_rows import LARGE, MEDIUM, SMALL, layers
from narrowgauge.cli.bench.timing import replayed
from narrowgauge.cli.errors import UserError
from narrowgauge.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from narrowgauge.torch._plans import Description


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


ROWS: dict[str, Callable[[torch.device], Workload]] = {
    "layer-large-delayed": partial(layers, LARGE, DelayedScaling()),
    "layer-large-current": partial(layers, LARGE, Float8CurrentScaling()),
    "layer-large-bf16": partial(layers, LARGE, None),
    "layer-medium-delayed": partial(layers, MEDIUM, DelayedScaling()),
    "layer-small-delayed": partial(layers, SMALL, DelayedScaling()),
    "graphed-layer-small": partial(layers, SMALL, DelayedScaling(), graphed=True),
    "host-linear": host_linear,
    "quantize-delayed": partial(quantize, 8192, 14336),
    "block-quantize": partial(block_rows.block_quantize, 8192, 14336),
    "block-layer-large": partial(layers, LARGE, Float8BlockScaling()),
    "mxfp8-quantize": partial(block_rows.mxfp8_quantize, 8192, 14336),
    "nvfp4-quantize": partial(block_rows.nvfp4_quantize, 8192, 14336),
    "attention-causal": partial(causal_attention, replace(LARGE, batch=8)),
    "attention-window": partial(causal_attention, replace(LARGE, length=16384), window=1024),
    **tiled_attention_rows.ROWS,
    **expert_rows.ROWS,
    **conv_rows.ROWS,
    **fft_conv_rows.ROWS,
    **modal_rows.ROWS,
}
