"""What the traced model did with its dynamic sizes: froze them, tied them, or branched on them."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from bridge import shapes
from bridge.errors import ProfileError
from bridge.export.dynamic import Axes
from bridge.export.exported import Assumption
from bridge.export.tracing import Trace
from bridge.export.translate import in_user_sizes
from graph_fixes import Origin


@dataclass
class SizeFindings:
    # torch's symbol -> the user's size.
    names: dict[str, str] = field(default_factory=dict)
    # Size name -> the only value that the trace is true of.
    frozen: dict[str, int] = field(default_factory=dict)
    # Size name -> the expression of other sizes that it must equal.
    ties: dict[str, str] = field(default_factory=dict)
    # Frozen or tied size name -> the line that did it.
    culprits: dict[str, Origin | None] = field(default_factory=dict)
    assumptions: list[Assumption] = field(default_factory=list)
    # The trace took a branch for one particular size.
    is_special_case: bool = False


def examine(trace: Trace, axes: Axes, profiles: Sequence[shapes.Profile]) -> SizeFindings:
    found = SizeFindings()
    ranges = shapes.overall_ranges(profiles)
    pairs = zip(axes.all_dims(), itertools.chain(*trace.input_shapes), strict=True)
    dynamic = [
        (dim, size)
        for dim, size in pairs
        if isinstance(dim, str) and isinstance(size, torch.SymInt)
    ]
    dynamic.sort(key=lambda pair: not pair[0].isidentifier())
    for dim, size in dynamic:
        if size.node.expr.is_Symbol:
            found.names.setdefault(str(size.node.expr), dim)
    sums = _sums(trace)
    for name, size in axes.solve(trace.input_shapes).items():
        expression = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
        expression = sums.get(expression, expression)
        if ranges[name][0] == ranges[name][1]:
            continue
        if expression.is_Integer:
            found.frozen[name] = int(expression)
        elif tie := _tie(name, in_user_sizes(str(expression), found.names), ranges):
            found.ties[name] = tie
        else:
            continue
        # The symbol as it was made, before torch replaced it.
        own = {size.node._expr for dim, size in dynamic if name in shapes.names_in([dim])}
        found.culprits[name] = _culprit(trace, own)
    points = [point for profile in profiles for point in profile.points()]
    for index, guard in enumerate(trace.shape_env.guards if trace.shape_env else ()):
        condition = trace.shape_env.replace(guard.expr)
        if condition.free_symbols and all(
            str(symbol) in found.names for symbol in condition.free_symbols
        ):
            assumption = _assumption(condition, _origin(trace, index), found.names)
            found.assumptions.append(assumption)
            is_rare = 2 * sum(map(assumption.holds, points)) <= len(points)
            found.is_special_case |= isinstance(condition, sympy.Eq) and is_rare
    return found


def _sums(trace: Trace) -> dict[sympy.Symbol, sympy.Expr]:
    """Sizes that must equal a sum of others. torch keeps those as guards, and replaces nothing."""
    found: dict[sympy.Symbol, sympy.Expr] = {}
    for guard in trace.shape_env.guards if trace.shape_env else ():
        condition = trace.shape_env.replace(guard.expr)
        if isinstance(condition, sympy.Eq):
            total, parts = sorted(condition.args, key=lambda side: not side.is_Symbol)
            if total.is_Symbol and parts.is_Add and total not in parts.free_symbols:
                found.setdefault(total, parts)
    return {total: parts for total, parts in found.items() if not parts.free_symbols & found.keys()}


def _tie(name: str, expression: str, ranges: dict[str, tuple[int, int]]) -> str | None:
    try:
        others = shapes.names_in([expression])
    except ProfileError:
        return None
    return (
        shapes.canonical(expression) if name not in others and set(others) <= set(ranges) else None
    )


def _assumption(condition: Any, origin: Origin | None, names: dict[str, str]) -> Assumption:
    symbols = {symbol: names[str(symbol)] for symbol in condition.free_symbols}

    def holds(sizes: shapes.Sizes) -> bool:
        values = {
            symbol: sympy.Integer(shapes.evaluate(dim, sizes)) for symbol, dim in symbols.items()
        }
        try:
            return bool(condition.xreplace(values))
        except (
            ZeroDivisionError,
            AssertionError,
            TypeError,
        ):  # torch's functions assert their domain.
            return False

    numbers = [abs(int(number)) for number in condition.atoms(sympy.Integer)]
    edges = sorted({number + step for number in numbers for step in (-1, 0, 1)})
    text = in_user_sizes(str(condition), names)
    return Assumption(text, origin, holds, dict.fromkeys(shapes.names_in(symbols.values()), edges))


def _culprit(trace: Trace, symbols: set[Any]) -> Origin | None:
    """The line of the last guard that equated one of `symbols` with something."""
    guards = list(enumerate(trace.shape_env.guards)) if trace.shape_env else []
    symbols = symbols | {trace.shape_env.replacements.get(symbol) for symbol in symbols}
    found = [
        _origin(trace, i)
        for i, g in guards
        if isinstance(g.expr, sympy.Eq) and g.expr.free_symbols & symbols
    ]
    everything = [_origin(trace, i) for i, g in guards if isinstance(g.expr, sympy.Eq)]
    return next(filter(None, [*reversed(found), *reversed(everything)]), None)


def _origin(trace: Trace, index: int) -> Origin | None:
    if index in trace.guard_frames:
        return Origin.from_stack_trace(trace.guard_frames[index])
    frame = trace.shape_env.guards[index].sloc.framework_loc
    is_frame = isinstance(frame, traceback.FrameSummary)
    return Origin.from_stack_trace("".join(traceback.format_list([frame]))) if is_frame else None
