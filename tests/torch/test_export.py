"""`torch.export`: programs that need neither their modules nor the process that made them."""

import io
import subprocess
import sys

import pytest
import torch
from compile_harness import BLOCK_RECIPES, state_of, trained
from layer_harness import CLIPPING, CURRENT, HIDDEN, SHAPE, assert_same_bits, build, noise, quantizing, step
from torch.export import Dim

import narrowgauge.torch as ng
from narrowgauge.recipe import CustomRecipe

SIZES = ({0: Dim("length"), 1: Dim("batch")},)


class Model(torch.nn.Module):
    def __init__(self, device, recipe=None):
        super().__init__()
        self.recipe = recipe
        self.attention = build("TransformerLayer", device, hidden_dropout=0.1)
        self.hyena = ng.HyenaLayer(HIDDEN, 96, "medium", input_format="sbhd", device=device)
        self.rope = ng.RotaryPositionEmbedding(16).to(device)
        self.norm = ng.RMSNorm(HIDDEN, device=device)

    def forward(self, x):
        with quantizing(self.recipe):
            x = self.hyena(self.attention(x, rotary_pos_emb=self.rope(x.shape[0])))
        signal = ng.rearrange(self.norm(x), False)
        return ng.causal_conv1d(signal, self.hyena.mixer.projection_weight[:HIDDEN], tap_order="fir")


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file)


FRESH_PROCESS = """
import sys, torch, narrowgauge.torch
assert not {"torch._dynamo", "onnx", "onnx_ir", "onnxscript"} & {*sys.modules}
x, expected = torch.load(sys.argv[2])
with torch.no_grad():
    assert torch.equal(torch.export.load(sys.argv[1]).module()(x), expected)
"""


def test_a_saved_program_runs_in_a_fresh_process_with_the_scales_that_it_had(device, tmp_path):
    model = Model(device, CLIPPING)
    model(noise(SHAPE, 0, device=device)).sum().backward()
    model.eval()
    before = state_of(model)
    program = torch.export.export(model, (noise(SHAPE, 0, device=device),), dynamic_shapes=SIZES)
    x = noise((9, 5, HIDDEN), 1, device=device)
    y = program.module()(x)
    assert_same_bits(state_of(model), before)
    with pytest.raises(NotImplementedError, match=r"HyenaLayer: it was exported with delayed scaling.*no_grad"):
        y.sum().backward()

    torch.export.save(program, tmp_path / "model.pt2")
    with torch.no_grad():
        torch.save((x, model(x)), tmp_path / "case.pt")
    subprocess.run([sys.executable, "-c", FRESH_PROCESS, tmp_path / "model.pt2", tmp_path / "case.pt"], check=True)


@pytest.mark.parametrize("strict", [False, True])
def test_a_loaded_program_trains_as_its_model_does(strict, device):
    model = Model(device, CURRENT)
    program = torch.export.export(model, (noise(SHAPE, 0, device=device),), dynamic_shapes=SIZES, strict=strict)
    loaded, results = reloaded(program).module(), []
    for each in (loaded, model):
        torch.manual_seed(1)
        results.append(step(each, noise((7, 2, HIDDEN), 1, device=device)))
    assert_same_bits(*results)


def test_a_program_is_decomposed_and_compiled_with_its_passes_whole(device):
    layer, x = build("LayerNormMLP", device), trained(SHAPE, 0, device)
    with quantizing(BLOCK_RECIPES["mxfp8"]):
        program = torch.export.export(layer, (x,), dynamic_shapes=SIZES).run_decompositions()
    ours = [node.target for node in program.graph.nodes if "narrowgauge" in str(node.target)]
    assert ours == [torch.ops.narrowgauge.run.default]
    module = program.module()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_same_bits(step(module, x, through=compiled), step(layer, x, BLOCK_RECIPES["mxfp8"]))


def test_quantized_weights_are_exported_as_codes(device):
    with ng.quantized_model_init(recipe=CURRENT):
        layer = ng.Linear(HIDDEN, 96, device=device)
    x = noise(SHAPE, 0, device=device)
    with torch.no_grad(), quantizing(CURRENT):
        program, expected = torch.export.export(layer, (x,)), layer(x)
    assert torch.equal(reloaded(program).module()(x), expected)


def test_what_a_program_cannot_hold_is_refused(device):
    class Halves(ng.Quantizer):
        def quantize_impl(self, tensor):
            return tensor.half().float()

    x = noise(SHAPE, 0, device=device)
    refusal = pytest.raises(NotImplementedError, match=r"Linear: the recipe has a quantizer that is written in Python")
    with refusal, quantizing(CustomRecipe(qfactory=lambda role: Halves())):
        torch.export.export(build("Linear", device), (x,))

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = build("MultiheadAttention", device, layer_number=1)

        def forward(self, x):
            return self.layer(x, inference_params=cache)

    cache = ng.InferenceParams(3, 16, 4, 16, torch.float32, device=device)
    with pytest.raises(NotImplementedError, match=r"inference_params is given, which cannot be exported"):
        torch.export.export(Decoder(), (x,))


@pytest.mark.parametrize(
    "kind",
    [
        "_specs.FuturePass",
        "_specs.future.Pass",
        "_specs.Norm",
        "_specs.UNQUANTIZED",
        "torch._blocks.Product",
        "_specs.Callable",
    ],
)
def test_an_outline_can_name_only_known_descriptions(kind):
    with pytest.raises(ValueError, match=r"which this version does not know. Export the program again"):
        torch.ops.narrowgauge.run(f'{{"version": 1, "outline": {{"": "{kind}"}}}}', [torch.zeros(1)], [], [])
