"""Matrix products under any recipe."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from narrowgauge import _arguments, _specs
from narrowgauge.jax import _cuts, _kernels, _mesh, _shared_scales
from narrowgauge.jax._blocks import Blocks
from narrowgauge.jax._kernels import Kernel
from narrowgauge.jax._mesh import Axes, Mesh, Placed, axes_in, without
from narrowgauge.jax._operands import as_array
from narrowgauge.jax.collectives import CollectiveOpSet, _forward_of
from narrowgauge.jax.quantize import QuantizerSet, ScaledTensor, noop_quantizer_set
from narrowgauge.jax.sharding import W_FSDP_AXES, W_TP_AXES, global_mesh_resource

__all__ = ["dense", "grouped_dense"]

ContractingDims = tuple[Sequence[int], Sequence[int]]

_MOST_STACKED = 3  # An axis this short stacks matrices, such as those of queries, keys and values.


def _contracted(op: str, dims: Any, x: jax.Array, kernel: Kernel) -> tuple[list[int], list[int]]:
    """The contracted axes of each, counted from the front."""
    try:
        of_x, of_kernel = (
            [range(array.ndim)[axis] for axis in axes] for array, axes in zip((x, kernel), dims, strict=True)
        )
        is_valid = len(set(of_x)) == len(of_x) == len(of_kernel) == len(set(of_kernel))
    except (IndexError, TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise ValueError(
            f"{op}: contracting_dims is {dims!r}, for shapes {list(x.shape)} and {list(kernel.shape)}. Pass two "
            "sequences of equally many axes, one of the input's and one of the kernel's."
        )
    if [x.shape[axis] for axis in of_x] != [kernel.shape[axis] for axis in of_kernel]:
        raise ValueError(
            f"{op}: the input has shape {list(x.shape)}, but kernel has shape {list(kernel.shape)}. Make the input's "
            f"axes {of_x} as long as the kernel's axes {of_kernel}."
        )
    return of_x, of_kernel


def _shared_out(kernel: Kernel, contracted: Sequence[int], by_inputs: bool) -> Axes:
    """Logical axes that split a kernel's inputs or its outputs over the tensor axis, and the others as FSDP does."""
    inputs = sorted(contracted)
    outputs = [axis for axis in range(kernel.ndim) if axis not in inputs]
    names: list[str | None] = [None] * kernel.ndim
    for name, axes in zip((W_TP_AXES, W_FSDP_AXES), (inputs, outputs) if by_inputs else (outputs, inputs), strict=True):
        if axes:
            names[next((axis for axis in axes if kernel.shape[axis] > _MOST_STACKED), axes[-1])] = name
    return names


def dense(
    x: jax.Array,
    kernel: Kernel,
    bias: jax.Array | None = None,
    contracting_dims: ContractingDims = ((1,), (0,)),
    transpose_batch_sequence: bool = False,
    input_axes: Axes = None,
    kernel_axes: Axes = None,
    output_axes: Axes = None,
    collective_op_set: CollectiveOpSet | None = None,
    quantizer_set: QuantizerSet = noop_quantizer_set,
) -> jax.Array:
    """`lax.dot_general(x, kernel, (contracting_dims, ((), ()))) + bias`, in the dtype of `x`.

    Nothing is copied if the contracted axes come last in `x`, and first or last in `kernel`. On a mesh, the logical
    axes say how the work is shared out. Without `input_axes`, the batch comes first unless `transpose_batch_sequence`.
    Without `kernel_axes`, the collective says how the kernel is shared out.
    """
    op = "dense"
    collective = _forward_of(op, "collective_op_set", collective_op_set)
    x, kernel = as_array(op, "the input", x), _kernels.checked(op, "kernel", kernel)
    dims = _contracted(op, contracting_dims, x, kernel)
    if not (collective.is_none or kernel_axes):
        kernel_axes = _shared_out(kernel, dims[1], collective.is_reduce_scatter)
    rows, columns = _others(x, dims[0]), _others(kernel, dims[1])
    shape = [x.shape[axis] for axis in rows] + [kernel.shape[axis] for axis in columns]
    _mesh.check_axes(op, x.shape, input_axes)
    _mesh.check_axes(op, kernel.shape, kernel_axes, "kernel")
    _mesh.check_axes(op, shape, output_axes, "the output")
    if (mesh := Mesh.of(op, x, kernel)) is None:
        return _multiply(x, kernel, bias, quantizer_set, *dims)

    usual = dict(zip(rows, _mesh.usual_tokens(len(rows), transpose_batch_sequence, ()), strict=True))
    of_x = mesh.split(x, input_axes, tuple(usual.get(axis, ()) for axis in range(x.ndim)))
    tokens, stored = tuple(of_x[axis] for axis in rows), _cuts.stored_split(mesh, kernel, kernel_axes)
    against = axes_in(tuple(stored[axis] for axis in (columns if collective.is_reduce_scatter else dims[1])))
    if not collective.is_none and global_mesh_resource().tpsp_resource in against:
        raise ValueError(
            f"{op}: collective_op_set is {collective.name}, but kernel_axes is {kernel_axes!r}, which splits the other "
            "side of the kernel along tpsp_resource. Name the other collective, or leave one of the two out."
        )
    used = list(without(stored, _cuts.data_axes(tokens)))
    if not isinstance(kernel, ScaledTensor):  # Taking a share of a whole kernel costs nothing.
        for own, its in zip(*dims, strict=True):
            used[its] = used[its] or without(of_x, axes_in(used))[own]
    features, inputs = (tuple(used[axis] for axis in axes) for axes in (columns, dims[1]))
    wanted = mesh.named(shape, output_axes) if output_axes else mesh.fit(shape[: len(rows)], tuple(usual.values()))
    cut = _cuts.Cut.of(tokens, axes_in(features), axes_in(inputs), wanted[: len(rows)]).fitted(mesh, shape)

    def on_a_device(x: jax.Array, kernel: Kernel, bias: Any, quantizers: QuantizerSet) -> list[jax.Array]:
        x = cut.enter(x.transpose(rows + dims[0]))
        last = list(range(len(rows), x.ndim))
        y = cut.leave(_multiply(x, kernel, None if cut.rows else bias, cut.quantizers(quantizers), last, dims[1]))
        return [_cuts.add_bias(op, y, bias) if cut.rows else y]

    split = dict(zip(rows + dims[0], cut.tokens + inputs, strict=True))
    arguments = (
        Placed(x, tuple(split[axis] for axis in range(x.ndim))),
        cut.kernel(kernel, stored, tuple(used)),
        _cuts.placed_bias(op, bias, shape[len(rows) :], features),
        quantizer_set,
    )
    return mesh.constrain(mesh.run(on_a_device, arguments, [cut.results + features])[0], output_axes)


def _others(array: Kernel, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(array.ndim) if axis not in axes]


def _multiply(
    x: jax.Array, kernel: Kernel, bias: Any, quantizer_set: QuantizerSet, of_x: list[int], of_kernel: list[int]
) -> jax.Array:
    rows = _others(x, of_x)
    leading, features = [x.shape[axis] for axis in rows], [kernel.shape[axis] for axis in _others(kernel, of_kernel)]
    blocks = Blocks("dense", x.transpose(rows + of_x).reshape(*leading, math.prod(x.shape[axis] for axis in of_x)))
    linear = _kernels.add(blocks, "kernel", kernel, bias, quantizer_set, of_kernel)
    return blocks.run([_specs.Block((linear,))])[0].reshape((*leading, *features))


def grouped_dense(
    x: jax.Array,
    kernel: jax.Array,
    group_sizes: jax.Array,
    contracting_dims: ContractingDims = ((1,), (1,)),
    bias: jax.Array | None = None,
    *,
    quantizer_set: QuantizerSet = noop_quantizer_set,
    kernel_amax: jax.Array | None = None,
) -> jax.Array:
    """Multiplies each run of `group_sizes[g]` rows of `x` by `kernel[g]`, and adds `bias[g]`.

    `kernel` is [groups, in, out], or [groups, out, in] if its last axis is contracted. The sizes stay on the device.
    Under current scaling, `kernel_amax`, [groups], spares measuring the kernels.
    """
    op = "grouped_dense"
    x, kernel = as_array(op, "the input", x), as_array(op, "kernel", kernel)
    if x.ndim != 2 or kernel.ndim != 3 or kernel.shape[0] == 0:
        raise ValueError(
            f"{op}: the input has shape {list(x.shape)} and kernel {list(kernel.shape)}. Pass a matrix, and one or "
            "more matrices in a stack."
        )
    of_x, of_kernel = _contracted(op, contracting_dims, x, kernel)
    _arguments.choose(op, "contracting_dims", (tuple(of_x), tuple(of_kernel)), (((1,), (1,)), ((1,), (2,))))
    groups, features = kernel.shape[0], kernel.shape[3 - of_kernel[0]]
    for name, array, shape in (
        ("group_sizes", group_sizes, (groups,)),
        ("kernel_amax", kernel_amax, (groups,)),
        ("bias", bias, (groups, features)),
    ):
        if array is not None and as_array(op, name, array).shape != shape:
            raise ValueError(
                f"{op}: {name} has shape {list(array.shape)}, but kernel has shape {list(kernel.shape)}. Pass one of "
                f"shape {list(shape)}."
            )
    blocks = Blocks(op, x)
    linear = blocks.add_experts(kernel, bias, quantizer_set, group_sizes, transposed=of_kernel == [1])
    if kernel_amax is not None:
        linear = _shared_scales.add_kernel_amax(blocks, linear, as_array(op, "kernel_amax", kernel_amax))
    return blocks.run([_specs.Block((linear,))])[0]
