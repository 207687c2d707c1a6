"""Features and fixed faults in Transformer Engine's release notes that no op's own tests single out."""

import pytest
import torch
from layer_harness import DELAYED, noise
from torch.utils._python_dispatch import TorchDispatchMode

import narrowgauge.torch as ng
from narrowgauge.recipe import NVFP4BlockScaling
from support import fp8
from support.passes import record_passes


def test_a_decoder_is_causal_in_its_own_tokens_and_sees_all_of_the_encoders(device):
    """1.2.1: the decoder had the wrong type of mask."""
    layer = ng.TransformerLayer(32, 64, 2, layer_type="decoder", device=device).eval()
    x, encoded = (noise((length, 1, 32), length, device=device).requires_grad_() for length in (5, 7))
    own, others = torch.autograd.grad(layer(x, encoder_output=encoded)[2].square().sum(), (x, encoded))
    assert own.flatten(1).any(1).tolist() == [True, True, True, False, False]
    assert others.flatten(1).any(1).all()


@pytest.mark.parametrize(("mask_type", "diagonal"), [("causal", 0), ("causal_bottom_right", 4)])
def test_each_causal_mask_keeps_its_corner_in_cross_attention(mask_type, diagonal, device):
    """FlashAttention 2.1 moved the diagonal. With equal scores, a query's output lists the keys that it sees."""
    attention = ng.DotProductAttention(1, 16, attn_mask_type=mask_type, attention_type="cross")
    zeros, values = torch.zeros(7, 1, 1, 16, device=device), torch.eye(7, 16, device=device).view(7, 1, 1, 16)
    seen = attention(zeros[:3].bfloat16(), zeros.bfloat16(), values.bfloat16())[:, 0, :7] > 0
    assert torch.equal(seen.cpu(), torch.ones(3, 7, dtype=torch.bool).tril(diagonal))


def test_a_compiled_layer_records_the_amaxes_of_its_inputs_in_order(device):
    """1.2.1: the compiler's rewrite of the history's roll corrupted it."""
    linear = ng.Linear(16, 16, device=device)
    compiled, amaxes = torch.compile(linear, fullgraph=True, backend="aot_eager"), [3.0, 40.0, 0.5]
    for amax in amaxes:
        with ng.autocast(recipe=DELAYED):
            y = compiled(torch.full((4, 16), amax, device=device))
        y.sum().backward()
    state = linear.fp8_meta["scaling_fwd"]
    assert state.amax_history[:, 0].tolist() == [0, *amaxes]
    assert state.scale[0].item() == fp8.current_scale(40, fp8.E4M3)


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*arguments, **(keywords or {}))


def test_the_hadamard_transform_has_no_matrix_to_make_or_send(device):
    """2.11 caches its matrix. Here it is part of the kernel, so a step only allocates results and arenas."""
    linear, x = ng.Linear(32, 32, device=device), noise((32, 32), 1, device=device)
    recipe = NVFP4BlockScaling(disable_stochastic_rounding=True)
    for _ in range(2):
        with record_passes() as passes, _Operators() as operators:
            with ng.autocast(recipe=recipe):
                y = linear(x)
            torch.autograd.grad(y, linear.weight, x)
    assert (passes.forward("Linear"), passes.backward("Linear")) == (["nvfp4"], 1)
    assert operators.names <= {"empty", "empty_strided", "new_empty", "detach"}
