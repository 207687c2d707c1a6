"""Runs blocks: as one native pass as far as C++ can hold them, and otherwise stage by stage."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag

from narrowgauge import _specs
from narrowgauge._specs import chain
from narrowgauge.jax import _mesh
from narrowgauge.jax._blocks import Blocks, allows_tf32, compute_dtype
from narrowgauge.jax._call import Call
from narrowgauge.jax.attention._sequences import unless_packed
from narrowgauge.jax.flax import _dropout, _sharded
from narrowgauge.jax.flax._attention_stage import Attention
from narrowgauge.jax.flax._stages import Activation, Block, Norm, Outputs, Product
from narrowgauge.jax.quantize import noop_quantizer_set

__all__ = ["Outputs", "run"]


def run(
    op: str, x: jax.Array, blocks: Sequence[Block], checkpoint_name: str | None = None, factor: float | None = None
) -> Outputs:
    """For `jax.checkpoint`, `checkpoint_name` names what the passes with products return and save.

    The output has the features of the last kernel, and is multiplied by `factor`.
    """
    _mesh.check_axes(op, x.shape, blocks[0].input_axes)
    for product in itertools.chain.from_iterable(block.products for block in blocks):
        _mesh.check_axes(op, x.shape, product.input_axes)

    def on_a_device(x: jax.Array, blocks: Sequence[Block]) -> Outputs:
        y, normed = _run(op, x, blocks, checkpoint_name)
        for block in blocks:
            if isinstance(block.middle, Attention):
                scores = block.middle.scores
                y = unless_packed(y, scores.sequences, int(scores.sequence_first))
        y = y if factor is None else _scale(op, y, factor)
        if products := blocks[-1].products:
            y = y.reshape(*y.shape[:-1], *products[-1].parts[0].kernel.shape[1:])
        return y, normed

    mesh = _mesh.Mesh.of(op, x, blocks)
    return on_a_device(x, blocks) if mesh is None else _sharded.run(mesh, x, blocks, on_a_device)


def _run(op: str, x: jax.Array, blocks: Sequence[Block], checkpoint_name: str | None) -> Outputs:
    normed = None
    for is_native, group in itertools.groupby(blocks, lambda block: block.is_native):
        if is_native:
            x, normed = _one_pass(op, x, list(group), checkpoint_name)
        else:
            for block in group:
                x, normed = (_with_collectives if block.has_collectives else _in_stages)(op, x, block, checkpoint_name)
    return x, normed


def _scale(op: str, x: jax.Array, factor: float) -> jax.Array:
    call = Call(op)
    return call(chain.ChainPass(call.add("the output", x), (chain.stage(op, chain.Scale(factor)),), None, None, False))[
        0
    ]


def _one_pass(op: str, x: jax.Array, blocks: Sequence[Block], checkpoint_name: str | None) -> Outputs:
    first = blocks[0]
    call = Blocks(op, x, checkpoint_name=checkpoint_name)
    results = call.run([_describe(call, block) for block in blocks])
    if isinstance(first.middle, Attention) and first.middle.cache:
        first.middle.cache.store(results)
    if not first.return_norm_output:
        return results[0], None
    return results[0], results[1] if first.norm else x


def _describe(call: Blocks, block: Block) -> _specs.Block:
    norm, middle = block.norm, block.middle
    return _specs.Block(
        norm=call.add_norm(*norm) if norm else None,
        linears=tuple(_describe_product(call, product) for product in block.products),
        return_norm_output=bool(norm and block.return_norm_output),
        activation=middle.spec if isinstance(middle, Activation) else None,
        attention=middle.describe(call) if isinstance(middle, Attention) else None,
        dropout=block.dropout.describe(call) if block.dropout else None,
        residual=block.residual,
        residual_after_norm=bool(norm and block.residual_after_norm),
    )


def _describe_product(call: Blocks, product: Product) -> _specs.Linear:
    kernels = [part.kernel.reshape(len(part.kernel), math.prod(part.kernel.shape[1:])) for part in product.parts]
    biases = [part.bias.ravel() for part in product.parts if part.bias is not None]
    return call.add_side_by_side(kernels, biases, product.quantizer_set)


def _with_collectives(op: str, x: jax.Array, block: Block, checkpoint_name: str | None) -> Outputs:
    """The products and what lies between them stay one pass. The norm joins it if every device has all its rows."""
    cut: Any = block.cut
    inner, normed, bias = (
        Block(block.products, block.norm, middle=block.middle, inner_dropout=block.inner_dropout),
        x,
        None,
    )
    if block.norm and (cut.gathers or block.return_norm_output or block.residual_after_norm):
        normed, inner = _one_pass(op, x, [Block((), block.norm)], checkpoint_name)[0], inner._replace(norm=None)
    if cut.rows:
        *others, last = block.products
        (weights,) = last.parts
        bias = None if weights.bias is None else weights.bias.ravel()
        inner = inner._replace(products=(*others, last._replace(parts=(weights._replace(bias=None),))))
    y = cut.leave(_run(op, cut.enter(normed), [inner], checkpoint_name)[0])
    residual = (normed if block.residual_after_norm else x) if block.residual else None
    return _dropout.apply(op, y, block.dropout, residual, bias), normed if block.return_norm_output else None


def _in_stages(op: str, x: jax.Array, block: Block, checkpoint_name: str | None) -> Outputs:
    def multiply(x: jax.Array, product: Product, norm: Norm | None = None, wants_input: bool = False) -> Outputs:
        if norm and product.measures:
            x, norm = _one_pass(op, x, [Block((), norm)], checkpoint_name)[0], None
        alone = Block((product,), norm, return_norm_output=wants_input or product.is_adapted)
        y, factor = _one_pass(op, x, [alone], checkpoint_name)
        return _adapt(op, factor, product, y) if factor is not None and product.is_adapted else y, factor

    middle = block.middle
    y, normed = multiply(x, block.products[0], block.norm, block.return_norm_output or block.residual_after_norm)
    if isinstance(middle, Attention):
        y = middle.attend(op, y, None if middle.encoded is None else multiply(middle.encoded, block.products[1])[0])
    elif middle:
        y = _dropout.apply(op, middle(y), block.inner_dropout)
    if middle:
        y = multiply(y, block.products[-1])[0]
    residual = (normed if block.residual_after_norm else x) if block.residual else None
    return _dropout.apply(op, y, block.dropout, residual), normed if block.return_norm_output else None


def _adapt(op: str, x: jax.Array, product: Product, y: jax.Array) -> jax.Array:
    """`y + factor * x @ down @ up`, unquantized. With `up` block-diagonal, two products serve all adapters."""
    adapters = [part.adapter for part in product.parts if part.adapter]
    down = jnp.concatenate([adapter.down for adapter in adapters], axis=1)
    up = block_diag(*[matrix for adapter in adapters for matrix in adapter.up])
    call = Blocks(op, x)
    stages = (
        call.add_linear(down.T, None, noop_quantizer_set, "lora_a_kernel", transposed=False),
        chain.Scale(adapters[0].factor),
        call.add_linear(up.T, None, noop_quantizer_set, "lora_b_kernel", transposed=False),
        chain.Add(call.add("the product", y)),
    )
    spec = chain.ChainPass(
        call.x, tuple(chain.stage(op, each) for each in stages), None, compute_dtype(x), allows_tf32(x)
    )
    return call(spec)[0]
