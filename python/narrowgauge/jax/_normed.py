"""A norm and then one product, or two around an activation. It is one pass, which a mesh cuts at its collectives."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from narrowgauge import _arguments, _specs
from narrowgauge.jax import _cuts, _kernels, _mesh, _norms, activation
from narrowgauge.jax._blocks import Blocks
from narrowgauge.jax._cuts import Cut
from narrowgauge.jax._kernels import Kernel
from narrowgauge.jax._mesh import Axes, Mesh, Placed, axes_in, without
from narrowgauge.jax._operands import as_array
from narrowgauge.jax.layernorm import layernorm
from narrowgauge.jax.quantize import QuantizerSet, ScaledTensor
from narrowgauge.jax.sharding import W_FSDP_AXES, W_TP_AXES


class Product(NamedTuple):
    name: str
    kernel: Kernel
    bias: Any
    quantizer_set: QuantizerSet
    kernel_axes: Axes
    input_axes: Axes


class Stages(NamedTuple):
    op: str
    norm: tuple[Any, Any, str, bool, float] | None  # The arguments of `layernorm`.
    products: tuple[Product, ...]
    sm_margin: _norms.SmMargin
    activation_type: Sequence[str] = ()
    activation_params: Mapping[str, float] | None = None
    checkpoint_name: str | None = None


def run(stages: Stages, x: Any, input_axes: Axes, sequence_first: bool) -> jax.Array:
    op, x = stages.op, as_array(stages.op, "the input", x)
    for product in stages.products:
        _mesh.check_axes(op, product.kernel.shape, product.kernel_axes, product.name)
    for axes in (input_axes, *[product.input_axes for product in stages.products]):
        _mesh.check_axes(op, x.shape, axes)
    mesh = Mesh.of(op, x, stages) if x.ndim and stages.products[0].kernel.ndim else None
    return _one_pass(stages, x) if mesh is None else _on_mesh(mesh, stages, x, input_axes, sequence_first)


def _one_pass(stages: Stages, x: jax.Array) -> jax.Array:
    blocks, middle = Blocks(stages.op, x, checkpoint_name=stages.checkpoint_name), None
    if len(stages.products) > 1:
        middle = activation._describe(stages.op, stages.activation_type, stages.activation_params)
    norm = blocks.add_norm(*stages.norm) if stages.norm else None
    linears = tuple(_kernels.add(blocks, *product[:4]) for product in stages.products)
    y = blocks.run([_specs.Block(linears, norm, activation=middle)], stages.sm_margin)[0]
    return y.reshape((*x.shape[:-1], *stages.products[-1].kernel.shape[1:]))


def _on_mesh(mesh: Mesh, stages: Stages, x: jax.Array, input_axes: Axes, sequence_first: bool) -> jax.Array:
    """The first kernel is split by its outputs, and a second one by its inputs."""
    first, *others = stages.products
    tokens = _cuts.tokens_of(mesh, x, input_axes or first.input_axes, sequence_first)
    usual = (W_FSDP_AXES, *[None] * (first.kernel.ndim - 2), W_TP_AXES)[: first.kernel.ndim]
    stored = [_cuts.stored_split(mesh, first.kernel, first.kernel_axes, usual)]
    used = [((), *without(stored[0][1:], _cuts.data_axes(tokens)))]
    for last in others:
        usual = (W_TP_AXES, *[None] * (last.kernel.ndim - 2), W_FSDP_AXES)[: last.kernel.ndim]
        stored.append(_cuts.stored_split(mesh, last.kernel, last.kernel_axes, usual))
        named = mesh.named((*x.shape[:-1], last.kernel.shape[0]), last.input_axes)
        hidden = used[0][-1] or without(named, _cuts.data_axes(tokens))[-1]
        hidden = () if any(isinstance(each.kernel, ScaledTensor) for each in stages.products) else hidden
        used = [((), (), hidden), (hidden, *[()] * (last.kernel.ndim - 1))]
    cut = Cut.of(tokens, axes_in(used[0]), used[-1][0], tokens)
    products = tuple(
        product._replace(
            kernel=cut.kernel(product.kernel, kept, split),
            bias=_cuts.placed_bias(stages.op, product.bias, product.kernel.shape[1:], split[1:]),
        )
        for product, kept, split in zip(stages.products, stored, used, strict=True)
    )
    arguments = stages._replace(products=products), Placed(x, cut.tokens)
    return mesh.run(lambda *own: [_on_a_device(cut, *own)], arguments, [cut.results + used[-1][1:]])[0]


def _on_a_device(cut: Cut, stages: Stages, x: jax.Array) -> jax.Array:
    *products, last = (each._replace(quantizer_set=cut.quantizers(each.quantizer_set)) for each in stages.products)
    products.append(last._replace(bias=None) if cut.rows else last)
    measures = any(getattr(each.quantizer_set, "amax_axes", ()) for each in products)
    if stages.norm and (measures or cut.gathers):
        with _arguments.on_behalf_of(stages.op):
            x, stages = layernorm(x, *stages.norm, sm_margin=stages.sm_margin), stages._replace(norm=None)
    x = cut.enter(x)
    if measures and len(products) > 1:
        hidden = _one_pass(stages._replace(products=(products.pop(0),)), x)
        x = activation.activation(hidden, stages.activation_type, None, stages.activation_params)
    y = cut.leave(_one_pass(stages._replace(products=tuple(products)), x))
    return _cuts.add_bias(stages.op, y, last.bias) if cut.rows else y
