"""One direction of a pass: its plan while it is traced, and the call that XLA makes when it runs."""

import json
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from narrowgauge import _specs
from narrowgauge._formats import EXPORTED_PASS
from narrowgauge.jax import _library, _manual
from narrowgauge.jax._operands import Operand, Role, View


def gpu_for(op: str, array: jax.Array) -> int | None:
    """The index of the GPU to plan for, or None for the CPU. A tracer has no device, and takes the default one."""
    device: Any = jax.default_device.value
    if not isinstance(array, jax.core.Tracer):
        device = min(array.sharding.addressable_devices, key=operator.attrgetter("id"))
    elif device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    if device.platform == "cpu":
        return None
    if "cuda" not in device.client.platform_version.lower():
        raise ValueError(f"{op}: the input is on device {device}. Move it to the CPU or a CUDA device.")
    return int(device.local_hardware_id)


class Output(NamedTuple):
    dtype: str
    shape: list[int]
    stored_shape: list[int]
    order: list[int]  # Of its axes in memory.

    def restore(self, stored: jax.Array) -> jax.Array:
        """The output as the pass means it. XLA's choice of layouts mostly makes this free."""
        if stored.ndim < len(self.shape):
            return jnp.broadcast_to(stored, self.shape)
        return stored.transpose(np.argsort(self.order).tolist())


class Outcome(NamedTuple):
    outputs: list[jax.Array]  # As stored.
    saved: jax.Array
    operands: list[jax.Array]  # Those that are written have their new values.


class Request:
    """`text` is all that the handler is told, so that compiled programs can be cached, exported and shared."""

    def __init__(self, gpu: int | None, spec: Any, views: Sequence[View], **fields: Any) -> None:
        fields |= {"spec": _specs.as_fields(spec), "arguments": [view._asdict() for view in views]}
        self.text = json.dumps(
            {"version": EXPORTED_PASS.version} | fields, separators=(",", ":"), default=np.generic.item
        )
        self.views = views
        plan = _library.describe(self.text, gpu)
        self.outputs = [Output(*output) for output in plan["outputs"]]
        self.returned: list[int] = plan["results"] + plan["reports"]
        self.result_count = len(plan["results"])
        self.kept_slots: list[int] = plan["kept_slots"]
        # By the forward pass's slot: the output, and its first row and rows unless the gradient is all of it.
        self.gradients: Mapping[int, list[int]] = {slot: place for slot, *place in plan["gradients"]}
        self._arenas = [jax.ShapeDtypeStruct([plan[name]], jnp.uint8) for name in ("saved_bytes", "workspace_bytes")]

    def run(self, operands: Sequence[Operand], arrays: Sequence[jax.Array], kept: Sequence[jax.Array] = ()) -> Outcome:
        """The call's operands are `arrays` and then `kept`."""
        types = [jax.ShapeDtypeStruct(output.stored_shape, jnp.dtype(output.dtype)) for output in self.outputs]
        types += self._arenas
        aliases = {}
        for index, operand in enumerate(operands):
            if operand.is_written:
                aliases[index] = len(types)
                types.append(jax.ShapeDtypeStruct(arrays[index].shape, arrays[index].dtype))
        call = jax.ffi.ffi_call(_library.TARGET, types, vmap_method="sequential", input_output_aliases=aliases)
        axes = _manual.varying_axes(*arrays, *kept)
        read: list[Any] = [
            np.zeros((), array.dtype) if operand.role is Role.STAND_IN else array
            for operand, array in zip(operands, arrays, strict=True)
        ]

        attributes = {"request": self.text, "aliases": _library.describe_aliases(aliases, arrays)}

        def launch(*given: jax.Array) -> list[jax.Array]:
            # `vmap` with an `spmd_axis_name` makes only its mapped operands vary along that axis.
            axes = _manual.varying_axes(*given)
            results = call(*[_manual.vary(array, axes) for array in given], **attributes)
            return [_manual.vary(result, axes) for result in results]

        results = (jax.custom_batching.sequential_vmap(launch) if axes else launch)(*read, *kept)
        results = [_manual.vary(result, axes) for result in results]
        after = [results[aliases[index]] if index in aliases else array for index, array in enumerate(arrays)]
        return Outcome(results[: len(self.outputs)], results[len(self.outputs)], after)
