"""A small model and a task for it, with which training frameworks are compared with plain PyTorch."""

import torch
import torch.nn.functional as F

STEPS = 30


def make_model():
    """The same weights each time, from whatever classes `torch.nn` holds now."""
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 16, bias=False))


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


def make_batch(device):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(128, 32, generator=generator)
    return x.to(device), (x @ torch.randn(32, 16, generator=generator) / 32**0.5).to(device)


def train(model, optimizer, batch, backward=torch.Tensor.backward):
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = F.mse_loss(model(batch[0]).to(batch[1].dtype), batch[1])
        backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_follows_float64(losses):
    model = make_model().double()
    exact = train(model, make_optimizer(model), [each.double() for each in make_batch("cpu")])
    assert exact[-1] < exact[0] / 5
    # An FP8 operand is off by up to 6%, and a gradient by 12%, which mostly averages out.
    torch.testing.assert_close(losses, exact, rtol=0.1, atol=0)
