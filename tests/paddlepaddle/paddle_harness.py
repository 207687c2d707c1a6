"""Paddle and its front end, imported by the first test that uses them, and helpers."""

import numpy as np

from narrowgauge import recipe
from support.paddle_import import ON_ONE_WORKER as ON_ONE_WORKER
from support.paddle_import import load

DELAYED = recipe.DelayedScaling(amax_history_len=3)
RECIPES = {
    "unquantized": None,
    "delayed": DELAYED,
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(),
    "delayed_dpa": recipe.DelayedScaling(amax_history_len=3, fp8_dpa=True),
    "current_mha": recipe.Float8CurrentScaling(fp8_mha=True),
}


class _Lazy:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # Collection asks for these.
            raise AttributeError(attribute)
        return getattr(load(self._name), attribute)


paddle, ng = _Lazy("paddle"), _Lazy("narrowgauge.paddle")


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def leaf(values, dtype="float32"):
    tensor = paddle.to_tensor(values).astype(dtype)
    tensor.stop_gradient = False
    return tensor


def array(tensor):
    return tensor.detach().astype("float32").numpy()


def randomize(layer):
    """Biases and norms too, so that a missing one shows."""
    for seed, parameter in enumerate(layer.parameters(), 100):
        values = random(*parameter.shape, seed=seed) * (0.2 if parameter.ndim == 2 else 0.7)
        parameter.set_value(paddle.to_tensor(values).astype(parameter.dtype))
    return layer


def quantizing(chosen, **options):
    return ng.fp8_autocast(enabled=chosen is not None, fp8_recipe=chosen, **options)


def step(layer, x, chosen=None, call=None):
    """The output, the gradients and the FP8 state after one forward and backward pass, by name."""
    layer.clear_gradients(set_to_zero=False)
    x = leaf(x)
    with quantizing(chosen):
        y = (call or layer)(x)
    y.backward(paddle.to_tensor(random(*y.shape, seed=7)))
    gradients = {name: array(value.grad) for name, value in layer.named_parameters() if value.grad is not None}
    state = {name: array(value) for name, value in layer.state_dict().items() if "fp8_meta" in name}
    return {"y": array(y), "x": array(x.grad), **gradients, **state}


def assert_same(found, expected, tolerance=0.0):
    """`tolerance` is a share of each tensor's largest value."""
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        bound = tolerance * np.abs(values).max(initial=0)
        np.testing.assert_allclose(found[name], values, rtol=0, atol=bound, equal_nan=False, err_msg=name, strict=True)
