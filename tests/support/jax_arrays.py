"""Inputs for the JAX tests, and comparisons with references in float64."""

import jax
import jax.extend
import numpy as np


def normal(seed, *shapes, dtype=np.float32):
    """One array for each shape, made on the host so that nothing is compiled."""
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape).astype(dtype) for shape in shapes]


def step(function, seed=99):
    """From `function`'s arguments to its result, and their gradients for a fixed incoming one."""

    def run(*arrays):
        result, pull = jax.vjp(function, *arrays)
        generator = np.random.default_rng(seed)

        def upstream(y):
            """Multiples of 1/8, which every type holds exactly. They lie on a mesh as `y` does."""
            return jax.numpy.zeros_like(y) + (generator.integers(-16, 17, y.shape) / 8).astype(y.dtype)

        return result, pull(jax.tree.map(upstream, result))

    return run


def with_gradients(function, *arrays, seed=99):
    """That, from one compilation."""
    return jax.jit(step(function, seed))(*arrays)


def in_float64(function, *arrays, gradients=True):
    """`with_gradients` of a function in plain jax.numpy, on the CPU."""
    wide = jax.tree.map(lambda array: np.asarray(array, np.float64), arrays)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, with_gradients(function, *wide) if gradients else jax.jit(function)(*wide))


def assert_close(actual, expected, tolerance=1e-5):
    """In every leaf, each element is within `tolerance` of the leaf's largest."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        assert ours.shape == theirs.shape, f"{jax.tree_util.keystr(path)} has shape {ours.shape}, not {theirs.shape}"
        bound = tolerance * np.abs(theirs).max(initial=0)
        np.testing.assert_allclose(ours, theirs, 0, bound, equal_nan=False, err_msg=jax.tree_util.keystr(path))


def assert_equal(actual, expected):
    assert_close(actual, expected, 0)


def assert_matches_float64(ours, plain, *arrays, tolerance=1e-5):
    found = with_gradients(ours, *arrays)
    assert_close(found, in_float64(plain, *arrays), tolerance)
    return found


def requests(function, *arrays):
    """What the handler is told of each pass that `function` runs."""

    def within(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "ffi_call":
                yield dict(equation.params["attributes"])["request"]
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from within(inner)

    return list(within(jax.make_jaxpr(function)(*arrays).jaxpr))
