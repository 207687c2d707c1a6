"""Where products meet the mesh: which axes share out their work, and the collectives before and after them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax

from narrowgauge import _specs
from narrowgauge._specs import chain
from narrowgauge.jax import _manual, _mesh, _shared_scales, sharding
from narrowgauge.jax._call import Call
from narrowgauge.jax._mesh import Axes, Mesh, MeshAxes, Placed, Split, axes_in, only, without
from narrowgauge.jax._operands import as_array
from narrowgauge.jax.quantize import Quantizer, QuantizerSet, ScaledTensor


def data_axes(tokens: Split) -> set[Any]:
    """Along these, devices have different tokens. So a kernel that they split is gathered, as in FSDP."""
    resource = sharding.global_mesh_resource()
    tensor = axes_in(map(sharding._as_axes, (resource.tp_resource, resource.tpsp_resource)))
    data = resource.dp_resource, resource.fsdp_resource, resource.cp_resource, resource.ep_resource
    return {*axes_in(tokens), *axes_in(map(sharding._as_axes, data))} - set(tensor)


def tokens_of(mesh: Mesh, x: jax.Array, axes: Axes, sequence_first: bool) -> Split:
    """The split of all axes of an activation but the last."""
    return mesh.split(x, axes, _mesh.usual_tokens(x.ndim, sequence_first))[:-1]


def stored_split(mesh: Mesh, kernel: jax.Array | ScaledTensor, axes: Axes, usual: Axes = None) -> Split:
    """Codes are whole on every device, since their scales are laid out for the whole matrix."""
    if isinstance(kernel, ScaledTensor):
        return ((),) * kernel.ndim
    return mesh.split(kernel, axes, mesh.named(kernel.shape, usual))


@dataclasses.dataclass(frozen=True)
class Cut:
    """Of one product, or of two with what lies between them. The splits are those of the axes before the features."""

    tokens: Split  # Of the input.
    columns: MeshAxes  # They share out the first product's outputs.
    rows: MeshAxes  # They share out the last product's inputs, so its results are summed over them.
    results: Split

    @classmethod
    def of(cls, tokens: Split, columns: MeshAxes, rows: MeshAxes, wanted: Split) -> Self:
        """`wanted` is how the result's tokens should lie. Where it names one of `rows`, the sum is scattered."""
        inner = without(tokens, columns + rows)

        def with_minor(minor: Split) -> Split:
            return tuple(map(tuple.__add__, inner, minor))

        return cls(with_minor(only(tokens, columns)), columns, rows, with_minor(only(wanted, rows)))

    def fitted(self, mesh: Mesh, shape: Sequence[int]) -> Self:
        """Scatters the sum only as far as the result's shape allows."""
        return dataclasses.replace(self, results=mesh.fit(shape[: len(self.results)], self.results))

    @property
    def inner(self) -> Split:
        """Of the tokens that the products see."""
        return without(self.tokens, self.columns)

    @property
    def gathers(self) -> bool:
        return self.inner != self.tokens

    def enter(self, x: jax.Array) -> jax.Array:
        return _mesh.gather(x, only(self.tokens, self.columns))

    def leave(self, y: jax.Array) -> jax.Array:
        for index, axes in enumerate(only(self.results, self.rows)):
            y = jax.lax.psum_scatter(y, axes, scatter_dimension=index, tiled=True) if axes else y
        summed = tuple(axis for axis in self.rows if axis not in axes_in(self.results))
        return jax.lax.psum(y, summed) if summed else y

    def kernel(self, kernel: Any, stored: Split, used: Split) -> Any:
        return kernel if isinstance(kernel, ScaledTensor) else Placed(kernel, used, only(stored, axes_in(self.inner)))

    def quantizers(self, given: QuantizerSet) -> QuantizerSet:
        """Inside `shard_map`: with noise of this device's own, and with the amaxes of all."""
        if not isinstance(given, QuantizerSet) or given.x is None:
            return given
        axes = _manual.in_order({*axes_in(self.tokens), *self.columns, *self.rows})
        if "current" in given._scalings():
            given = dataclasses.replace(given, amax_axes=given.amax_axes + axes)
        keyed = {
            name: dataclasses.replace(each, key=_mesh.own_key(each.key, axes))
            for name in ("x", "kernel", "dgrad")
            if (each := getattr(given, name)) is not None and each.key is not None
        }
        return dataclasses.replace(given, **keyed)


def by_shares(
    mesh: Mesh, function: Callable[..., jax.Array], arguments: Sequence[Any], quantizer: Any, result: Split
) -> jax.Array:
    """For a function without products, whose last argument is the quantizer that rounds its result."""
    axes = axes_in(result)

    def on_a_device(quantizer: Any, *own: Any) -> list[jax.Array]:
        if not isinstance(quantizer, Quantizer) or quantizer.spec.scaling != "current":
            if getattr(quantizer, "key", None) is not None:
                quantizer = dataclasses.replace(quantizer, key=_mesh.own_key(quantizer.key, axes))
            return [function(*own, quantizer)]
        call, y = Call(mesh.op), function(*own, None)
        slot, spec = call.add("the result", y), _shared_scales.as_delayed(quantizer.spec)
        state = _shared_scales.add_state(call, _shared_scales.scale_of(quantizer.spec, axes, y))
        stage = chain.stage(mesh.op, chain.Quantize(spec, _specs.UNQUANTIZED, state, None))
        return call(chain.ChainPass(slot, (stage,), None, None, False))[:1]

    return mesh.run(on_a_device, (quantizer, *arguments), [result])[0]


def placed_bias(op: str, bias: Any, features: Sequence[int], split: Split) -> Placed | None:
    """It may also be given flat."""
    if bias is None:
        return None
    bias = as_array(op, "bias", bias)
    if bias.shape not in (tuple(features), (flat := math.prod(features),)):
        raise ValueError(f"{op}: bias has shape {list(bias.shape)}. Pass one of shape {list(features)} or [{flat}].")
    return Placed(bias.reshape(features), split)


def add_bias(op: str, y: jax.Array, bias: jax.Array | None) -> jax.Array:
    """After the sum over devices, so that it counts once."""
    if bias is None:
        return y
    call, rows = Call(op), y.reshape(*y.shape[: y.ndim - bias.ndim], bias.size)
    spec = _specs.BiasDropoutAddPass(call.add("the product", rows), call.add("bias", bias.ravel()), None, None)
    return call(spec)[0].reshape(y.shape)
