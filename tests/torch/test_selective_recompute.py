"""`LayerNormMLP(checkpoint=True)` and `checkpoint_core_attention` keep less for backward, and change no bit."""

import copy
import functools

import pytest
import torch
from layer_harness import (
    BATCH,
    FFN,
    HEADS,
    HIDDEN,
    LENGTH,
    LLAMA,
    SHAPE,
    Subject,
    assert_same_bits,
    build,
    noise,
    quantizing,
)
from memory_harness import DELAYED, RECIPES, hyena, plainly, saved_bytes, stack, train, transformer

import narrowgauge.torch as ng
from narrowgauge import _native
from narrowgauge.torch import _plans

BF16 = torch.bfloat16
MIB = 1 << 20
TOKENS = LENGTH * BATCH


def recomputing(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, ng.LayerNormMLP | ng.GroupedMLP):
            module.checkpoint = True
    return model


def assert_unchanged(model, recipe, run=plainly, attends=True, **options):
    both = functools.partial(run, checkpoint_core_attention=True) if attends else run
    assert_same_bits(train(recomputing(model), recipe, both, **options), train(model, recipe, run, **options))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("caches", [False, True])
def test_every_recipe(recipe, caches, device):
    assert_unchanged(stack(transformer(device)), RECIPES[recipe], caches=caches, order="forwards first")


def test_against_float64(device):
    subject = Subject("TransformerLayer", device, checkpoint_mlp=True)
    subject.check_steps(DELAYED, through=functools.partial(subject.module, checkpoint_core_attention=True))


@pytest.mark.parametrize("recipe", ["delayed_mha", "current"])
@pytest.mark.parametrize(
    "options",
    [
        LLAMA | {"qk_norm_type": "RMSNorm"},
        {"apply_residual_connection_post_layernorm": True, "softmax_type": "learnable"},
        {"parallel_attention_mlp": True},
        {"layer_type": "decoder", "output_layernorm": True},
    ],
    ids=["llama", "post_norm", "parallel", "decoder"],
)
def test_kinds_of_layer(options, recipe, device):
    keywords = {"rotary_pos_emb": ng.RotaryPositionEmbedding(HIDDEN // HEADS).to(device)(LENGTH)}
    if "layer_type" in options:
        keywords["encoder_output"] = noise(SHAPE, 9, BF16, device)
    assert_unchanged(stack(transformer(device, **options)), RECIPES[recipe], functools.partial(plainly, **keywords))


@pytest.mark.parametrize(
    "trained", ["qkv.query_weight", "proj.weight", "fc1_bias", "fc2_weight", "fc2_bias", "norm_weight"]
)
def test_few_parameters_train_and_the_input_does_not(trained, device):
    model = stack(transformer(device))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith(trained))
    assert_unchanged(model, RECIPES["delayed_mha"], lambda m, x, **keywords: plainly(m, x.detach(), **keywords))


@pytest.mark.parametrize("recipe", ["delayed", "block", "nvfp4"])
def test_quantized_weights(recipe, device):
    with ng.quantized_model_init(recipe=RECIPES[recipe]):
        model = stack(ng.LayerNormMLP(HIDDEN, FFN, params_dtype=BF16, device=device))
    assert_unchanged(model, RECIPES[recipe], attends=False, steps=1)


def test_a_quantizer_in_python(device):
    class Coarse(ng.Float8CurrentScalingQuantizer):
        pass

    recipe = ng.recipe.CustomRecipe(qfactory=lambda role: Coarse(torch.float8_e5m2))
    assert_unchanged(stack(transformer(device)), recipe)


def test_delayed_weight_gradients_under_pytorchs_autocast(device):
    results = []
    for checkpoint in (True, False):
        module = build("LayerNormMLP", device, delay_wgrad_compute=True, checkpoint=checkpoint)
        x = noise(SHAPE, 1, device=device).requires_grad_()
        with torch.autocast(x.device.type, BF16), quantizing(DELAYED):
            y = module(x)
        y.float().square().sum().backward()
        module.backward_dw()
        results.append({name: leaf.grad for name, leaf in (("x", x), *module.named_parameters())})
    assert_same_bits(*results)


@pytest.mark.parametrize("recipe", ["plain", "delayed", "block"])
def test_experts_and_hyena(recipe, device):
    def run(layers, x, **keywords):
        return layers[1](layers[0](x, **keywords).flatten(0, 1), [20, 0, 28], **keywords)

    model = stack(hyena(device), ng.GroupedMLP(3, HIDDEN, FFN, activation="swiglu", params_dtype=BF16, device=device))
    assert_unchanged(model, RECIPES[recipe], run, attends=False, caches=True)


@pytest.mark.parametrize(("recipe", "codes"), [("plain", False), ("delayed_dpa", True), ("current_mha", True)])
def test_attention_alone_with_packed_sequences_and_the_largest_scores(recipe, codes, device):
    def run(layers, x, **keywords):
        heads = layers[0](x).view(TOKENS, HEADS, -1)
        offsets = torch.tensor([0, 10, TOKENS], dtype=torch.int32, device=device)
        out, largest = layers[1](heads, heads, heads, cu_seqlens_q=offsets, fp8_output=codes, **keywords)
        return (out.dequantize() if codes else out) * largest.sum()

    core = ng.DotProductAttention(HEADS, 16, None, 0.1, "thd", "padding_causal", return_max_logit=True)
    assert_unchanged(stack(build("Linear", device, BF16, out_features=HIDDEN), core), RECIPES[recipe], run)


@pytest.mark.parametrize("reentrant", [False, True])
def test_within_a_checkpoint_and_offloaded(reentrant, device):
    context, synchronize = ng.get_cpu_offload_context(True, 1, 2)

    def run(layers, x):
        with context:
            x = layers[0](x, checkpoint_core_attention=True)
        x = synchronize(x)
        with context:
            x = ng.checkpoint(layers[1], x, checkpoint_core_attention=True, use_reentrant=reentrant)
        return synchronize(x)

    model = stack(transformer(device), transformer(device))
    assert_same_bits(train(recomputing(model), DELAYED, run), train(model, DELAYED))


def test_within_a_checkpoint_that_is_compiled(device):
    def run(layers, x):
        return ng.checkpoint(layers[0], x, checkpoint_core_attention=True)

    model = stack(transformer(device, hidden_dropout=0.0, attention_dropout=0.0))
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_same_bits(train(recomputing(model), DELAYED, compiled), train(model, DELAYED))


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: ng.LayerNormMLP(HIDDEN, FFN, checkpoint=True, **options),
        lambda **options: ng.TransformerLayer(HIDDEN, FFN, HEADS, checkpoint_mlp=True, **options).layernorm_mlp,
        lambda **options: ng.HyenaLayer(HIDDEN, FFN, "short", checkpoint_mlp=True, **options).layernorm_mlp,
        lambda **options: functools.partial(
            ng.GroupedMLP(1, HIDDEN, FFN, checkpoint=True, **options), m_splits=[TOKENS]
        ),
    ],
)
def test_an_mlp_keeps_its_input_and_some_scales(make, device):
    module, x = make(device=device), noise((TOKENS, HIDDEN), 1, device=device).requires_grad_()
    with quantizing(DELAYED), saved_bytes(x) as sizes:
        module(x)
    assert 0 < sum(sizes.values()) <= 2048


@pytest.mark.parametrize("hooked", [False, True])
def test_attention_keeps_its_heads_and_the_input(hooked, device):
    module, x = build("MultiheadAttention", device), noise(SHAPE, 1, device=device).requires_grad_()
    if hooked:
        module.proj.register_forward_hook(lambda *_: None)
    with saved_bytes(x) as sizes:
        module(x, checkpoint_core_attention=True)
    assert sum(sizes.values()) == (3 + hooked) * x.nbytes  # A projection that runs alone keeps its own input.


def large_layer_holds(device, recomputes, **options):
    """The MiB that it saves, its input among them. Weights keep whatever their memory held."""
    options = LLAMA | {"num_gqa_groups": 8, "hidden_dropout": 0.0, "attention_dropout": 0.0} | options
    layer = ng.TransformerLayer(4096, 14336, 32, params_dtype=BF16, device=device, checkpoint_mlp=recomputes, **options)
    x = torch.empty(2, 4096, 4096, dtype=BF16, device=device, requires_grad=True)
    angles = torch.zeros(4096, 1, 1, 128, device=device)
    with quantizing(DELAYED), saved_bytes() as sizes:
        layer(x, rotary_pos_emb=angles, checkpoint_core_attention=recomputes)
    return sum(sizes.values()) / MIB


@pytest.mark.parametrize(("recomputes", "least", "most"), [(False, 900, 1089), (True, 256, 400)])
def test_what_a_large_layer_holds(recomputes, least, most, device, monkeypatch):
    """On the CPU it is planned and not run, so its memory is never touched."""
    make = _plans.Plan.__init__

    def without_running(self, *arguments):
        make(self, *arguments)
        self._run = lambda *slots: 1

    if torch.device(device).type == "cpu":
        monkeypatch.setattr(_plans.Plan, "__init__", without_running)
        monkeypatch.setattr(_native, "plans", {})
    unwritten = dict.fromkeys(("init_method", "output_layer_init_method"), lambda weight: None)
    assert least <= large_layer_holds(device, recomputes, **unwritten) <= most
