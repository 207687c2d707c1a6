"""A user's Triton kernels inside jit."""

import jax
import jax.extend
import numpy as np
import pytest
from jax.interpreters import mlir

from support.jax_arrays import assert_close, assert_equal, normal

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from narrowgauge.jax import triton_extensions  # noqa: E402
from narrowgauge.jax.triton_extensions import triton_call, triton_call_lowering  # noqa: E402


@triton.jit
def axpy(x, y, out, count, factor, block: tl.constexpr = 128):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + at, factor * tl.load(x + at, at < count) + tl.load(y + at, at < count), at < count)


@triton.autotune([triton.Config({"block": size}, num_warps=2) for size in (64, 512)], key=[])
@triton.heuristics({"is_even": lambda known: known["count"] % known["block"] == 0})
@triton.jit
def add_up(x, total, count, block: tl.constexpr, is_even: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.atomic_add(total, tl.sum(tl.load(x + at) if is_even else tl.load(x + at, at < count, 0)))


@triton.jit
def product(a, b, out, size: tl.constexpr):
    at = tl.arange(0, size)[:, None] * size + tl.arange(0, size)
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at)))


def scaled_sum(x, y, **options):
    constants = {"count": x.size, "factor": 2.0} | options
    return triton_call(x, y, kernel=axpy, out_shape=x, grid=triton.cdiv(x.size, 128), constexprs=constants)


@pytest.mark.gpu
def test_a_kernel_under_jit_and_vmap():
    x, y = normal(0, (3, 1000), (3, 1000))
    assert_equal([jax.jit(scaled_sum)(x, y), jax.vmap(scaled_sum)(x, y)], [2 * x + y] * 2)


@pytest.mark.gpu
def test_a_kernel_with_much_shared_memory():
    a, b = normal(0, (128, 128), (128, 128))
    out = triton_call(a, b, kernel=product, out_shape=a, grid=1, constexprs={"size": 128}, num_warps=8)
    assert_close(out, a @ b, 2**-8)  # TF32


@pytest.mark.gpu
def test_a_primitive_whose_kernel_is_tuned_and_adds_to_an_input():
    primitive = jax.extend.core.Primitive("add_up")
    primitive.def_abstract_eval(lambda x, total: total)

    def lowering(context, *arrays):
        count = context.avals_in[0].size
        grid = lambda known: (triton.cdiv(count, known["block"]),)  # noqa: E731
        return triton_call_lowering(
            context, add_up, *arrays, grid=grid, input_output_aliases={1: 0}, constexprs={"count": count}
        )

    mlir.register_lowering(primitive, lowering, platform="cuda")
    assert jax.jit(primitive.bind)(np.arange(1600, dtype=np.int32), np.int32([5])).item() == 1599 * 800 + 5


def test_a_kernel_is_compiled_into_the_program_and_its_arguments_are_checked(monkeypatch):
    monkeypatch.setattr(triton_extensions, "_gpu", lambda: type("Hopper", (), {"compute_capability": "9.0"}))
    x, y = normal(0, (1000,), (1000,))
    (call,) = jax.make_jaxpr(scaled_sum)(x, y).eqns
    attributes = dict(call.params["attributes"])
    assert attributes["binary"].startswith(b"\x7fELF")
    assert attributes["launch"].val.tolist() == [8, 1, 1, 128, 0, 1]
    with pytest.raises(ValueError, match="triton_call: a key of constexprs is 'blocks'"):
        scaled_sum(x, y, blocks=4)
    with pytest.raises(ValueError, match=r"arguments \['x', 'y', 'out', 'count', 'factor'\] are not in constexprs"):
        triton_call(x, y, kernel=axpy, out_shape=x, grid=1)
    with pytest.raises(TypeError, match=r"Pass a function under triton\.jit"):
        triton_call(x, kernel=print, out_shape=x, grid=1)
