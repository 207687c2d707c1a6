"""Delayed scaling's state: when it changes, how it is saved, and that recomputation leaves no trace in it."""

import copy
import functools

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

from narrowgauge import recipe

pytestmark = ON_ONE_WORKER

X = random(2, 6, 16)


def model(dropout=0.0):
    """Ours, inside one of Paddle's own layers."""
    layers = [ng.TransformerLayer(16, 24, 2, None, 1e-5, dropout, dropout) for _ in range(2)]
    return randomize(paddle.nn.Sequential(*layers))


def scales(layer, way):
    return array(layer.fp8_meta[f"scaling_{way}"].scale)


def test_scales_follow_the_outermost_context_and_the_end_of_backward():
    layer = randomize(ng.Linear(16, 5))
    with quantizing(DELAYED):
        with quantizing(DELAYED):
            y = layer(leaf(X))
        assert (scales(layer, "fwd") == 1).all()
    largest = np.array([np.abs(X).max(), np.abs(array(layer.weight)).max(), 448])
    np.testing.assert_allclose(scales(layer, "fwd"), 448 / largest, rtol=1e-6)
    (4 * y).sum().backward()
    np.testing.assert_array_equal(scales(layer, "bwd"), [57344 / 4, 1])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"amax_compute_algo": lambda history: history.sum(0), "margin": 1}, 448 / 2 / (2 + 5)),
        ({"scaling_factor_compute_algo": lambda amax, scale, largest, _: scale + amax + largest}, 1 + 450 + 453),
    ],
)
def test_callbacks_take_paddles_tensors(options, expected):
    layer, chosen = ng.Linear(16, 5), recipe.DelayedScaling(amax_history_len=4, **options)
    for amax in (2, 5):
        step(layer, np.full_like(X, amax), chosen)
    assert scales(layer, "fwd")[0] == expected


def test_evaluation_and_calibration_record_amax_and_leave_the_scales():
    layer = randomize(ng.Linear(16, 5))
    with ng.fp8_autocast(calibrating=True, fp8_recipe=DELAYED):
        calibrated = layer(leaf(X))
    np.testing.assert_array_equal(array(calibrated), array(layer(leaf(X))))
    assert array(layer.fp8_meta["scaling_fwd"].amax_history)[0, 0] == np.abs(X).max()
    with paddle.no_grad(), quantizing(DELAYED):
        layer(leaf(X))
    assert (scales(layer, "fwd") == 1).all()


def test_the_context_is_off_by_default_and_delayed_when_on():
    layer = randomize(ng.Linear(16, 5))
    with ng.fp8_autocast():
        off = layer(leaf(X))
    np.testing.assert_array_equal(array(off), array(layer(leaf(X))))
    with ng.fp8_autocast(True):
        layer(leaf(X))
    assert layer.fp8_meta["scaling_fwd"].amax_history.shape == [1024, 3]


@pytest.mark.parametrize("as_numpy", [False, True])
def test_a_fresh_model_resumes_from_a_file(as_numpy, tmp_path, recwarn):
    trained, fresh, chosen = model(), model(), RECIPES["delayed_dpa"]
    for factor in (3, 1):
        step(trained, factor * X, chosen)
    state = trained.state_dict()
    assert all(isinstance(value, paddle.Tensor) for value in state.values())
    assert state["1.layernorm_mlp.fp8_meta_version"].item() == 1
    paddle.save(state, str(tmp_path / "model.pdparams"))
    assert fresh.set_state_dict(paddle.load(str(tmp_path / "model.pdparams"), return_numpy=as_numpy)) == ([], [])
    assert not [warning for warning in recwarn if "Skip loading" in str(warning.message)]
    assert_same(step(fresh, X, chosen), step(trained, X, chosen))


def test_a_loaded_state_and_a_copy_are_their_own():
    trained, loaded = model(), model()
    step(trained, X, DELAYED)
    loaded.set_state_dict(trained.state_dict())
    copied = copy.deepcopy(trained)
    expected = step(trained, 5 * X, DELAYED)
    assert_same(step(loaded, 5 * X, DELAYED), expected)
    assert_same(step(copied, 5 * X, DELAYED), expected)


def test_casting_a_model_leaves_its_scales():
    layer = randomize(ng.Linear(16, 5))
    step(layer, X, DELAYED)
    before = scales(layer, "fwd")
    np.testing.assert_array_equal(scales(layer.to(dtype="bfloat16"), "fwd"), before)


def test_an_overflow_can_be_saved_and_loaded():
    layer, fresh = randomize(ng.Linear(16, 5)), ng.Linear(16, 5)
    step(layer, np.full_like(X, np.nan), DELAYED)
    fresh.set_state_dict(layer.state_dict())
    np.testing.assert_array_equal(scales(fresh, "fwd"), scales(layer, "fwd"))
    assert np.isfinite(step(fresh, X, DELAYED)["y"]).all()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", np.array(2), "fp8_meta_version is 2, and this release reads version 1. Upgrade"),
        (
            "scale_fwd",
            np.array([1, 0, 1], np.float32),
            r"scale_fwd is \[1.0, 0.0, 1.0\]. Load scales that are positive",
        ),
        ("scale_bwd", np.array([1, 1]), "scale_bwd has dtype paddle.int64"),
        ("amax_history_bwd", -np.ones((4, 2), np.float32), "amax_history_bwd holds -1.0"),
    ],
)
def test_a_damaged_entry_is_named_and_not_taken(key, value, message):
    layer = paddle.nn.Sequential(ng.Linear(16, 5))
    before = {name: array(tensor) for name, tensor in layer.state_dict().items()}
    with pytest.raises(ValueError, match=f"Linear: in 0.fp8_meta_{key}: {message}"):
        layer.set_state_dict(layer.state_dict() | {f"0.fp8_meta_{key}": value})
    assert_same({name: array(tensor) for name, tensor in layer.state_dict().items()}, before)


@pytest.mark.parametrize("name", ["unquantized", "delayed_dpa", "nvfp4"])
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_recomputation_changes_nothing(name, use_reentrant):
    """The first layer runs twice, so a scale that moved between the segments would show."""
    tables = ng.RotaryPositionEmbedding(8, 6)(6)

    def train(run):
        layers = model(dropout=0.2)

        def call(x):
            for layer in (layers[0], layers[1], layers[0]):
                x = run(layer, x, rotary_pos_emb=tables)
            return x

        paddle.seed(0)
        return [step(layers, factor * X, RECIPES[name], call) for factor in (1, 4, 2)]

    plain = train(lambda layer, *args, **kwargs: layer(*args, **kwargs))
    for found, expected in zip(train(functools.partial(ng.recompute, use_reentrant=use_reentrant)), plain, strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_recomputation_of_microbatches_that_are_all_in_flight(use_reentrant):
    """The context is inside the function, the weights are cached, the input is strided and wants no gradient."""

    def train(run):
        layer = randomize(ng.LayerNormMLP(16, 24))

        def call(x, is_first):
            with quantizing(DELAYED):
                return layer(x, is_first)

        wide = [paddle.to_tensor(random(6, 40, seed=seed) * (1 + seed)) for seed in range(3)]
        for y in [run(call, x[:, 4:20], is_first=x is wide[0]) for x in wide]:
            (y * y).sum().backward()
        gradients = {f"{name}.grad": value.grad for name, value in layer.named_parameters()}
        return {name: array(value) for name, value in (layer.state_dict() | gradients).items()}

    plain = train(lambda call, *args, **kwargs: call(*args, **kwargs))
    assert_same(train(functools.partial(ng.recompute, use_reentrant=use_reentrant)), plain)


def test_recomputation_within_recomputation_with_an_offloaded_input():
    plain, layers = model(), model()

    def inner(x):
        return ng.recompute(layers[1], hidden_states=layers[0](x, recompute_core_attention=True))

    plain[0].self_attention.core_attention.register_forward_pre_hook(lambda *_: None)  # It is taken apart too.
    for factor in (1, 4):
        found = step(layers, factor * X, DELAYED, lambda x: ng.recompute(inner, x * 1, offload_indices=[0]))
        assert_same(found, step(plain, factor * X, DELAYED))


def test_recomputation_keeps_only_the_input():
    layers, kept = model(), []
    hooks = paddle.autograd.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor)
    with hooks, quantizing(DELAYED):
        ng.recompute(layers, leaf(X))
    assert sum(int(np.prod(tensor.shape)) for tensor in kept) == X.size


def test_a_failure_within_recomputation_does_not_hold_up_the_next_update():
    def failing(x):
        y = x * 2
        if not y.stop_gradient:
            y.register_hook(lambda _: 1 / 0)
        return y * 2

    with pytest.raises(OSError, match="ZeroDivisionError"):
        ng.recompute(failing, leaf(X)).backward()
    layer = ng.Linear(16, 5)
    step(layer, X, DELAYED)
    assert scales(layer, "bwd")[0] == pytest.approx(57344 / np.abs(random(2, 6, 5, seed=7)).max())


def test_paddles_own_recomputation_is_refused_only_where_it_would_be_wrong():
    layer = randomize(ng.Linear(16, 5))
    recomputed = functools.partial(paddle.distributed.fleet.utils.recompute, layer)
    assert_same(step(layer, X, None, recomputed), step(layer, X))
    with pytest.raises(OSError, match=r"Use narrowgauge\.paddle\.recompute"):
        step(layer, X, RECIPES["current"], recomputed)
    assert_same(step(layer, X, DELAYED), step(randomize(ng.Linear(16, 5)), X, DELAYED))
