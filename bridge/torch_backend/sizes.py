"""Dynamo's symbolic sizes, and the ranges that engines are built for."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv

from bridge import shapes
from bridge.shapes import Profile, Sizes
from bridge.torch_backend import ties
from bridge.torch_backend.values import Info, TensorInfo

# Where nothing bounds a size, it gets room to double. A small one gets more, up to this size,
_ROOMY_SIZE = 256
# while the graph's largest tensor grows at most this many times, so that verifying stays quick.
_ROOMY_GROWTH = 16
# A tensor below the first count of elements may always grow, and one above the second never does.
_FEW_ELEMENTS, _MANY_ELEMENTS = 2**20, 2**24
# An integer argument travels as the length of a tensor. Past this it is fixed in the engine.
LONGEST_CARRIER = 2**20
# How far to look for a size that dynamo's guards accept.
_SEARCH = 256


def evaluate(expression: sympy.Expr, sizes: Mapping[str, int]) -> Any:
    if expression.is_Symbol:
        return sizes[expression.name]
    return _evaluate(expression, tuple(sizes.items()))


@functools.lru_cache(maxsize=4096)
def _evaluate(expression: sympy.Expr, sizes: tuple[tuple[str, int], ...]) -> Any:
    values = dict(sizes)
    result = expression.xreplace(
        {s: sympy.Integer(values[s.name]) for s in expression.free_symbols}
    )
    return int(result) if result.is_Integer else bool(result)


def names_of(expressions: Iterable[sympy.Expr]) -> set[str]:
    return {symbol.name for expression in expressions for symbol in expression.free_symbols}


def spelled(expression: sympy.Expr) -> str | None:
    """As `dynamic_shapes` takes it, if it can be written there."""
    if expression.is_Symbol or (expression.is_Integer and expression >= 0):
        return str(expression)
    if expression.is_Integer:
        return f"(0 - {-expression})"
    operands, joint = expression.args, {sympy.Add: "+", sympy.Mul: "*"}.get(type(expression))
    if isinstance(expression, FloorDiv):
        joint = "//"
    elif expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        operands, joint = [expression.base] * int(expression.exp), "*"
    parts = [spelled(operand) for operand in operands] if joint else [None]
    return None if None in parts else f"({f' {joint} '.join(map(str, parts))})"


class SizeSpace:
    """The sizes at which one dynamo graph is valid."""

    def __init__(self, example_inputs: Sequence[Any], infos: Iterable[Info]) -> None:
        symbols = {
            index: value.node
            for index, value in enumerate(example_inputs)
            if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol
        }
        # Size name -> the argument of the graph that holds it.
        self.positions = {node.expr.name: index for index, node in symbols.items()}
        self._bounds: dict[str, tuple[int, int | None]] = {}
        self._guards: set[sympy.Expr] = set()
        self.ties: ties.Ties = {}
        for node in symbols.values():
            span = node.shape_env.var_to_range[node.expr]
            is_bounded = span.upper.is_Integer and span.upper <= LONGEST_CARRIER
            low = int(span.lower) if span.lower.is_Integer else 1
            self._bounds[node.expr.name] = max(low, 1), int(span.upper) if is_bounded else None
        for environment in {node.shape_env for node in symbols.values()}:
            guards = {environment.replace(guard.expr) for guard in environment.guards}
            self._guards = {guard for guard in guards if self.knows([guard])}
        counts = {math.prod(i.shape, start=sympy.S.One) for i in infos if isinstance(i, TensorInfo)}
        self._counts = [count for count in counts if count.free_symbols and self.knows([count])]

    def knows(self, expressions: Iterable[sympy.Expr]) -> bool:
        """Whether they follow from the graph's arguments, and not from its data."""
        return names_of(expressions) <= self.positions.keys()

    def tied(self, tensors: Iterable[TensorInfo], calls: Sequence[Sizes]) -> SizeSpace:
        """The part of it in which sizes keep to each other as they have in `calls`."""
        likely = [
            zero
            for zero in ties.likely(tensors, calls)
            if len({self._bounds[name][1] for name in names_of([zero])}) == 1
        ]
        part = copy.copy(self)
        part.ties = ties.solve([*likely, *ties.required(self._guards)], calls[-1])
        limits = [
            size <= high for size in part.ties if (high := self._bounds[size.name][1]) is not None
        ]
        part._guards = {guard.xreplace(part.ties) for guard in [*self._guards, *limits]}
        part._counts = [count.xreplace(part.ties) for count in self._counts]
        return part

    def keeps_ties(self, sizes: Sizes) -> bool:
        return all(sizes[size.name] == evaluate(tie, sizes) for size, tie in self.ties.items())

    def guess(self, sizes: Sizes, names: Sequence[str], before: Sequence[Profile]) -> Profile:
        """Ranges for `names` that hold this call, the earlier ranges, and room to grow."""
        earlier = shapes.overall_ranges(before) if before else {}
        lows = {name: self._bounds.get(name, (1, None))[0] for name in names}
        highs = self._roomy(sizes, names)
        ranges = {}
        for name in names:
            low, high = earlier.get(name, (lows[name], highs[name]))
            if not low <= sizes[name] <= high:
                low, high = min(low, lows[name]), max(high, highs[name], 2 * sizes[name])
            ranges[name] = low, sizes[name], self._bounds.get(name, (1, None))[1] or high
        return self.fitted(ranges, sizes)

    def fitted(self, ranges: Mapping[str, shapes.Range], sizes: Sizes) -> Profile:
        """The ranges, with their corners moved to where the graph is valid."""
        corners = []
        for which in (0, 1, 2):
            corner = dict(sizes)
            for name, span in ranges.items():
                corner[name] = self._nearest_valid(name, span[which], corner)
            corners.append(corner)
        low, opt, high = corners
        return Profile({name: _ordered(low[name], opt[name], high[name]) for name in ranges})

    def _roomy(self, sizes: Sizes, names: Sequence[str]) -> Sizes:
        def largest(point: Sizes) -> int:
            return max((evaluate(count, sizes | point) for count in self._counts), default=0)

        highs = {name: 2 * sizes[name] for name in names}
        if largest(highs) > _MANY_ELEMENTS:
            # They share one doubling.
            return {name: math.ceil(sizes[name] * 2 ** (1 / len(names))) for name in names}
        budget = min(max(_ROOMY_GROWTH * largest({}), _FEW_ELEMENTS), _MANY_ELEMENTS)
        while True:
            wider = {name: max(high, min(2 * high, _ROOMY_SIZE)) for name, high in highs.items()}
            if wider == highs or largest(wider) > budget:
                return highs
            highs = wider

    def _nearest_valid(self, name: str, wanted: int, valid: Sizes) -> int:
        low, high = self._bounds.get(name, (1, None))
        wanted = min(max(wanted, min(low, valid[name])), high or max(wanted, low))
        guards = [guard for guard in self._guards if name in names_of([guard])]
        towards = range(wanted, valid[name], 1 if wanted < valid[name] else -1)
        for size in towards[:_SEARCH]:
            if all(_holds(guard, {**valid, name: size}) for guard in guards):
                return size
        return valid[name]


def _ordered(low: int, opt: int, high: int) -> shapes.Range:
    return min(low, opt), opt, max(high, opt)


def _holds(guard: sympy.Expr, sizes: Sizes) -> bool:
    try:
        return bool(evaluate(guard, sizes))
    except (ZeroDivisionError, AssertionError, TypeError):  # torch's functions assert their domain.
        return False
