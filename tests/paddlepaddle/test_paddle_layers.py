"""Each layer against Paddle's own operators in float64, and the options that must not change a result."""

import copy
import functools
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from paddle_harness import (
    DELAYED,
    ON_ONE_WORKER,
    RECIPES,
    array,
    assert_same,
    leaf,
    ng,
    paddle,
    quantizing,
    random,
    randomize,
    step,
)

from narrowgauge import _plans, recipe
from support import manual

pytestmark = ON_ONE_WORKER

X = random(2, 6, 16)


def check(call, reference, inputs, layer=None):
    """`reference` takes float64 copies of the inputs, and then of the layer's parameters by name."""
    tensors, parameters = [leaf(values) for values in inputs], dict(layer.named_parameters()) if layer else {}
    wide = [leaf(values, "float64") for values in inputs]
    wide_parameters = {name: leaf(array(value), "float64") for name, value in parameters.items()}
    results = []
    for y, leaves in (
        (call(*tensors), [*tensors, *parameters.values()]),
        (reference(*wide, **wide_parameters), [*wide, *wide_parameters.values()]),
    ):
        y.backward(paddle.to_tensor(random(*y.shape, seed=7)).astype(y.dtype))
        results.append(dict(enumerate(map(array, [y, *(tensor.grad for tensor in leaves)]))))
    assert_same(*results, tolerance=1e-5)


def normalize(x, gamma, beta=None):
    x = x if beta is None else x - x.mean(-1, keepdim=True)
    return x * ((x * x).mean(-1, keepdim=True) + 1e-5).rsqrt() * gamma + (0 if beta is None else beta)


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos.astype(x.dtype) + paddle.concat([-second, first], -1) * sin.astype(x.dtype)


def masked_softmax(scores, hidden):
    weights = scores.exp() * paddle.to_tensor(~hidden).astype(scores.dtype)
    return weights / (weights.sum(-1, keepdim=True) + 1e-30)


def attend(query, key, value, hidden, bias=0):
    key, value = (tensor.repeat_interleave(query.shape[2] // key.shape[2], 2) for tensor in (key, value))
    scores = paddle.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5 + bias
    return paddle.einsum("bhqk,bkhd->bqhd", masked_softmax(scores, hidden), value)


FUTURE = np.triu(np.ones((6, 6), bool), 1)


def test_linear():
    layer = randomize(ng.Linear(16, 5))
    check(layer, lambda x, weight, bias: x @ weight.T + bias, [X], layer)


def test_the_paddle_backend_has_paddles_layout_and_is_never_quantized():
    plain = randomize(paddle.nn.Linear(16, 5))
    layer = ng.Linear(16, 5, backend="paddle")
    assert layer.set_state_dict(plain.state_dict()) == ([], [])
    assert_same(step(layer, X, DELAYED), step(plain, X), 1e-6)


def test_attributes():
    halves = paddle.ParamAttr(initializer=paddle.nn.initializer.Constant(0.5))
    layer = ng.Linear(16, 5, halves, False)
    assert [name for name, _ in layer.named_parameters()] == ["weight"]
    np.testing.assert_allclose(array(layer(leaf(X))), X.sum(-1, keepdims=True).repeat(5, -1) / 2, atol=1e-5)
    norm = ng.LayerNorm(16, weight_attr=halves, bias_attr=False)
    assert (array(norm.weight).mean(), norm.weight.trainable, norm.bias.trainable) == (0.5, True, False)


def test_layer_norm():
    layer = randomize(ng.LayerNorm(16, zero_centered_gamma=True))
    check(layer, lambda x, weight, bias: normalize(x, 1 + weight, bias), [X], layer)


def test_rms_norm():
    layer = randomize(ng.RMSNorm(16))
    check(layer, lambda x, weight: normalize(x, weight), [X], layer)


def test_layer_norm_linear_returns_the_norm_too():
    def reference(x, ln_weight, ln_bias, weight, bias):
        normalized = normalize(x, ln_weight, ln_bias)
        return paddle.concat([normalized @ weight.T + bias, normalized], -1)

    layer = randomize(ng.LayerNormLinear(16, 5, return_layernorm_output=True))
    check(lambda x: paddle.concat(layer(x), -1), reference, [X], layer)


@pytest.mark.parametrize("backend", ["transformer_engine", "paddle"])
def test_swiglu(backend):
    def reference(x, ln_weight, fc1_weight, fc1_bias, fc2_weight, fc2_bias):
        fc1, fc2 = (weight if backend == "paddle" else weight.T for weight in (fc1_weight, fc2_weight))
        gate, value = (normalize(x, ln_weight) @ fc1 + fc1_bias).chunk(2, -1)
        return (paddle.nn.functional.silu(gate) * value) @ fc2 + fc2_bias

    layer = randomize(ng.LayerNormMLP(16, 24, normalization="RMSNorm", activation="swiglu", backend=backend))
    check(layer, reference, [X], layer)


@pytest.mark.parametrize("own_tables", [True, False])
def test_rope(own_tables):
    angles = np.tile(np.arange(6)[:, None] * 10000.0 ** -(np.arange(0, 8, 2) / 8), 2)[None, :, None]
    exact = [paddle.to_tensor(table) for table in (np.cos(angles), np.sin(angles))]
    made = ng.RotaryPositionEmbedding(8, 10).bfloat16()(6)
    np.testing.assert_allclose([*map(array, made)], [*map(array, exact)], atol=1e-6)
    check(
        lambda q, k: paddle.concat(ng.apply_rotary_pos_emb(q, k, *(made if own_tables else exact)), 2),
        lambda q, k: paddle.concat([rotate(q, *exact), rotate(k, *exact)], 2),
        [random(2, 6, 4, 8), random(2, 6, 2, 8, seed=1)],
    )


def test_rope_follows_tables_that_were_changed_in_place():
    cos, sin = ng.RotaryPositionEmbedding(8, 6)(6)
    sin.scale_(-1)
    x = leaf(random(2, 6, 4, 8))
    np.testing.assert_allclose(array(ng.apply_rotary_pos_emb(x, x, cos, sin)[0]), array(rotate(x, cos, sin)), atol=1e-5)


@pytest.mark.parametrize("kind", ["causal", "padding"])
def test_softmax(kind):
    mask = random(2, 1, 6, 6) > 0.5
    layer = ng.FusedScaleMaskSoftmax(kind, lambda scores, hidden: scores.masked_fill(hidden, -10000.0))
    hidden = mask | FUTURE if kind == "causal" else mask
    check(
        lambda x: layer(x, paddle.to_tensor(mask), 0.3), lambda x: masked_softmax(0.3 * x, hidden), [random(2, 3, 6, 6)]
    )


PADDED = np.arange(6) >= np.array([[6], [4]])
PADDED_PAIRS = PADDED[:, None, :, None] | PADDED[:, None, None, :]


@pytest.mark.parametrize(
    ("kind", "attention_type", "mask", "hidden"),
    [
        ("causal", "self", None, FUTURE),
        ("padding_causal", "self", PADDED_PAIRS, PADDED_PAIRS | FUTURE),
        ("arbitrary", "self", PADDED[:, None, None], PADDED[:, None, None]),
        ("padding", "self", PADDED_PAIRS, PADDED_PAIRS),
        ("padding", "self", PADDED[:, None, None], PADDED_PAIRS),
        ("padding", "self", None, np.zeros_like(FUTURE)),
        ("padding_causal", "self", PADDED[:, None, None], PADDED_PAIRS | FUTURE),
        ("padding", "cross", PADDED[:, None, None], PADDED[:, None, None]),
    ],
)
def test_dot_product_attention(kind, attention_type, mask, hidden):
    layer = ng.DotProductAttention(8, 8, 4, 0.0, kind, attention_type, tp_size=2)
    mask = None if mask is None else paddle.to_tensor(mask)
    check(
        lambda q, k, v, bias: layer(q, k, v, mask, "post_scale_bias", bias),
        lambda q, k, v, bias: attend(q, k, v, hidden, bias),
        [random(2, 6, 4, 8), random(2, 6, 2, 8, seed=1), random(2, 6, 2, 8, seed=2), random(1, 4, 6, 6)],
    )


def test_multi_head_attention_with_rope_on_merged_sequences():
    def reference(x, **parameters):
        projected = (x @ parameters["qkv.weight"].T).reshape([2, 6, 8, 4])
        query, key, value = projected[:, :, :4], projected[:, :, 4:6], projected[:, :, 6:]
        context = attend(rotate(query, *tables), rotate(key, *tables), value, FUTURE)
        return context.reshape([12, 16]) @ parameters["proj.weight"].T

    tables = ng.RotaryPositionEmbedding(4, 6)(6)
    layer = randomize(ng.MultiHeadAttention(16, 4, 0.0, bias_attr=False, max_sequence_length=6, num_gqa_groups=2))
    check(lambda x: layer(x, rotary_pos_emb=tables), reference, [X.reshape(12, 16)], layer)


def transformer(**options):
    return randomize(ng.TransformerLayer(16, 24, 4, 2, **{"hidden_dropout": 0.0, "attention_dropout": 0.0} | options))


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_transformer_layer_is_one_pass_each_way(recomputes, monkeypatch):
    layer = transformer(layer_type="decoder", output_layernorm=True, hidden_dropout=0.1)
    plan, runs = _plans.Plan, []
    monkeypatch.setattr(plan, "try_run", lambda self, given, run=plan.try_run: runs.append(self) or run(self, given))
    step(layer, X, RECIPES["current"], lambda x: layer(x, encoder_output=x, recompute_core_attention=recomputes))
    assert len(runs) == 2


@pytest.mark.parametrize("chosen", [None, recipe.Float8CurrentScaling(fp8_dpa=True)])
def test_recomputed_attention_keeps_less_and_changes_nothing(chosen, monkeypatch):
    layer, results = transformer(attention_dropout=0.3), []
    plan, kept, run = _plans.Plan, [], _plans.Plan.try_run

    def measured(self, given):
        slots = run(self, given)
        kept.append(sum(tensor.size * tensor.element_size() for tensor in self.kept(slots)))
        return slots

    monkeypatch.setattr(plan, "try_run", measured)
    for recomputes in (False, True):
        paddle.seed(1)
        results.append(step(layer, X, chosen, functools.partial(layer, recompute_core_attention=recomputes)))
    assert_same(*results)
    assert kept[2] < kept[0]


@pytest.mark.parametrize("child", ["layernorm_mlp", "self_attention.core_attention", "inter_attention.key_value", None])
@pytest.mark.parametrize("after_norm", [False, True])
def test_a_hooked_child_is_called_and_changes_nothing(child, after_norm):
    """With no child, the hooked core attention is recomputed."""
    layer = transformer(
        layer_type="decoder", apply_residual_connection_post_layernorm=after_norm, max_sequence_length=6
    )
    arguments = {"encoder_output": leaf(random(2, 5, 16)), "rotary_pos_emb": ng.RotaryPositionEmbedding(4, 6)(6)}
    x, calls = X.reshape(12, 16), []
    fused = step(layer, x, None, lambda x: layer(x, **arguments))
    layer.get_sublayer(child or "self_attention.core_attention").register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same(step(layer, x, None, lambda x: layer(x, recompute_core_attention=not child, **arguments)), fused, 1e-5)
    assert len(calls) == (1 if child else 2)


def test_a_seed_repeats_dropout_and_eval_turns_it_off():
    layer, outputs = transformer(hidden_dropout=0.5), []
    for seed in (1, 1, 2):
        paddle.seed(seed)
        outputs.append(array(layer(leaf(X))))
    assert np.array_equal(outputs[0], outputs[1])
    assert not np.array_equal(outputs[0], outputs[2])
    np.testing.assert_array_equal(array(layer.eval()(leaf(X))), array(transformer()(leaf(X))))


def test_strided_and_empty_inputs():
    layer = transformer()
    expected = step(layer, X)
    assert_same(step(layer, X, None, lambda x: layer(paddle.concat([x, x], -1)[:, :, 16:])), expected, 1e-6)
    empty = step(layer, X[:0], RECIPES["current"])
    assert empty["y"].shape == empty["x"].shape == (0, 6, 16)
    assert not empty["layernorm_mlp.fc1_weight"].any()


def test_amp_sets_the_dtype_and_leaves_the_scales_in_fp32(monkeypatch):
    """Paddle's context refuses the CPU, so this sets what it would set on a GPU."""
    layer, narrow = ng.Linear(16, 5), randomize(ng.Linear(16, 5, params_dtype=paddle.bfloat16))
    layer.set_state_dict({name: value.astype("float32") for name, value in narrow.state_dict().items()})
    tracer = paddle.base.framework._dygraph_tracer()
    x = leaf(array(leaf(X, "bfloat16")))
    with monkeypatch.context() as patch:
        patch.setattr(tracer, "_amp_level", paddle.base.core.AmpLevel.O2)
        patch.setattr(tracer, "_amp_dtype", "bfloat16")
        with quantizing(DELAYED):
            y = ng.recompute(layer, x)
    with quantizing(DELAYED):
        expected = narrow(leaf(X, "bfloat16"))
    assert y.dtype == paddle.bfloat16
    np.testing.assert_array_equal(array(y), array(expected))
    state = layer.fp8_meta["scaling_fwd"]
    assert state.scale.dtype == state.amax_history.dtype == paddle.float32


def test_main_grad_is_overwritten_and_then_added_to():
    layer = randomize(ng.Linear(16, 5, fuse_wgrad_accumulation=True))
    layer.weight.main_grad = paddle.full([5, 16], 99.0)
    for is_first in (True, False):
        layer(leaf(X), is_first).sum().backward()
    np.testing.assert_allclose(array(layer.weight.main_grad), np.tile(2 * X.sum((0, 1)), (5, 1)), atol=1e-5)
    assert layer.weight.grad is None


def test_paddles_mixed_precision_makes_main_grad_itself():
    layer = ng.Linear(16, 5, fuse_wgrad_accumulation=True, params_dtype="bfloat16")
    wrapped = paddle.distributed.fleet.utils.mix_precision_utils.MixPrecisionLayer(layer, "bfloat16")
    x = leaf(np.ones((3, 16), np.float32), "bfloat16")
    for _ in range(2):
        wrapped(x).backward()
    np.testing.assert_array_equal(array(layer.weight.main_grad), np.full((5, 16), 6.0))


def test_later_microbatches_use_the_cached_weight_until_a_load():
    layer = randomize(ng.Linear(16, 5, bias_attr=False))
    with quantizing(RECIPES["current"]):
        first = array(layer(leaf(X), True))
        layer.weight.set_value(2 * array(layer.weight))
        np.testing.assert_array_equal(array(layer(leaf(X), False)), first)
        layer.set_state_dict(copy.deepcopy(layer.state_dict()))
        np.testing.assert_array_equal(array(layer(leaf(X), False)), 2 * first)


def test_a_custom_recipe_rounds_each_operand_along_its_sum():
    def by_rows(matrix):
        scale = np.abs(matrix).max(-1, keepdims=True)
        return (matrix / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale

    def factory(role):
        return None if role == "linear_weight" else lambda matrix: paddle.to_tensor(by_rows(matrix.numpy()))

    layer, x, upstream = randomize(ng.Linear(16, 5, bias_attr=False)), X[0], random(6, 5, seed=7)
    weight, found = array(layer.weight), step(layer, x, recipe.CustomRecipe(factory))
    expected = {
        "y": by_rows(x) @ weight.T,
        "x": by_rows(upstream) @ weight,
        "weight": by_rows(upstream.T) @ by_rows(x.T).T,
    }
    assert_same({name: found[name] for name in expected}, expected, 1e-6)


def test_to_static_breaks_its_graph_around_a_layer():
    rope, fp8_autocast = ng.RotaryPositionEmbedding(4, 6), ng.fp8_autocast

    def call(layer, x):
        with fp8_autocast(True, fp8_recipe=DELAYED):
            return layer(x * 2, rotary_pos_emb=rope(6)) + 1

    traced, eager, compiled = transformer(), transformer(), paddle.jit.to_static(call)
    for _ in range(2):
        found = step(traced, X, None, lambda x: compiled(traced, x))
        assert_same(found, step(eager, X, None, lambda x: call(eager, x)))


def test_a_result_that_backward_reads_is_freed_without_a_backward():
    gc.disable()
    try:
        result = weakref.ref(ng.FusedScaleMaskSoftmax("causal")(leaf(random(1, 1, 6, 6)), None))
        assert result() is None
    finally:
        gc.enable()


def test_the_manuals_examples_for_one_rank_run():
    layer, names = randomize(ng.Linear(16, 5)), manual.run("docs/paddle.md", "")
    exact, rounded = step(layer, X), step(layer, X, names["int8"])
    assert_same(rounded, exact, 0.02)
    assert not np.array_equal(rounded["y"], exact["y"])
    assert array(names["layer"].layernorm_mlp.fc1_weight.grad).any()
