"""Which axes of the mesh serve which kind of parallelism."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import jax

__all__ = ["MeshResource", "global_mesh_resource", "global_shard_guard"]


@dataclass(frozen=True)
class MeshResource:
    """The mesh axes for data, tensor, tensor and sequence, fully sharded data, pipeline and context parallelism."""

    dp_resource: str | None = None
    tp_resource: str | None = None
    tpsp_resource: str | None = None
    fsdp_resource: str | None = None
    pp_resource: str | None = None
    cp_resource: str | None = None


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
