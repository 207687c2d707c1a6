"""Which axes of the mesh serve which kind of parallelism."""

import jax

from narrowgauge.compat._missing import missing
from narrowgauge.jax._mesh import Axes, Mesh, current
from narrowgauge.jax.sharding import (
    BATCH_AXES,
    HEAD_AXES,
    HIDDEN_AXES,
    HIDDEN_TP_AXES,
    JOINED_AXES,
    SEQLEN_AXES,
    SEQLEN_CP_AXES,
    SEQLEN_TP_AXES,
    W_FSDP_AXES,
    W_JOINED_AXES,
    W_NO_SHARD_AXES,
    W_TP_AXES,
    MeshResource,
    get_sharding_map_logic_axis_to_mesh_axis,
    global_mesh_resource,
    global_shard_guard,
)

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
    "get_all_mesh_axes",
    "get_sharding_map_logic_axis_to_mesh_axis",
    "global_mesh_resource",
    "global_shard_guard",
    "with_sharding_constraint_by_logical_axes",
]
__getattr__ = missing(__name__)


def get_all_mesh_axes() -> tuple[str, ...]:
    """Those of the present mesh, whether or not the `MeshResource` names them."""
    mesh = current()
    return () if mesh is None else tuple(mesh.axis_names)


def with_sharding_constraint_by_logical_axes(x: jax.Array, logical_axis_names: Axes) -> jax.Array:
    """Flax's present rules translate the names, and then the `MeshResource`."""
    mesh = Mesh.of("with_sharding_constraint_by_logical_axes", x)
    return x if mesh is None else mesh.constrain(x, logical_axis_names)
