"""Which axes of the mesh serve which kind of parallelism."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax

__all__ = [
    "BATCH_AXES",
    "HEAD_AXES",
    "HIDDEN_AXES",
    "HIDDEN_TP_AXES",
    "JOINED_AXES",
    "SEQLEN_AXES",
    "SEQLEN_CP_AXES",
    "SEQLEN_TP_AXES",
    "W_FSDP_AXES",
    "W_JOINED_AXES",
    "W_NO_SHARD_AXES",
    "W_TP_AXES",
    "MeshResource",
    "get_sharding_map_logic_axis_to_mesh_axis",
    "global_mesh_resource",
    "global_shard_guard",
]

# The logical axes of activations, and then of parameters.
BATCH_AXES = "nvte_batch"
SEQLEN_AXES = "nvte_seqlen"
SEQLEN_TP_AXES = "nvte_seqlen_tp"
SEQLEN_CP_AXES = "nvte_seqlen_cp"
HEAD_AXES = "nvte_head"
HIDDEN_AXES = "nvte_hidden"
HIDDEN_TP_AXES = "nvte_hidden_tp"
JOINED_AXES = "nvte_joined"
W_NO_SHARD_AXES = "nvte_w_no_shard"
W_FSDP_AXES = "nvte_w_fsdp"
W_TP_AXES = "nvte_w_tp"
W_JOINED_AXES = "nvte_w_joined"


@dataclass(frozen=True)
class MeshResource:
    """The mesh axes for data, tensor, tensor and sequence, fully sharded data, pipeline and context parallelism.

    `dp_resource` and `fsdp_resource` may each be a tuple of them. `ep_resource` is the axis of the experts, which
    outside them splits the batch.
    """

    dp_resource: str | tuple[str, ...] | None = None
    tp_resource: str | None = None
    tpsp_resource: str | None = None
    fsdp_resource: str | tuple[str, ...] | None = None
    pp_resource: str | None = None
    cp_resource: str | None = None
    ep_resource: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, str | tuple | None):
                raise TypeError(f"MeshResource: {name} is {value!r}. Pass the name of a mesh axis, or None.")


def _as_axes(entry: Any) -> tuple[Any, ...]:
    """Of a field, a rule or an entry of a `PartitionSpec`."""
    return tuple(entry) if isinstance(entry, tuple | list) else (entry,) if entry else ()


def _joined(*entries: Any) -> str | tuple[str, ...] | None:
    axes = tuple(dict.fromkeys(axis for entry in entries for axis in _as_axes(entry)))
    return axes[0] if len(axes) == 1 else axes or None


_resource = jax.make_user_context(MeshResource())


def global_shard_guard(resource: MeshResource) -> AbstractContextManager[None]:
    """Makes `resource` this thread's. A jitted function is traced again when it changes."""
    if not isinstance(resource, MeshResource):
        raise TypeError(f"global_shard_guard: resource is {resource!r}. Pass a MeshResource.")
    guard: AbstractContextManager[None] = _resource(resource)
    return guard


def global_mesh_resource() -> MeshResource:
    resource: MeshResource = _resource.value
    return resource


def get_sharding_map_logic_axis_to_mesh_axis() -> dict[str, str | tuple[str, ...] | None]:
    """The mesh axes over which the present `MeshResource` splits each logical axis."""
    mesh = global_mesh_resource()
    return {
        **dict.fromkeys((SEQLEN_AXES, HIDDEN_AXES, JOINED_AXES, W_NO_SHARD_AXES, W_JOINED_AXES)),
        **dict.fromkeys((HEAD_AXES, HIDDEN_TP_AXES, W_TP_AXES), _joined(mesh.tpsp_resource, mesh.tp_resource)),
        BATCH_AXES: _joined(mesh.dp_resource, mesh.fsdp_resource, mesh.ep_resource),
        SEQLEN_TP_AXES: mesh.tpsp_resource,
        SEQLEN_CP_AXES: mesh.cp_resource,
        W_FSDP_AXES: mesh.fsdp_resource,
    }
