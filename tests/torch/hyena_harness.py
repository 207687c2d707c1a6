"""HyenaLayer in plain float64 PyTorch, with every convolution as a direct sum; and a `Subject` that uses it."""

import torch
from layer_harness import FFN, HIDDEN, Subject, noise
from layer_reference import Reference
from torch.nn import functional

KINDS = ["short", "medium", "long"]
BATCH, LENGTH = 3, 40
SHAPE = (BATCH, LENGTH, HIDDEN)


def convolve(x, taps):
    """y[t] = sum of taps[j] * x[t - j] on [batch, channels, length]. Channels share the rows of `taps` in groups."""
    taps = taps.repeat_interleave(x.shape[1] // len(taps), 0)
    padded = functional.pad(x, (taps.shape[1], 0))
    return functional.conv1d(padded, taps.flip(-1)[:, None], groups=len(taps))[..., 1:]


def mix(x, tensors):
    """The mixer whose state dict is `tensors`."""
    query, key, value = convolve(x, tensors["projection_weight"]).unflatten(1, (-1, 3)).unbind(2)
    if "log_rates" in tensors:
        powers = torch.exp(-tensors["log_rates"].exp()[..., None] * torch.arange(max(x.shape[-1], 1)))
        taps = (tensors["residues"][..., None] * powers).sum(1)
    else:
        taps = tensors["weight"] * tensors.get("decay", 1)
    skip = tensors["skip"][:, None] if "skip" in tensors else 0
    return query * (convolve(key * value, taps) + skip * key * value)


class HyenaReference(Reference):
    def __call__(self, kind, x):
        self.options = {"normalization": "RMSNorm", "activation": "geglu"} | self.options
        x = self._stored(x)
        to_signal, back = ((1, 2, 0), (2, 0, 1)) if self.options.get("input_format") == "sbhd" else [(0, 2, 1)] * 2
        (projected,) = self._linear(x, "layernorm_qkv.", True)
        mixer = {name.removeprefix("mixer."): t for name, t in self.parameters.items() if name.startswith("mixer.")}
        mixed = self._stored(mix(self._stored(projected).permute(to_signal), mixer))
        x = self._stored(x + self._linear(mixed.permute(back), "proj.", False)[0])
        return [self._stored(x + self._mlp(x, "layernorm_mlp.")[0])]


class Hyena(Subject):
    reference = HyenaReference

    def __init__(self, kind, device, dtype=torch.float32, **options):
        super().__init__(
            "HyenaLayer", device, dtype, **{"hidden_size": HIDDEN, "ffn_hidden_size": FFN, "kind": kind} | options
        )
        if kind == "long":  # Poles that remember for about one step to about a hundred.
            log_rates = self.module.mixer.log_rates
            log_rates.data.copy_(noise(log_rates.shape, 7) - 2.5)

    def input(self, shape=SHAPE, seed=1):
        return super().input(shape, seed)


def streamed(layer, sizes, axis=1):
    """A function that feeds its input to `layer` in chunks of these sizes."""

    def run(x):
        state, outputs = None, []
        for chunk in x.split(sizes, axis):
            output, state = layer(chunk, initial_state=state, return_state=True)
            outputs.append(output)
        return torch.cat(outputs, axis)

    return run
