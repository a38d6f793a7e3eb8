"""What a formula comes to over whole ranges of sizes, and where a condition holds.

No answer rests on samples. Interval arithmetic settles what it can, and the rest is evaluated at
every size.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from graph_fixes import formulas
from graph_fixes.formulas import Formula, Tree

# Size name -> (lowest, highest).
Ranges = Mapping[str, tuple[int, int]]
_Interval = tuple[Any, Any]

# Combinations of sizes that are evaluated at once, and in all for one question.
_BLOCK = 2**18
MOST_EVALUATED = 2**28
# Looking at a block counts as this many, even where intervals settle it.
_LEAST_WORK = 2**14
_ANYTHING = (-math.inf, math.inf)
_RISING: dict[str, Any] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "int": math.trunc,
    "round": round,
    "float": float,
    "sqrt": math.sqrt,
    "log2": math.log2,
}


class TooManySizesError(Exception):
    """The answer takes more than `MOST_EVALUATED` combinations of sizes."""


def span(dim: Formula | None, ranges: Ranges) -> tuple[int, int] | None:
    """The lowest and highest value of a dimension such as 7, "seq" or "seq - seq // 2".

    Exact, or else wider than the truth. None for text that is no formula of these sizes.
    """
    if not isinstance(dim, str):
        return None if dim is None else (dim, dim)
    if dim in ranges:
        return ranges[dim]
    try:
        return span_of(formulas.parse(dim), ranges)
    except (ValueError, TypeError):  # A dimension's name is free text.
        return None


def span_of(tree: Tree, ranges: Ranges) -> tuple[int, int] | None:
    names = formulas.names_in(tree)
    if any(name not in ranges for name in names):
        return None
    return _span(tree, tuple((name, *ranges[name]) for name in names))


@functools.lru_cache(maxsize=4096)
def _span(tree: Tree, limits: tuple[tuple[str, int, int], ...]) -> tuple[int, int] | None:
    box = {name: (low, high) for name, low, high in limits}
    low, high = _settled(tree, box)[1]
    ends = np.meshgrid(*box.values(), indexing="ij", sparse=True)
    values = formulas.value_of(tree, dict(zip(box, ends, strict=True)))
    if (low, high) != (values.min(), values.max()) and volume(box) <= 16 * _BLOCK:
        values = formulas.value_of(tree, grid(box))
        low, high = values.min().item(), values.max().item()
    return (math.floor(low), math.ceil(high)) if math.isfinite(high - low) else None


def volume(ranges: Ranges) -> int:
    return math.prod(high - low + 1 for low, high in ranges.values())


def grid(ranges: Ranges) -> dict[str, np.ndarray]:
    """Every combination of the sizes, as arrays that broadcast."""
    axes = (np.arange(low, high + 1) for low, high in ranges.values())
    return dict(zip(ranges, np.meshgrid(*axes, indexing="ij", sparse=True), strict=True))


def find(
    condition: Tree, ranges: Ranges, near: Mapping[str, int] | None = None
) -> dict[str, int] | None:
    """Sizes at which the condition holds, close to `near` or else small; None if there are none."""
    wanted = {name: (near or {}).get(name, low) for name, (low, _) in ranges.items()}
    pending, work = [(condition, dict(ranges))], 0
    while pending:
        if (work := work + _LEAST_WORK) > MOST_EVALUATED:
            raise TooManySizesError
        tree, box = pending.pop()
        tree, _ = _settled(tree, box)
        point = {name: min(max(wanted[name], low), high) for name, (low, high) in box.items()}
        open_sizes = {name: box[name] for name in formulas.names_in(tree)}
        if not open_sizes:
            if formulas.value_of(tree, {}):
                return point
        elif volume(open_sizes) <= _BLOCK:
            work += volume(open_sizes)
            if found := _nearest(tree, open_sizes, point):
                return point | found
        else:
            name = max(open_sizes, key=lambda name: box[name][1] - box[name][0])
            low, high = box[name]
            middle = (low + high) // 2
            halves = [(middle + 1, high), (low, middle)][:: 1 if point[name] <= middle else -1]
            pending += [(tree, box | {name: half}) for half in halves]
    return None


def never(condition: Tree, ranges: Ranges) -> bool:
    """Whether the condition is shown to hold at no size."""
    try:
        return find(condition, ranges) is None
    except TooManySizesError:
        return False


def _nearest(condition: Tree, box: Ranges, point: Mapping[str, int]) -> dict[str, int] | None:
    sizes = grid(box)
    holds = formulas.value_of(condition, sizes)
    if not holds.any():
        return None
    distance = sum(abs(sizes[name] - point[name]) for name in box)
    steps = np.where(holds, distance, np.iinfo(np.int64).max)
    place = np.unravel_index(steps.argmin(), steps.shape)
    return {name: box[name][0] + int(step) for name, step in zip(box, place, strict=True)}


def simplified(tree: Tree, ranges: Ranges) -> Tree:
    """Without the parts that the ranges settle. Sizes with no range may be anything."""
    return _settled(tree, ranges)[0]


def _settled(tree: Tree, box: Ranges) -> tuple[Tree, _Interval]:
    if isinstance(tree, str):
        low, high = box.get(tree, _ANYTHING)
        return (low if low == high else tree), (low, high)
    if not isinstance(tree, tuple):
        return tree, (tree, tree)
    operation = tree[0]
    parts, spans = zip(*(_settled(part, box) for part in tree[1:]), strict=True)
    if operation == "if" and not isinstance(parts[0], tuple | str):
        return (parts[1], spans[1]) if parts[0] else (parts[2], spans[2])
    if operation in ("max", "min") and len(parts) == 2:
        for small, large in ((0, 1), (1, 0)):
            if spans[small][1] <= spans[large][0]:
                chosen = large if operation == "max" else small
                return parts[chosen], spans[chosen]
    result = formulas.make(operation, *parts)
    if not isinstance(result, tuple | str):
        return result, (result, result)
    try:
        low, high = _interval(operation, spans)
    except (ArithmeticError, ValueError):
        low, high = _ANYTHING
    if not low <= high:  # NaN, from infinities that cancel.
        low, high = _ANYTHING
    return (low if low == high else result), (low, high)


def _interval(operation: str, spans: tuple[_Interval, ...]) -> _Interval:
    (low, high), (other_low, other_high) = spans[0], spans[-1]
    if operation in ("and", "or", "not"):
        return False, True
    if operation in formulas.COMPARISONS:
        return _compared(operation, low - other_high, high - other_low)
    if operation in _RISING:
        return _RISING[operation](low), _RISING[operation](high)
    if operation in ("max", "min"):
        pick = max if operation == "max" else min
        return pick(span[0] for span in spans), pick(span[1] for span in spans)
    if operation == "if":
        return min(spans[1][0], other_low), max(spans[1][1], other_high)
    if operation == "add":
        return low + other_low, high + other_high
    if operation == "sub":
        return low - other_high, high - other_low
    if operation == "neg":
        return -high, -low
    if operation == "abs":
        return max(low, -high, 0), max(high, -low)
    if operation == "mod" and other_low > 0:
        return 0, other_high - isinstance(low + other_high, int)
    if operation in _BY_CORNERS and _BY_CORNERS[operation][1](*spans):
        values = list(itertools.starmap(_BY_CORNERS[operation][0], itertools.product(*spans)))
        return _ANYTHING if any(map(math.isnan, values)) else (min(values), max(values))
    if operation in ("floordiv", "mod") and isinstance(low + other_low, int):
        most = max(-low, high) if operation == "floordiv" else max(-other_low, other_high)
        return -most, most
    return _ANYTHING


def _keeps_sign(_: _Interval, divisor: _Interval) -> bool:
    return divisor[0] > 0 or divisor[1] < 0


# Each with the test for when its extremes lie at the corners.
_BY_CORNERS: dict[str, tuple[Any, Any]] = {
    "mul": (lambda a, b: a * b, lambda *_: True),
    "floordiv": (lambda a, b: a // b, _keeps_sign),
    "truediv": (lambda a, b: a / b, _keeps_sign),
    "pow": (pow, lambda base, exponent: base[0] > 0 and exponent[1] <= 64),
}


def _compared(operation: str, low: Any, high: Any) -> _Interval:
    """`low` and `high` bound the left side less the right."""
    is_zero, is_apart = low == high == 0, low > 0 or high < 0
    always, is_false = {
        "eq": (is_zero, is_apart),
        "ne": (is_apart, is_zero),
        "lt": (high < 0, low >= 0),
        "le": (high <= 0, low > 0),
        "gt": (low > 0, high <= 0),
        "ge": (low >= 0, high < 0),
    }[operation]
    return always, not is_false
