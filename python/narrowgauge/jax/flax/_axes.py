"""The logical axes of activations and parameters, in Flax's terms."""

from collections.abc import Sequence
from typing import Any

from narrowgauge.jax import sharding

Rules = Sequence[tuple[str, Any]]


def of_tokens(sequence_first: bool, sequence_parallel: bool, *channels: str) -> tuple[str, ...]:
    """Those of an activation, whose batch and sequence come before `channels`."""
    leading = sharding.BATCH_AXES, sharding.SEQLEN_TP_AXES if sequence_parallel else sharding.SEQLEN_AXES
    return *(reversed(leading) if sequence_first else leading), *channels


def extend_logical_axis_rules(rules: Rules) -> Rules:
    """`rules`, and then those that put the modules' logical axes on the mesh axes of the present `MeshResource`."""
    op, rules = "extend_logical_axis_rules", tuple(rules)
    own = sharding.get_sharding_map_logic_axis_to_mesh_axis()
    for rule in rules:
        if not isinstance(rule, tuple | list) or len(rule) != 2 or not isinstance(rule[0], str):
            raise ValueError(f"{op}: a rule is {rule!r}. Pass pairs of a logical axis and its mesh axes.")
        if (wanted := own.get(rule[0], rule[1])) != rule[1]:
            raise ValueError(
                f"{op}: the rule {tuple(rule)!r} contradicts the MeshResource, which puts that axis on {wanted!r}. "
                "Leave it out, or change the MeshResource."
            )
    given = {name for name, _ in rules}
    return *rules, *(rule for rule in own.items() if rule[0] not in given)
