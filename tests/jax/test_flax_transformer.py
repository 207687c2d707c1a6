"""Flax's TransformerLayer, against float64 and, under each recipe, against PyTorch's."""

import functools
import json
import re
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen as nn
from flax import traverse_util

import narrowgauge.jax as ng
import narrowgauge.torch as nt
from narrowgauge import recipe
from narrowgauge.jax import flax as nf
from support import flax_layers as plain
from support.jax_arrays import assert_close, assert_equal, assert_matches_float64, normal, requests, with_gradients

DECODER = nf.TransformerLayerType.DECODER
Layer = functools.partial(nf.TransformerLayer, 16, 24, 4, hidden_dropout=0.0, attention_dropout=0.0)
X, ENCODED = normal(0, (2, 6, 16), (2, 5, 16))
SCATTERED = np.random.default_rng(0).random((2, 1, 6, 6)) < 0.3
PADDING = np.arange(5) >= np.array([5, 3])[:, None, None, None]
SWIGLU = jax.nn.silu, lambda x: x
LLAMA = {
    "layernorm_type": "rmsnorm",
    "mlp_activations": ("silu", "linear"),
    "enable_relative_embedding": False,
    "enable_rotary_pos_emb": True,
    "scale_attn_logits": True,
}

# The layer, its further inputs and masks, and what the formula needs to know.
CASES = {
    "llama": (
        Layer(2, **LLAMA, rotary_pos_emb_windows=(2, 50), window_size=(2, 0), softmax_type="learnable"),
        (),
        {},
        {"hidden": plain.band(6, 2), "functions": SWIGLU},
    ),
    "post-norm": (
        Layer(
            use_bias=True,
            fuse_qkv_params=False,
            output_layernorm=True,
            apply_residual_connection_post_layernorm=True,
            zero_centered_gamma=True,
            layernorm_epsilon=0.1,
            self_attn_mask_type="padding",
            self_attn_bias_type="pre_scale_bias",
            enable_rotary_pos_emb=True,
            scale_attn_logits=True,
        ),
        (),
        {"attention_mask": SCATTERED},
        {"hidden": SCATTERED},
    ),
    "decoder": (
        Layer(
            layer_type=DECODER,
            use_bias=True,
            transpose_batch_sequence=True,
            enable_rotary_pos_emb=True,
            rotary_pos_emb_group_method="alternate",
            softmax_type="off_by_one",
            window_size=(3, 1),
        ),
        (ENCODED,),
        {"encoder_decoder_mask": PADDING},
        {"hidden": plain.band(6, 3), "encoded_hidden": PADDING | plain.band(6, 3, 1)[:, :5]},
    ),
    "lora": (
        Layer(
            2,
            **LLAMA,
            layer_type=DECODER,
            apply_residual_connection_post_layernorm=True,
            low_rank_adaptation_scope="all",
            low_rank_adaptation_dim=2,
            low_rank_adaptation_alpha=3,
        ),
        (ENCODED,),
        {},
        {"hidden": plain.band(6), "functions": SWIGLU},
    ),
}


def inputs_of(layer, further):
    return [each.swapaxes(0, 1) if layer.transpose_batch_sequence else each for each in (X, *further)]


@pytest.mark.parametrize("name", CASES)
def test_matches_float64(name, device):
    layer, further, masks, facts = CASES[name]
    inputs = inputs_of(layer, further)
    params = plain.random_params(layer, *inputs)

    def ours(params, *inputs):
        return layer.apply({"params": params}, *inputs, **masks)

    formula = functools.partial(plain.transformer_layer, layer, **facts)
    assert_matches_float64(ours, formula, params, *inputs, tolerance=3e-5)
    assert name == "lora" or len(requests(ours, params, *inputs)) == 1


def as_in_pytorch(params):
    """By PyTorch's names. A weight is [outputs, inputs], and the parts of one lie one after another."""
    attention, mlp = params["attention"], params["mlp"]
    parts = [attention[name] for name in ("qkv", "query", "kv") if name in attention]

    def weight(*kernels):
        return np.concatenate([np.reshape(kernel, (len(kernel), -1)).T for kernel in kernels])

    return {
        "self_attention.layernorm_qkv.layer_norm_weight": parts[0]["scale"],
        "self_attention.layernorm_qkv.weight": weight(*[part["kernel"] for part in parts]),
        "self_attention.layernorm_qkv.bias": np.concatenate([np.ravel(part["bias"]) for part in parts]),
        "self_attention.proj.weight": weight(attention["out"]["kernel"]),
        "self_attention.proj.bias": attention["out"]["bias"],
        "layernorm_mlp.layer_norm_weight": mlp["scale"],
        "layernorm_mlp.fc1_weight": weight(mlp["wi_kernel"]),
        "layernorm_mlp.fc1_bias": np.ravel(mlp["wi_bias"]),
        "layernorm_mlp.fc2_weight": weight(mlp["wo_kernel"]),
        "layernorm_mlp.fc2_bias": mlp["wo_bias"],
    }


RECIPES = {
    "unquantized": None,
    "delayed": recipe.DelayedScaling(amax_history_len=4),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(disable_stochastic_rounding=True),
    "fp8 attention": recipe.DelayedScaling(amax_history_len=4, fp8_dpa=True, fp8_mha=True),
}


@pytest.mark.parametrize("name", RECIPES)
def test_equals_pytorch_step_after_step(name, device):
    chosen, groups = RECIPES[name], 4 if name == "current" else 2
    layer = nf.TransformerLayer(
        64, 48, 4, groups, hidden_dropout=0.0, attention_dropout=0.0, use_bias=True, repeatable_gradients=True, **LLAMA
    )
    *inputs, upstream = normal(0, *[(2, 16, 64)] * 3)
    params = plain.random_params(layer, inputs[0])
    theirs = nt.TransformerLayer(
        64,
        48,
        4,
        groups,
        layernorm_epsilon=1e-6,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        normalization="RMSNorm",
        activation="swiglu",
        fuse_qkv_params=True,
        qkv_weight_interleaved=False,
        attn_input_format="bshd",
        rotary_pos_interleaved=True,
        device=device,
    )
    theirs.load_state_dict({name: torch.tensor(values) for name, values in as_in_pytorch(params).items()})
    frequencies = (10000.0 ** -(np.arange(8) / 8)).astype(np.float32).repeat(2)
    angles = torch.tensor(np.arange(16, dtype=np.float32)[:, None, None, None] * frequencies, device=device)

    @jax.jit
    def step(state, x):
        y, pull = jax.vjp(layer.apply, {"params": params, "fp8_metas": state}, x)
        return y, *pull(upstream)

    with ng.autocast(chosen is not None, chosen):
        state = plain.first_state(layer, inputs[0])
        for values in inputs:
            theirs.zero_grad()
            x = torch.tensor(values, device=device, requires_grad=True)
            with nt.autocast(enabled=chosen is not None, recipe=chosen):
                expected = theirs(x, rotary_pos_emb=angles)
            expected.backward(torch.tensor(upstream, device=device))
            gradients = {name: each.grad.cpu().numpy() for name, each in theirs.named_parameters()}

            y, found, grad_x = step(state, values)
            state = found["fp8_metas"]
            assert_close(
                [y, grad_x, as_in_pytorch(found["params"])],
                [expected.detach().cpu().numpy(), x.grad.cpu().numpy(), gradients],
                1e-5 if device == "cpu" else 1e-3,  # Hopper's FP8 tensor cores sum at reduced precision.
            )


def test_the_genome_example_follows_pytorchs_losses(monkeypatch, capsys):
    folder = Path(__file__).parents[2] / "examples" / "genome"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "argv", ["example", "--steps", "10", "--held-out-batches", "2"])
    losses = []
    for name in ("with_flax.py", "with_torch.py"):
        runpy.run_path(str(folder / name), run_name="__main__")
        losses.append([float(bits) for bits in re.findall(r"(\S+) bits a base", capsys.readouterr().out)])
    assert len(losses[0]) == 11
    assert losses[0] == pytest.approx(losses[1], abs=0.01)
    assert losses[0][-1] < losses[0][0] - 0.02


@pytest.mark.parametrize("name", ["llama", "decoder", "lora"])
def test_decoding_gives_what_one_call_does(name, device):
    layer, further, masks, _ = CASES[name]
    x, *further = inputs_of(layer, further)
    time, params = 0 if layer.transpose_batch_sequence else 1, plain.random_params(layer, x, *further)
    shapes = plain.shapes_of(layer, x.take([0], time), *further, decode=True, max_decode_length=8)["cache"]
    (own,) = shapes.values()
    assert (
        own["cached_key"].shape == own["cached_value"].shape == (*[(8, 2), (2, 8)][time], layer.num_gqa_groups or 4, 4)
    )

    @jax.jit
    def step(cache, tokens):
        y, changed = layer.apply(
            {"params": params, "cache": cache}, tokens, *further, **masks, decode=True, mutable=["cache"]
        )
        return y, changed["cache"]

    cache, outputs = jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), shapes), []
    for tokens in np.split(x, [3, 4, 5] if name == "llama" else 3, time):
        y, cache = step(cache, tokens)
        outputs.append(y)
    whole = jax.jit(lambda: layer.apply({"params": params}, x, *further, **masks))()
    assert_close(np.concatenate(outputs, time), whole, 1e-5)
    assert [each["cache_index"] for each in cache.values()] == [6]


def test_a_cache_refuses_what_does_not_fit():
    layer = Layer()
    variables = jax.tree.map(lambda each: np.ones(each.shape, each.dtype), plain.shapes_of(layer, X, decode=True))
    for x, options, message in (
        (X, {"mutable": False}, r"decode is True, but the cache cannot change. Pass mutable=\['cache'\]"),
        (X[:1], {}, r"the input is float32 of shape \[1, 6, 16\], but cached_key is float32 of shape \[2, 6, 4, 4\]"),
        (X, {}, "the length after the step is 7, but the cache has room for 6"),
        (X[:, :1], {"max_decode_length": 9}, "max_decode_length is 9, but the cache has room for 6"),
    ):
        with pytest.raises(ValueError, match=f"TransformerLayer: {message}"):
            layer.apply(variables, x, decode=True, **{"mutable": ["cache"]} | options)


def test_dropout_is_the_same_in_stages_as_in_one_pass(device):
    """An adapter that starts at zero changes nothing else."""
    options = {"hidden_dropout": 0.2, "attention_dropout": 0.2, "drop_path": 0.3, "enable_relative_embedding": False}
    whole, adapted = Layer(**options), Layer(**options, low_rank_adaptation_scope="exclude_qkv_proj")
    params = jax.tree.map_with_path(
        lambda path, each: each * ("lora_b" not in path[-1].key), plain.random_params(adapted, X)
    )

    def run(layer, seed, x, **options):
        return layer.apply({"params": params}, x, rngs={"dropout": np.uint32([0, seed])}, **options)

    found = with_gradients(functools.partial(run, whole, 1), X)
    assert_close(with_gradients(functools.partial(run, adapted, 1), X), found)
    other, kept, unset = jax.jit(
        lambda: [
            run(whole, 2, X),
            run(whole, 1, X, deterministic=True),
            run(Layer(enable_relative_embedding=False), 1, X),
        ]
    )()
    assert_equal(kept, unset)
    assert np.abs(found[0] - other).max() > 0.1


@pytest.mark.parametrize("sequence_first", [False, True])
def test_drop_path_drops_whole_samples_and_hidden_dropout_shares_its_mask(sequence_first):
    """With kernels of zeros and a last bias of ones, the layer adds its last mask to its input."""
    options = {"drop_path": 0.5, "hidden_dropout": 0.5, "hidden_dropout_dims": (int(not sequence_first),)}
    layer = Layer(**options, use_bias=True, transpose_batch_sequence=sequence_first, enable_relative_embedding=False)
    x = np.zeros((32, 32, 16), np.float32)
    params = jax.tree.map_with_path(
        lambda path, each: 0 * each + (path[-1].key == "wo_bias"), plain.random_params(layer, x)
    )
    y = np.asarray(jax.jit(layer.apply)({"params": params}, x, rngs={"dropout": np.uint32([0, 1])}))
    y = y.swapaxes(0, 1) if sequence_first else y
    kept = y[y.any((1, 2))]
    assert 8 <= len(kept) <= 24
    assert not np.ptp(kept, 1).any()
    assert set(kept.ravel()) == {0, 4}
    assert abs(kept.mean() - 2) < 0.5


def test_scanned_and_rematerialized_layers_keep_their_own_state(device):
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return Layer(enable_relative_embedding=False, name="layer")(x), None

    axes = {"variable_axes": {"params": 0, "fp8_metas": 0}, "metadata_params": {nn.PARTITION_NAME: "layers"}}
    stack = nn.scan(nn.remat(Step), split_rngs={"params": True}, length=2, **axes)()

    one = jax.jit(Step().apply)

    def unrolled(variables, x):
        for index in range(2):
            x = one(jax.tree.map(lambda each, index=index: each[index], variables), x, None)[0]
        return x

    with ng.autocast(True, recipe.DelayedScaling(amax_history_len=2)):
        variables = {"params": plain.random_params(stack, X, None), "fp8_metas": plain.first_state(stack, X, None)}
        found = with_gradients(lambda variables, x: stack.apply(variables, x, None)[0], variables, X)
        assert_close(found, with_gradients(unrolled, variables, X))
    assert np.ptp(found[1][0]["fp8_metas"]["layer"]["mlp"]["x_1_scale"]) > 0


def test_parameters_are_transformer_engines():
    layer = Layer(2, layer_type=DECODER, layernorm_type="rmsnorm", output_layernorm=True)
    found = traverse_util.flatten_dict(plain.shapes_of(layer, X, ENCODED)["params"], sep="/")
    attention = {
        "query/kernel": ((16, 16), ("nvte_w_fsdp", "nvte_w_tp")),
        "kv/kernel": ((16, 2, 8), ("nvte_w_fsdp", "nvte_w_joined", "nvte_w_tp")),
        "out/kernel": ((16, 16), ("nvte_w_tp", "nvte_w_fsdp")),
    }
    assert {name: (box.value.shape, box.names) for name, box in found.items()} == {
        **{f"{own}_attention/{name}": each for own in ("self", "encoder_decoder") for name, each in attention.items()},
        **dict.fromkeys(
            ["encoder_decoder_attention/query/scale", "mlp/scale", "output_layernorm/scale"],
            ((16,), ("nvte_w_no_shard",)),
        ),
        "relpos_bias/rel_embedding": ((4, 32), ("heads", "relpos_buckets")),
        "mlp/wi_kernel": ((16, 1, 24), ("nvte_w_fsdp", "nvte_w_joined", "nvte_w_tp")),
        "mlp/wo_kernel": ((24, 16), ("nvte_w_tp", "nvte_w_fsdp")),
    }


def test_logical_axes_follow_the_mesh_resource():
    boxed = plain.shapes_of(Layer(), X)["params"]["attention"]["qkv"]["kernel"]
    with ng.autocast(mesh_resource=ng.MeshResource(dp_resource="data", tp_resource="model", fsdp_resource="shard")):
        rules = nf.extend_logical_axis_rules([("vocab", "model"), ("nvte_w_tp", "model")])
        with pytest.raises(ValueError, match=r"the rule \('nvte_w_tp', 'data'\) contradicts the MeshResource"):
            nf.extend_logical_axis_rules([("nvte_w_tp", "data")])
    assert rules[0] == ("vocab", "model")
    assert nn.logical_to_mesh_axes(boxed.names, rules) == jax.P("shard", None, "model")
    assert nn.logical_to_mesh_axes(("nvte_batch", "nvte_seqlen", "nvte_head"), rules) == jax.P(
        ("data", "shard"), None, "model"
    )


@pytest.mark.parametrize(
    ("scope", "adapted", "kinds"),
    [("qkv_proj", {"qkv"}, 1), ("exclude_output_proj", {"qkv", "mlp"}, 3)],
)
def test_adapters_stay_within_their_scope(scope, adapted, kinds):
    layer = Layer(low_rank_adaptation_scope=scope)
    params = plain.random_params(layer, X)
    assert {path[-2] for path in traverse_util.flatten_dict(params) if "lora" in path[-1]} == adapted
    specs = [json.loads(request)["spec"] for request in requests(layer.apply, {"params": params}, X)]
    assert sum(len(spec.get("stages", ())) == 4 for spec in specs) == kinds


def test_layers_may_share_a_table_of_biases():
    class Pair(nn.Module):
        @nn.compact
        def __call__(self, x):
            table = nf.RelativePositionBiases(8, 16, 4, name="table")
            return Layer(relative_embedding=table)(Layer(relative_embedding=table)(x))

    paths = traverse_util.flatten_dict(plain.shapes_of(Pair(), X)["params"])
    assert [path for path in paths if "rel_embedding" in path] == [("table", "rel_embedding")]


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, (X[0],), r"the input has shape \[6, 16\]. Pass three dimensions"),
        ({}, (X, ENCODED), "encoded is a tensor of shape .*, but an encoder has no cross-attention"),
        ({"layer_type": DECODER}, (X,), "encoded is None, but layer_type is DECODER"),
        ({}, (X, None, SCATTERED), "attention_mask is a tensor .*, but self_attn_mask_type 'causal' takes none"),
        ({"self_attn_mask_type": "padding"}, (X, None, PADDING), r"attention_mask has shape \[2, 1, 1, 5\]. Pass one"),
        ({"self_attn_mask_type": "future"}, (X,), "self_attn_mask_type is 'future'"),
        ({"num_gqa_groups": 3}, (X,), "num_gqa_groups is 3. Pass a divisor of num_attention_heads, 4"),
        ({"hidden_dropout": 2}, (X,), "hidden_dropout is 2"),
        ({"hidden_dropout_dims": (3,)}, (X,), r"hidden_dropout_dims is \(3,\)"),
        ({"mlp_activations": ()}, (X,), r"mlp_activations is \(\)"),
        ({"low_rank_adaptation_scope": "some"}, (X,), "low_rank_adaptation_scope is 'some'"),
        (LLAMA | {"rotary_pos_emb_group_method": "odd"}, (X,), "rotary_pos_emb_group_method is 'odd'"),
        (LLAMA | {"rotary_pos_emb_windows": (0, 1)}, (X,), r"rotary_pos_emb_windows\[0\] is 0"),
    ],
)
def test_bad_input(options, arguments, message):
    with pytest.raises(ValueError, match=f"TransformerLayer: {message}"):
        plain.shapes_of(Layer(**options), *arguments)


@pytest.mark.gpu
def test_a_bfloat16_layer_is_near_float64_through_cudnn():
    layer = nf.TransformerLayer(256, 512, 4, 2, hidden_dropout=0.0, attention_dropout=0.0, **LLAMA)
    x = normal(0, (2, 256, 256))[0].astype(jnp.bfloat16)
    params = jax.tree.map(
        lambda each: (each / (3 if each.ndim > 1 else 1)).astype(jnp.bfloat16), plain.random_params(layer, x)
    )
    formula = functools.partial(plain.transformer_layer, layer, hidden=plain.band(256), functions=SWIGLU)
    assert_matches_float64(lambda params, x: layer.apply({"params": params}, x), formula, params, x, tolerance=2**-5)
