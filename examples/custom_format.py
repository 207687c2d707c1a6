"""Defines a number format, 4-bit integers with a scale for each row, and trains a layer with it."""

import torch

import narrowgauge.torch as ng


class Int4Storage(ng.QuantizedTensorStorage):
    def __init__(self, matrix: torch.Tensor) -> None:
        self.step = matrix.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 7
        # Uniform noise before the floor makes the rounding unbiased.
        self.codes = (matrix / self.step + torch.rand_like(matrix)).floor().clamp(-7, 7).to(torch.int8)

    def dequantize(self, *, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return (self.codes * self.step).to(dtype)


class Int4Quantizer(ng.Quantizer):
    def quantize_impl(self, tensor: torch.Tensor) -> Int4Storage:
        return Int4Storage(tensor.float())


torch.manual_seed(0)
recipe = ng.recipe.CustomRecipe(qfactory=lambda role: Int4Quantizer())
model = ng.LayerNormMLP(32, 128)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for step in range(201):
    x = torch.randn(128, 32, device=model.fc2_bias.device)
    with ng.autocast(recipe=recipe):
        loss = torch.nn.functional.mse_loss(model(x), x.roll(1, -1).tanh())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
