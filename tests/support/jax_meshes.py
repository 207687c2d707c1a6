"""Meshes of eight CPU devices, and what a compiled program sends between them."""

import collections
import math
import re

import jax
import numpy as np
from jax.sharding import AxisType

from support.jax_arrays import step


def mesh_of(explicit=False, **sizes):
    kinds = (AxisType.Explicit if explicit else AxisType.Auto,) * len(sizes)
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.sharding.Mesh(np.reshape(devices, tuple(sizes.values())), tuple(sizes), axis_types=kinds)


def shard(mesh, arrays, specs):
    return jax.tree.map(lambda spec, own: jax.device_put(own, jax.NamedSharding(mesh, spec)), specs, arrays)


def on_mesh(mesh, function, arrays, specs):
    """`step(function)`, whose gradients lie as the arrays do, and the elements that each kind of collective returns."""
    arrays = shard(mesh, tuple(arrays), tuple(specs))
    with jax.set_mesh(mesh):
        placement = None, jax.tree.map(lambda each: each.sharding, arrays)
        compiled = jax.jit(step(function), out_shardings=placement).lower(*arrays).compile()
        return compiled(*arrays), collectives(compiled.as_text())


def collectives(program):
    found = collections.defaultdict(list)
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    for types, kind in re.findall(rf"= (\S+|\(.*?\)) ({kinds})(?:-start)?\(", program):
        found[kind] += [math.prod(map(int, re.findall(r"\d+", dims))) for dims in re.findall(r"\[(.*?)\]", types)]
    return {kind: sorted(sizes) for kind, sizes in found.items()}
