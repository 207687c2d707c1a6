"""Policies of `jax.checkpoint` that keep narrowgauge's products, which JAX's own take for no dots."""

import json
from typing import Any

import jax

from narrowgauge.compat._missing import missing
from narrowgauge.jax._library import TARGET

__all__ = ["checkpoint_dots_and_te_gemms", "dots_and_te_gemms_with_no_batch_dims", "te_gemms_saveable"]
__getattr__ = missing(__name__)


def te_gemms_saveable(prim: Any, *_: Any, **params: Any) -> bool:
    """Whether the primitive runs a pass that has a product. All that the pass returns and saves is then kept."""
    if prim.name == "custom_vmap_call":  # Inside `shard_map`, each pass is wrapped in one.
        return any(te_gemms_saveable(each.primitive, **each.params) for each in params["call"].eqns)
    if prim.name != "ffi_call" or params["target_name"] != TARGET:
        return False
    spec = json.loads(dict(params["attributes"])["request"])["spec"]
    return any(block["linears"] for block in spec.get("blocks", ()))


_policies = jax.checkpoint_policies
checkpoint_dots_and_te_gemms = _policies.save_from_both_policies(_policies.dots_saveable, te_gemms_saveable)
dots_and_te_gemms_with_no_batch_dims = _policies.save_from_both_policies(
    _policies.dots_with_no_batch_dims_saveable, te_gemms_saveable
)
