"""GroupedLinear beside the loop over Linear that it stands for."""

import torch
from layer_harness import CURRENT, DELAYED, build, noise

import narrowgauge.torch as ng

# Around the edges of a tile of 128 rows, and with an expert that has none.
COUNTS = [5, 0, 129, 128, 42]
IN, OUT = 160, 144
# Stochastic rounding draws other noise for a group than for a matrix of its own.
NVFP4 = ng.recipe.NVFP4BlockScaling(disable_stochastic_rounding=True)
RECIPES = {
    "plain": None,
    "delayed": DELAYED,
    "current": CURRENT,
    "block": ng.recipe.Float8BlockScaling(),
    "mxfp8": ng.recipe.MXFP8BlockScaling(),
    "nvfp4": NVFP4,
}


def experts(device, dtype=torch.bfloat16, count=None, sizes=(IN, OUT), **options):
    sizes = {"num_gemms": count or len(COUNTS), "in_features": sizes[0], "out_features": sizes[1]}
    return build("GroupedLinear", device, dtype, **sizes | options)


def tokens(module, counts=COUNTS, seed=1):
    """Each expert's rows have a size of their own, which a shared scale would show."""
    sizes = torch.tensor([0.5 + index % 4 for index in range(len(counts))]).repeat_interleave(torch.tensor(counts))
    x = noise((sum(counts), module.in_features), seed) * sizes[:, None]
    return x.to(module.weight0.device, module.weight0.dtype)


class Loop(torch.nn.Module):
    """Dense layers that share a GroupedLinear's parameters, under the same names."""

    def __init__(self, grouped, **options):
        super().__init__()
        for name, parameter in grouped.named_parameters():
            self.register_parameter(name, parameter)
        layers = []
        for index in range(grouped.num_gemms):
            layer = ng.Linear(
                grouped.in_features, grouped.out_features, bias=grouped.use_bias, device="meta", **options
            )
            layer.weight = getattr(grouped, f"weight{index}")
            if grouped.use_bias:
                layer.bias = getattr(grouped, f"bias{index}")
            layers.append(layer)
        self.layers = tuple(layers)

    def forward(self, x, m_splits, **keywords):
        parts = zip(self.layers, x.split(list(m_splits)), strict=True)
        return torch.cat([layer(rows, **keywords) for layer, rows in parts])


def loop_bound(device, dtype=torch.bfloat16):
    """The operands are the same, so results differ by the order of sums, and on a GPU by its inexact FP8 sums."""
    return 1e-5 if (device, dtype) == ("cpu", torch.float32) else 4e-3
