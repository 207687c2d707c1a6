"""The mixers that `swap_operators` installs, against float64. Vortex needs a GPU, so only its attributes are here.

tests/clients/test_vortex.py has the real model.
"""

from types import SimpleNamespace

import pytest
import torch

from narrowgauge.compat.vortex import stream, swap_operators
from support.direct_conv import exact_b2b
from support.modal import make_modes
from support.served_convs import assert_near, modal_filter

HIDDEN, LENGTH = 8, 150


class HyenaCascade(torch.nn.Module):
    config = SimpleNamespace(interleave=True)
    column_split_hyena = hyena_flip_x1x2 = False
    short_filter_bias = long_fir_threshold = D = None
    layer_idx = 0

    def __init__(self, taps):
        super().__init__()
        tensors = {"short_filter_weight": torch.randn(3 * HIDDEN, 1, 3)}
        if taps:
            tensors["h"] = torch.randn(2, 1, taps)
        else:
            log_poles, residues = make_modes(HIDDEN, 16)
            tensors |= {"log_poles": log_poles[..., None], "residues": residues}
        if taps != 7:
            tensors["D"] = torch.randn(HIDDEN)
        self._parameters.update({name: torch.nn.Parameter(tensor) for name, tensor in tensors.items()})


class StripedHyena(torch.nn.Module):
    def __init__(self, *cascades):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.ModuleDict({"filter": cascade}) for cascade in cascades)


@pytest.mark.parametrize("taps", [7, 128, None], ids=["short", "medium", "long"])
def test_one_pass_and_chunks(device, taps):
    model, u = StripedHyena(HyenaCascade(taps)), torch.randn(2, LENGTH, 3 * HIDDEN)
    weights = {name: tensor.double() for name, tensor in model.blocks[0].filter.state_dict().items()}
    if taps:
        h = weights["h"][:, 0].flip(-1) if taps == 7 else weights["h"][:, 0]
    else:
        h = modal_filter(weights["log_poles"][..., 0], weights["residues"], LENGTH)
    exact = exact_b2b(u.double().mT, weights["short_filter_weight"][:, 0].flip(-1), h, weights.get("D")).mT

    swap_operators(model.to(device))
    mixer, u = model.blocks[0].filter, u.to(device)
    assert list(mixer.state_dict()) == list(weights)
    assert_near(mixer(u)[0], exact, 1e-5)
    cache = SimpleNamespace(fir_state_dict={}, fir_inner_state_dict={}, state_dict={})
    assert_near(torch.cat([mixer(chunk, cache)[0] for chunk in u.split([1, 140, 1, 8], 1)], 1), exact, 1e-5)

    swap_operators(model)
    assert model.blocks[0].filter is mixer


def test_a_model_that_is_refused_is_left_whole():
    model = StripedHyena(HyenaCascade(7), HyenaCascade(7))
    model.blocks[1].filter.config = SimpleNamespace(interleave=False)
    with pytest.raises(NotImplementedError, match="swap_operators: the model's interleave is False"):
        swap_operators(model)
    assert isinstance(model.blocks[0].filter, HyenaCascade)


def test_bad_input():
    model, tokens = StripedHyena(HyenaCascade(7)), torch.zeros(1, 4, dtype=torch.int64)
    with pytest.raises(TypeError, match="swap_operators: model is of type ModuleList"):
        swap_operators(model.blocks)
    with pytest.raises(ValueError, match="Call swap_operators first"):
        stream(model, tokens)
    swap_operators(model)
    with pytest.raises(ValueError, match=r"stream: tokens is a tensor of shape \[4\]"):
        stream(model, tokens[0])
    with pytest.raises(ValueError, match="stream: chunk_size is 0"):
        stream(model, tokens, chunk_size=0)
    with pytest.raises(ValueError, match="stream: layer_names has 'head'"):
        stream(model, tokens, layer_names=["head"])
    with pytest.raises(TypeError, match="stream: layer_names is 'blocks'"):
        stream(model, tokens, layer_names="blocks")
