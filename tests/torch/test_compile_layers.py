"""Modules under `torch.compile(fullgraph=True)`. The eager ones, which other tests hold to float64, give the values."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from compile_harness import BLOCK_RECIPES, Twins, call, outcome, state_of, trained
from layer_harness import (
    CLIPPING,
    CURRENT,
    DELAYED,
    HEAD_SIZE,
    HEADS,
    HIDDEN,
    LLAMA,
    SHAPE,
    assert_same_bits,
    build,
    deterministic,
    noise,
    quantizing,
)
from torch.nn.utils import parametrize
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import narrowgauge.torch as ng
from narrowgauge.recipe import CustomRecipe, DelayedScaling, Float8CurrentScaling
from narrowgauge.torch import debug, ops

DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}


def hyena(device, kind="medium"):
    return ng.HyenaLayer(HIDDEN, 96, kind, device=device)


def steps(twins, device, recipe=None, count=3, shape=SHAPE):
    for seed in range(count):
        twins.step(trained(shape, seed, device), recipe=recipe)


def test_transformer_layer_has_one_graph_for_every_step_and_size(device):
    rope = ng.RotaryPositionEmbedding(HEAD_SIZE).to(device)

    def run(layer, x):
        return layer(x * 2, rotary_pos_emb=rope(x.shape[1])) / 2

    twins = Twins(run, build("TransformerLayer", device, **LLAMA, **DROPOUT), dynamic=True)
    for seed, (batch, length) in enumerate([(3, 16), (3, 16), (2, 40), (5, 7), (4, 4)]):
        twins.step(trained((batch, length, HIDDEN), seed, device), recipe=DELAYED)
    assert twins.compilations == 1


def test_hyena_layer_has_one_graph_for_every_step_and_size(device):
    def run(layer, x):
        with ng.autocast(recipe=DelayedScaling(margin=1, amax_history_len=2)):
            y, state = layer(x, return_state=True)
            return layer(y, initial_state=state)

    twins = Twins(run, hyena(device, "long"), dynamic=True)
    for seed, (batch, length) in enumerate([(3, 16), (3, 16), (2, 40), (5, 7)]):
        twins.step(trained((batch, length, HIDDEN), seed, device))
    assert twins.compilations == 1


def test_sizes_that_are_equal_when_traced_are_told_apart(device):
    twins = Twins(model=build("LayerNormLinear", device, return_layernorm_output=True))
    x = trained((HIDDEN, HIDDEN, HIDDEN), 0, device)
    with torch.compiler.config.patch(dynamic_sources="L['arguments'][0]"):
        twins.step(x)
    twins.step(trained((3, 5, HIDDEN), 0, device))
    assert twins.compilations == 1


@pytest.mark.parametrize("name", ["current", *BLOCK_RECIPES])
def test_recipes(name, device):
    twins = Twins(model=build("LayerNormMLP", device))
    steps(twins, device, BLOCK_RECIPES.get(name, CURRENT), count=2)
    assert twins.compilations == 1


def test_recipes_that_are_built_within_the_graph(device):
    def run(layer, x):
        for recipe in (
            ng.recipe.NVFP4BlockScaling(disable_stochastic_rounding=True),
            ng.recipe.Float8BlockScaling(),
            Float8CurrentScaling(fp8_quant_fwd_inp=ng.recipe.QParams(amax_epsilon=99.0)),
        ):
            with ng.autocast(recipe=recipe):
                x = layer(x)
        return x

    steps(Twins(run, build("Linear", device, out_features=HIDDEN), backend="eager"), device, count=1)
    # Tracing has changed no default of later recipes.
    assert Float8CurrentScaling().fp8_quant_fwd_inp == ng.recipe.QParams()
    assert ng.recipe.NVFP4BlockScaling().fp4_quant_fwd_weight == ng.recipe.QParams(fp4_2d_quantization=True)


def test_a_python_quantizer_runs_within_the_graph(device):
    class Coarse(ng.Quantizer):
        def quantize_impl(self, tensor):
            return (tensor * 4).round() / 4

    steps(Twins(model=build("Linear", device)), device, CustomRecipe(qfactory=lambda role: Coarse()), count=1)


def test_layers_of_one_kind_share_a_graph_and_keep_their_own_scales(device):
    layers = [build("Linear", device, out_features=HIDDEN, name=f"layer {i}") for i in range(3)]
    layers[2] = pickle.loads(pickle.dumps(layers[2]))
    twins = Twins(model=torch.nn.Sequential(*layers))
    compiled = twins.compiled

    def each_by_itself(model, x):
        for layer in model:
            x = compiled(layer, x)
        return x

    twins.compiled = each_by_itself
    steps(twins, device, DELAYED)
    assert twins.compilations == 1


def test_layers_whose_settings_differ_share_no_graph(device):
    twins, x = Twins(model=build("LayerNormLinear", device)), trained(SHAPE, 0, device)
    twins.step(x)
    twins.model, twins.twin = (build("LayerNormLinear", device, eps=0.5) for _ in range(2))
    twins.step(x)
    assert twins.compilations == 2


def test_changes_of_recipe_mode_and_attributes_are_followed(device):
    twins, x = Twins(model=build("LayerNormLinear", device)), trained(SHAPE, 0, device)
    for recipe in (DELAYED, None, DelayedScaling(amax_history_len=4), None):
        twins.step(x, recipe=recipe)
    assert twins.compilations == 2
    for layer in (twins.model, twins.twin):
        layer.return_layernorm_output, layer.eps = True, 0.5
    assert "output 1" in twins.step(x)
    with torch.no_grad():
        twins.step(x, recipe=DELAYED)


def test_nested_contexts_calibration_and_pytorchs_autocast(device):
    def run(model, x, recipe):
        with ng.autocast(recipe=recipe), torch.autocast(device, torch.bfloat16):
            x = model[0](x)
            with ng.autocast(enabled=False, calibrating=True, recipe=recipe):
                x = model[1](x)
            with torch.no_grad():
                frozen = model[0](x)
            return model[2](x) + frozen

    twins = Twins(run, torch.nn.ModuleList(build("Linear", device, out_features=HIDDEN) for _ in range(3)))
    for seed in range(3):  # An equal recipe is the same to the graph.
        assert twins.step(trained(SHAPE, seed, device), copy.copy(CLIPPING))["output 0"].dtype is torch.bfloat16
    assert twins.compilations == 1


def test_two_forward_passes_before_their_backward_ones(device):
    twins = Twins(model=build("LayerNormMLP", device))
    for function, layer in ((twins.compiled, twins.model), (call, twins.twin)):
        outputs = []
        for seed in range(2):
            with quantizing(CLIPPING):
                outputs.append(function(layer, trained(SHAPE, seed, device)))
        for y in outputs:
            y.square().sum().backward(retain_graph=True)
        outputs[0].sum().backward()
    assert_same_bits(state_of(twins.model), state_of(twins.twin))


def with_main_grads(layer):
    for weight in layer.parameters():
        if weight.ndim == 2:
            weight.main_grad = torch.ones_like(weight)
    return layer


def test_weight_caching_and_main_grad(device):
    layer = build("TransformerLayer", device, fuse_wgrad_accumulation=True)
    twin = with_main_grads(copy.deepcopy(layer))
    twins = Twins(lambda layer, x, first: layer(x, is_first_microbatch=first), with_main_grads(layer), twin=twin)
    for seed, first in enumerate([True, False, False, True, False]):
        found = twins.step(trained(SHAPE, seed, device), first, recipe=DELAYED)
        for each in (layer, twin):  # Only a first microbatch sees this.
            each.layernorm_mlp.fc1_weight.data *= 1.5
    assert "layernorm_mlp.fc1_weight.grad" not in found
    assert twins.compilations == 2


def test_a_backward_pass_whose_only_work_is_main_grad_is_kept(device):
    layer = build("Linear", device, bias=False, fuse_wgrad_accumulation=True)
    twins = Twins(model=with_main_grads(layer), twin=with_main_grads(copy.deepcopy(layer)))
    assert not torch.equal(
        twins.step(noise(SHAPE, 0, device=device))["weight.main_grad"], torch.ones_like(layer.weight)
    )
    layer.weight.grad_added_to_main_grad = False
    with pytest.raises(RuntimeError, match=r"Linear: a weight has been given grad_added_to_main_grad.*reset"):
        twins.step(noise(SHAPE, 0, device=device))
    torch.compiler.reset()
    twins.compiled(layer, noise(SHAPE, 0, device=device)).sum().backward()
    assert layer.weight.grad is not None
    assert layer.weight.grad_added_to_main_grad


def test_delayed_weight_gradients_and_frozen_parts(device):
    def layers():
        split = build("Linear", device, in_features=96, parameters_split={"a": 8, "b": 3, "c": 85})
        split.b_weight.requires_grad_(False)
        split.a_bias.requires_grad_(False)
        return torch.nn.Sequential(build("Linear", device, delay_wgrad_compute=True), split)

    twins = Twins(model=layers(), twin=layers())
    assert "0.weight.grad" not in twins.step(trained(SHAPE, 0, device))
    for model in (twins.model, twins.twin):
        model[0].backward_dw()
    assert_same_bits(state_of(twins.model), state_of(twins.twin))
    assert twins.model[0].weight.grad is not None


@pytest.mark.parametrize("recipe", [DELAYED, BLOCK_RECIPES["block"]], ids=["delayed", "block"])
def test_quantized_weights(recipe, device):
    with ng.quantized_model_init(recipe=recipe):
        layers = [ng.LayerNormMLP(HIDDEN, 96, device=device) for _ in range(2)]
    twins = Twins(model=layers[0])
    for seed in range(2):
        twins.step(trained(SHAPE, seed, device), recipe=recipe)
        for layer in (twins.model, twins.twin):
            with torch.no_grad():
                layer.fc1_weight.add_(layer.fc1_weight.grad, alpha=-0.01)
    twins.model, twins.twin = layers[1], copy.deepcopy(layers[1])
    twins.step(trained(SHAPE, 0, device), recipe=recipe)
    assert twins.compilations == 1


def test_converted_hooked_and_parametrized_layers(device):
    class Doubled(torch.nn.Module):
        def forward(self, weight):
            return 2 * weight

    def model():
        torch.manual_seed(0)
        plain = torch.nn.Sequential(torch.nn.Linear(HIDDEN, HIDDEN), torch.nn.GELU(), torch.nn.Linear(HIDDEN, HIDDEN))
        layer = build("TransformerLayer", device)
        layer.self_attention.core_attention.register_forward_hook(lambda module, arguments, output: output * 3)
        parametrize.register_parametrization(layer.layernorm_mlp, "fc1_weight", Doubled())
        ng.convert(plain.to(device), min_size=0)
        return torch.nn.Sequential(plain, layer)

    twins = Twins(model=model(), twin=model())
    assert isinstance(twins.model[0][0], ng.Linear)
    steps(twins, device, DELAYED, count=2)
    assert twins.compilations == 1


def test_functional_call_within_the_graph(device):
    def run(layer, x, weight):
        return torch.func.functional_call(layer, {"weight": weight * 2}, x)

    layer = build("Linear", device)
    Twins(run, layer).step(trained(SHAPE, 0, device), trained(layer.weight.shape, 1, device), recipe=CURRENT)


def test_sequential(device):
    model = ops.Sequential(
        ops.MakeExtraOutput(),
        ops.RMSNorm(HIDDEN, device=device),
        ops.Linear(HIDDEN, 2 * HIDDEN, device=device),
        ops.SwiGLU(),
        torch.nn.Tanh(),
        ops.Linear(HIDDEN, HIDDEN, device=device),
        ops.Dropout(0.1),
        ops.AddExtraInput(),
    )
    twins = Twins(model=model, dynamic=True)
    for seed, rows in enumerate((8, 8, 21)):
        twins.step(trained((rows, HIDDEN), seed, device), trained((rows, HIDDEN), 9, device), recipe=DELAYED)
    assert twins.compilations == 1


def test_decoder_with_padding_and_fp8_attention(device):
    def run(layer, x, memory, mask):
        return layer(x, encoder_output=memory, enc_dec_attn_mask=(None, mask))

    layer = build("TransformerLayer", device, layer_type="decoder", enc_dec_attn_mask_type="padding")
    twins = Twins(run, layer, dynamic=True)
    for seed, (batch, length, keys) in enumerate([(3, 16, 9), (2, 5, 12)]):
        mask = (torch.arange(keys) >= torch.arange(4, 4 + batch)[:, None]).view(batch, 1, 1, keys).to(device)
        x, memory = trained((length, batch, HIDDEN), seed, device), trained((keys, batch, HIDDEN), 7, device)
        twins.step(x, memory, mask, recipe=DelayedScaling(amax_history_len=2, fp8_dpa=True))
    assert twins.compilations == 1


def test_packed_attention_and_its_largest_logits(device):
    def run(core, qkv, offsets, longest):
        return core(*qkv.unbind(1), cu_seqlens_q=offsets, max_seqlen_q=longest)

    core = ng.DotProductAttention(HEADS, HEAD_SIZE, qkv_format="thd", attn_mask_type="padding", return_max_logit=True)
    twins = Twins(run, core, dynamic=True)
    for seed, ends in enumerate([[0, 5, 6, 9, 12], [0, 3, 30, 37]]):
        offsets = torch.tensor(ends, dtype=torch.int32, device=device)
        twins.step(trained((ends[-1], 3, HEADS, HEAD_SIZE), seed, device), offsets, int(offsets.diff().max()))
    assert twins.compilations == 1


def saving_only_tanh(context, op, *arguments, **keywords):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.tanh.default else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("selective", [False, True])
@pytest.mark.unsanitized
def test_checkpoint_within_the_graph_recomputes_from_the_same_scales_and_masks(selective, device):
    def contexts():
        return create_selective_checkpoint_contexts(saving_only_tanh)

    def region(layer, x):
        with ng.autocast(recipe=CLIPPING):
            return layer(layer(x).tanh()).sin()

    def run(layer, x):
        return checkpoint(region, layer, x, use_reentrant=False, **({"context_fn": contexts} if selective else {}))

    twins = Twins(run, build("TransformerLayer", device, **DROPOUT))
    twins.function = region
    steps(twins, device)
    assert twins.compilations == 1

    with deterministic(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        outcome(twins.compiled, twins.model, [trained(SHAPE, 0, device)])
    names = [event.name for event in profile.events()]
    assert [names.count(f"narrowgauge::{name}") for name in ("start_forward", "take", "start_backward")] == [2, 6, 2]


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("recipe", [CLIPPING, CURRENT], ids=["delayed", "current"])
def test_checkpoint_around_the_graph_repeats_it_under_its_first_recipe(recipe, use_reentrant, device):
    twins = Twins(model=build("LayerNormMLP", device))
    steps(twins, device, recipe, count=1)
    compiled = twins.compiled
    twins.compiled = lambda layer, x: checkpoint(compiled, layer, x, use_reentrant=use_reentrant)
    steps(twins, device, recipe, count=2)


def test_checkpoint_within_a_graph_that_has_no_state(device):
    twins = Twins(lambda layer, x: ng.checkpoint(layer, x) * 2, build("TransformerLayer", device, **DROPOUT))
    # On a GPU, PyTorch would give each recomputed draw a generator of its own, and so other masks than eager's.
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        steps(twins, device, CURRENT, count=2)


def test_hooks_see_what_is_saved_and_it_goes_with_the_graph(device):
    twins, arenas = Twins(model=build("LayerNormMLP", device)), []

    def pack(tensor):
        if tensor.dtype is torch.uint8:
            arenas.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    twins.step(trained(SHAPE, 0, device))
    gc.collect()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        outputs = [twins.compiled(twins.model, trained(SHAPE, 0, device)) for _ in range(2)]
    assert [arena() is not None for arena in arenas] == [True, True]
    outputs[0].sum().backward()
    del outputs[1]
    assert [arena() for arena in arenas] == [None, None]

    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        y = twins.compiled(twins.model, trained(SHAPE, 0, device))
    with pytest.raises(RuntimeError, match=r"LayerNormMLP: what its compiled forward pass saved is gone.*pin_memory"):
        y.sum().backward()


def test_bad_input_is_named_and_leaves_no_context_open(device):
    def run(layer, x):
        with ng.autocast(recipe=DELAYED):
            return layer(x)

    layer, x = build("Linear", device), noise((4, 5), 0, device=device)
    with pytest.raises(ValueError, match=r"Linear: .*\[4, 5\]"):
        Twins(run, layer, fullgraph=False).compiled(layer, x)
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"Linear: .*\[4, 5\]"):
        Twins(run, layer).compiled(layer, x)
    layer(noise(SHAPE, 0, device=device))
    assert not layer.fp8


def test_a_key_value_cache_is_a_graph_break(device):
    layer, x = build("TransformerLayer", device, layer_number=1).eval(), noise(SHAPE, 0, device=device)
    cache = ng.InferenceParams(SHAPE[1], SHAPE[0], HEADS, HEAD_SIZE, torch.float32, device=device)
    compiled = Twins(lambda layer, x: layer(x, inference_params=cache) * 2, layer, fullgraph=False).compiled
    with torch.no_grad():
        outputs = []
        for chunk in x.split(8):
            cache.pre_step(dict.fromkeys(range(SHAPE[1]), 8))
            outputs.append(compiled(layer, chunk))
        torch.testing.assert_close(torch.cat(outputs), layer(x) * 2, rtol=1e-4, atol=1e-4)


def test_a_graph_break_within_autocast(device):
    def run(layer, x):
        with ng.autocast(recipe=CLIPPING):
            x = layer(x * 2)
            torch._dynamo.graph_break()
            return layer(x + 1)

    steps(Twins(run, build("Linear", device, out_features=HIDDEN), fullgraph=False), device)


def test_autocast_as_a_decorator_and_a_weight_that_a_hook_computes(device):
    def layer():
        with pytest.warns(FutureWarning):
            return torch.nn.utils.weight_norm(build("Linear", device))

    decorated = ng.autocast(recipe=CLIPPING)(call)
    twins = Twins(lambda layer, x: decorated(layer, x), layer(), bound=1e-5, twin=layer())
    steps(twins, device)
    assert twins.compilations == 1


def test_an_attribute_that_is_set_within_the_graph_counts(device):
    def run(layer, x):
        layer.eps *= 10
        return layer(x)

    steps(Twins(run, build("LayerNormLinear", device), fullgraph=False), device, count=2)


def test_quantized_inputs(device):
    quantizer, layer = ng.Float8CurrentScalingQuantizer(torch.float8_e4m3fn, device), build("Linear", device)
    x = quantizer(noise(SHAPE, 0, device=device))
    assert torch.equal(Twins(model=layer).compiled(layer, x), layer(x))

    def run(core, x, indices):
        heads = quantizer(x.unflatten(-1, (HEADS, HEAD_SIZE)))
        return ng.moe_permute(quantizer(x[0]), indices, map_type="index")[0] + 1, core(heads, heads, heads)

    indices = torch.tensor([[1], [0], [1]], dtype=torch.int32, device=device)
    twins = Twins(run, ng.DotProductAttention(HEADS, HEAD_SIZE), fullgraph=False)
    twins.step(trained(SHAPE, 0, device), indices, recipe=Float8CurrentScaling(fp8_dpa=True))


def test_debugging_reaches_a_compiled_layer(device):
    twins, x = Twins(model=build("Linear", device)), trained(SHAPE, 0, device)
    quantized = twins.step(x, recipe=CURRENT)["output 0"]
    with debug.disable_quantization(twins.model), debug.disable_quantization(twins.twin):
        assert not torch.equal(twins.step(x, recipe=CURRENT)["output 0"], quantized)
    assert torch.equal(twins.step(x, recipe=CURRENT)["output 0"], quantized)
