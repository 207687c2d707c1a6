"""The versions of what users store, and the refusal of any other. docs/checkpoints.md describes the formats.

Every later release must read every version that has been released. tests/formats holds a file of each.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Format(NamedTuple):
    version: int
    outdated: str = "Restore it from a copy"  # The remedy for a version that is not newer.

    def check(self, found: object, name: str) -> None:
        """Raises ValueError unless this release reads the version `found`, which the message calls `name`."""
        if type(found) in (int, float) and found == self.version:
            return
        is_newer = isinstance(found, int | float) and found > self.version and found % 1 == 0
        shown = " ".join(repr(found).split())[:80]
        raise ValueError(
            f"{name} is {shown}, and this release reads version {self.version}. "
            f"{'Upgrade narrowgauge' if is_newer else self.outdated}."
        )


MODULE_STATE = Format(1)
OPTIMIZER_STATE = Format(1)
DISTRIBUTED_CHECKPOINT = Format(1)
TRAIN_CHECKPOINT = Format(4)
PICKLE = Format(1)
EXPORTED_PASS = Format(1, "Export the program again")

_PICKLE_KEY = "_narrowgauge_version"


def stamped(state: Mapping[str, Any]) -> dict[str, Any]:
    """For `__getstate__`: an object's attributes, and the version of their layout."""
    return {**state, _PICKLE_KEY: PICKLE.version}


def unstamped(owner: object, state: Mapping[str, Any]) -> dict[str, Any]:
    """For `__setstate__`: the reverse. A subclass may have pickled its attributes without the version."""
    attributes = dict(state)
    PICKLE.check(attributes.pop(_PICKLE_KEY, PICKLE.version), f"{type(owner).__name__}: the pickle's version")
    return attributes
