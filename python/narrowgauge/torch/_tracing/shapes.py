"""Turns the planner's numbers into formulas of symbolic sizes.

The planner takes only integers. So a pass is planned at the traced sizes, and once more for each symbol, with that one
changed. An output's size is then a constant, or the multiple of a product of given sizes that explains every plan.
Whatever this cannot settle is specialised, and each run checks its outputs against the formulas.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch

# Gives a size, which may be symbolic, its value in one plan.
Valuation = Callable[[Any], int]
# (factors, times, over): the product of those given sizes, by position, multiplied by `times / over`.
Formula = tuple[tuple[int, ...], int, int]

_UNKNOWN_SIZE = 128  # For planning with a size that depends on a tensor's values.
_MOST_GROUPS = 32
# Large changes come first, since a small one may hide in padding.
_CHANGES: tuple[Callable[[int], int], ...] = (
    lambda size: 3 * size,
    lambda size: size // 2,
    lambda size: size + 1,
    lambda size: size - 1,
)


class _Sample(NamedTuple):
    changed: set[Any]  # The symbols that differ from their traced values.
    valuation: Valuation
    sizes: Sequence[int]  # Of the plan's outputs.


def _symbols(size: Any) -> set[Any]:
    return size.node.expr.free_symbols if isinstance(size, torch.SymInt) else set()


def is_symbolic(size: Any) -> bool:
    return bool(_symbols(size))


def _valuation(changed: dict[Any, int]) -> Valuation:
    def value(size: Any) -> int:
        if not isinstance(size, torch.SymInt):
            return int(size)
        traced = {symbol: _traced_value(size, symbol) for symbol in _symbols(size)}
        return int(size.node.expr.xreplace(traced | changed))

    return value


def _traced_value(size: torch.SymInt, symbol: Any) -> int:
    return int(size.node.shape_env.backed_var_to_val.get(symbol, _UNKNOWN_SIZE))


as_traced = _valuation({})


def formulas(
    rows: Sequence[Sequence[Any]], traced: Sequence[int], plan: Callable[[Valuation], Sequence[int] | None]
) -> list[Formula]:
    """Formulas for the sizes that `plan` gives, which are `traced` at first and None where it refuses.

    `rows` are the shapes that it is given, and then its other integers. Positions count through all of them.
    """
    given = [size for row in rows for size in row]
    owners = {symbol: size for size in given for symbol in sorted(_symbols(size), key=str)}
    values = {symbol: _traced_value(size, symbol) for symbol, size in owners.items()}
    samples = [_Sample(set(), as_traced, traced)]
    for symbol in values:
        if not any(symbol in sample.changed for sample in samples):
            tried = (_Sample(group, valuation, plan(valuation) or ()) for group, valuation in _changes(symbol, values))
            samples += itertools.islice((sample for sample in tried if len(sample.sizes) == len(traced)), 1)

    # A size that no formula gives is made a constant, along with the symbols that change it.
    for axis, size in enumerate(traced):
        if _fit(rows, samples, axis) is None:
            fixed = {symbol for sample in samples if sample.sizes[axis] != size for symbol in sample.changed}
            samples = [sample for sample in samples if not sample.changed & fixed]
    found = [_fit(rows, samples, axis) for axis in range(len(traced))]
    for symbol, size in owners.items():  # So is a symbol that can have no other value, such as a hidden size.
        if not any(symbol in sample.changed for sample in samples):
            size.node.shape_env.evaluate_expr(symbol)
    return [formula for formula in found if formula]


def _changes(symbol: Any, values: dict[Any, int]) -> Iterator[tuple[set[Any], Valuation]]:
    """Of the symbol alone, and then with others that it may have to agree with, those of its value first."""
    others = [other for other in values if other != symbol]
    equal = tuple(other for other in others if values[other] == values[symbol])
    subsets = (subset for count in range(1, len(others) + 1) for subset in itertools.combinations(others, count))
    first = [*itertools.islice(subsets, _MOST_GROUPS)]
    of_equal = [subset for subset in first if {*subset} <= {*equal}]
    # Offsets have one entry more than the batch has sequences.
    near = [tuple(other for other in others if values[other] - values[symbol] in (0, step)) for step in (1, -1)]
    for companions in dict.fromkeys([(), *of_equal, equal, *first, *near]):
        group = {symbol, *companions}
        for change in _CHANGES:
            changed = {member: change(values[member]) for member in group}
            # Sizes of 0 and 1 are special, to the planner as to the compiler.
            if all(value > 1 and value != values[member] for member, value in changed.items()):
                yield group, _valuation(changed)


def _products(rows: Sequence[Sequence[Any]]) -> Iterator[tuple[int, ...]]:
    """The candidates, simplest first: one size, neighbouring axes that are flattened, and any two sizes."""
    positions = itertools.count()
    symbolic = [[position for size, position in zip(row, positions, strict=False) if _symbols(size)] for row in rows]
    for count in range(1, max(map(len, symbolic)) + 1):
        for row in symbolic:
            yield from (tuple(row[start : start + count]) for start in range(len(row) - count + 1))
    yield from itertools.combinations_with_replacement(itertools.chain(*symbolic), 2)


def _fit(rows: Sequence[Sequence[Any]], samples: Sequence[_Sample], axis: int) -> Formula | None:
    sizes = [sample.sizes[axis] for sample in samples]
    if len({*sizes}) == 1:
        return (), sizes[0], 1
    given = [[sample.valuation(size) for row in rows for size in row] for sample in samples]
    fits = []
    for factors in _products(rows):
        totals = [math.prod(values[factor] for factor in factors) for values in given]
        if all(totals) and len(ratios := {*map(Fraction, sizes, totals)}) == 1:
            fits.append((factors, *ratios.pop().as_integer_ratio()))
    return min(fits, key=lambda fit: fit[1:] != (1, 1), default=None)
