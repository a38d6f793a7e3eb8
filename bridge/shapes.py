"""Dynamic sizes: expressions of names such as "past+seq", and the profiles that bound them."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from bridge.errors import ProfileError

# One axis: a fixed size, or an expression.
Dim = int | str
Range = tuple[int, int, int]
Sizes = dict[str, int]

# TensorRT counts a tensor's elements in 32 bits.
LARGEST_SIZE = 2**31 - 1

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


@lru_cache(maxsize=1024)
def _parse(expression: str) -> ast.expr:
    problem = ProfileError(
        f"{expression!r} is not a size.",
        'Write a name such as "batch", or names and whole numbers joined by + - * //.',
    )
    try:
        tree = ast.parse(expression.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise problem from None
    for node in ast.walk(tree):
        is_number = isinstance(node, ast.Constant) and type(node.value) is int
        if not is_number and not isinstance(node, (ast.BinOp, ast.Name, ast.Load, *_OPERATORS)):
            raise problem
        if is_number and node.value > LARGEST_SIZE:  # type: ignore[attr-defined]
            raise ProfileError(f"{expression!r} holds a number above {LARGEST_SIZE}.")
    return tree


def canonical(expression: str) -> str:
    """One spelling for "past+seq" and "past + seq"."""
    return ast.unparse(_parse(expression))


def names_in(dims: Iterable[Dim | None]) -> list[str]:
    trees = [_parse(dim) for dim in dims if isinstance(dim, str)]
    found = (node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name))
    return list(dict.fromkeys(found))


def evaluate(dim: Dim, sizes: Mapping[str, Any]) -> Any:
    """`sizes` holds integers, or torch's symbolic ones."""

    def value(node: Any) -> Any:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        return sizes[node.id] if isinstance(node, ast.Name) else node.value

    try:
        return dim if isinstance(dim, int) else value(_parse(dim))
    except ZeroDivisionError:
        raise ProfileError(f"The size {dim} divides by zero.") from None


def solve(axes: Sequence[tuple[Dim, Any]]) -> dict[str, Any]:
    """The names' values, from (dim, actual size) pairs. The caller checks that all pairs agree.

    A name is read off an axis that has it alone, or else off one that is linear in it.
    """
    sizes: dict[str, Any] = {}
    for dim, actual in axes:
        if isinstance(dim, str) and dim.isidentifier():
            sizes.setdefault(dim, actual)
    others = [(dim, size) for dim, size in axes if isinstance(dim, str) and dim not in sizes]
    for dim, actual in others * len(others):
        unknown = [name for name in names_in([dim]) if name not in sizes]
        if len(unknown) == 1 and unknown[0] not in names_in(_divisors(dim)):
            at_zero, at_one = (evaluate(dim, {**sizes, unknown[0]: n}) for n in (0, 1))
            if at_one != at_zero:
                sizes[unknown[0]] = (actual - at_zero) // (at_one - at_zero)
    return sizes


def describe(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items()) or "fixed sizes"


@dataclass(frozen=True)
class Profile:
    """(min, opt, max) for every size name."""

    ranges: Mapping[str, Range]

    def __str__(self) -> str:
        spans = (
            f"{name} {low}" if low == high else f"{name} {low} to {high}"
            for name, (low, _, high) in self.ranges.items()
        )
        return ", ".join(spans) or "fixed sizes"

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return all(low <= sizes[name] <= high for name, (low, _, high) in self.ranges.items())

    @property
    def volume(self) -> int:
        """How many combinations of sizes it holds."""
        return math.prod(high - low + 1 for low, _, high in self.ranges.values())

    @property
    def box(self) -> dict[str, tuple[int, int]]:
        return {name: (low, high) for name, (low, _, high) in self.ranges.items()}

    @property
    def opt(self) -> Sizes:
        return {name: span[1] for name, span in self.ranges.items()}

    def points(self) -> list[Sizes]:
        """Opt, min, max and a point between. They coincide where the ranges are narrow."""
        low, high = ({name: span[i] for name, span in self.ranges.items()} for i in (0, 2))
        between = {
            name: (opt + most) // 2 if most - opt > 1 else (least + opt) // 2
            for name, (least, opt, most) in self.ranges.items()
        }
        return [self.opt, low, high, between]

    def range_of(self, dim: Dim) -> Range:
        # Imported here, since they bring NumPy, which the command's help does without.
        from graph_fixes import formulas, spans

        box = self.box
        for divisor in _divisors(dim):
            if not spans.never(formulas.make("eq", formulas.parse(divisor), 0), box):
                raise ProfileError(
                    f"The size {dim} divides by zero, since {divisor} can be 0.",
                    "Divide by a size whose range leaves 0 out.",
                )
        if (span := spans.span(dim, box)) is None:
            raise ProfileError(f"The size {dim} has no bound that can be shown for {self}.")
        return span[0], evaluate(dim, self.opt), span[1]


def _divisors(dim: Dim) -> list[str]:
    nodes = ast.walk(_parse(dim)) if isinstance(dim, str) else ()
    quotients = (n for n in nodes if isinstance(n, ast.BinOp) and isinstance(n.op, ast.FloorDiv))
    return [ast.unparse(node.right) for node in quotients]


def overall_ranges(profiles: Sequence[Profile]) -> dict[str, tuple[int, int]]:
    """The lowest and highest value of each size, over all profiles."""
    return {
        name: (min(p.ranges[name][0] for p in profiles), max(p.ranges[name][2] for p in profiles))
        for name in profiles[0].ranges
    }


def tightest(profiles: Sequence[Profile], sizes: Mapping[str, int]) -> int | None:
    holding = [index for index, profile in enumerate(profiles) if profile.holds(sizes)]
    return min(holding, key=lambda index: profiles[index].volume, default=None)
