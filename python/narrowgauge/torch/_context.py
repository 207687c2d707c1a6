"""Context parallelism: the ranks that share each sequence of a module's input."""

from typing import Any

from narrowgauge.torch import _ranks


def read_groups(op: str, cp_group: Any) -> tuple[int, int]:
    """The number of ranks and this one's place. Of a pair of groups, the first has the neighbouring places."""
    groups = cp_group if isinstance(cp_group, list | tuple) else [cp_group]
    if groups is cp_group and (len(groups) != 2 or None in groups):
        raise ValueError(f"{op}: cp_group is {cp_group!r}. Pass one group, or a pair: that of a2a and that of p2p.")
    size, rank = 1, 0
    for group in groups:
        _ranks.check_group(op, "cp_group", group)
        if group is not None:
            size, rank = size * group.size(), rank + size * group.rank()
    return size, rank
