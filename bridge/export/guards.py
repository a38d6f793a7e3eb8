"""What the traced model did with its dynamic sizes: froze them, tied them, or branched on them."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from bridge import shapes
from bridge.errors import ProfileError
from bridge.export.dynamic import Axes
from bridge.export.symbols import NoFormulaError, Symbols, in_user_sizes
from bridge.export.tracing import Trace
from graph_fixes import Origin, formulas
from graph_fixes.formulas import Tree, make


@dataclass(frozen=True)
class Condition:
    """Something about the sizes that a trace relied on, such as `seq > 8`."""

    formula: Tree
    origin: Origin | None = None


@dataclass
class SizeFindings:
    # Size name -> the only value that the trace is true of.
    frozen: dict[str, int] = field(default_factory=dict)
    # Size name -> the expression of other sizes that it must equal.
    ties: dict[str, str] = field(default_factory=dict)
    # Frozen or tied size name -> the line that did it.
    culprits: dict[str, Origin | None] = field(default_factory=dict)
    # The frozen sizes of which Python asked the value, as range() does, and not a yes or no.
    counted: set[str] = field(default_factory=set)
    # Why the loop that asked is no loop in the graph.
    loop_error: Exception | None = None


def symbols_of(trace: Trace, axes: Axes) -> Symbols:
    names = {str(size.node._expr): dim for dim, size in _dynamic(trace, axes)}
    symbols = Symbols(names, trace.program.graph if trace.error is None else None)
    symbols.add_named(trace.shape_env)
    return symbols


def _dynamic(trace: Trace, axes: Axes) -> list[tuple[str, torch.SymInt]]:
    pairs = zip(axes.all_dims(), itertools.chain(*trace.input_shapes), strict=False)
    return [(d, size) for d, size in pairs if isinstance(d, str) and isinstance(size, torch.SymInt)]


def conditions(trace: Trace, symbols: Symbols, sizes: shapes.Sizes) -> Iterator[Condition]:
    """All that torch has on record, in order. It holds of the graph so far, so more may follow."""
    for expression, origin in _recorded(trace):
        for form in (expression, trace.shape_env.replace(expression)):
            names = [symbols.names.get(str(symbol)) for symbol in form.free_symbols]
            if None in names:  # It is about the data.
                continue
            try:
                formula = symbols.formula(form)
            except NoFormulaError:
                own = formulas.names_in(("and", *(formulas.parse(n) for n in names if n)))
                pins = (make("eq", name, sizes[name]) for name in own)
                formula = make("and", *pins)
            yield Condition(formula, origin)
            break


def _recorded(trace: Trace) -> Iterator[tuple[Any, Origin | None]]:
    if (known := trace.shape_env) is None:
        return
    for index, guard in enumerate(known.guards):
        yield guard.expr, _origin(trace, index)
    for promise in itertools.chain(*known.deferred_runtime_asserts.values()):
        yield promise.expr, None
    # These follow from the guards, unless the model set them itself.
    for symbol, value in list(known.replacements.items()):
        if symbol in known.var_to_sources:
            yield sympy.Eq(symbol, value), None
    for symbol, span in list(known.var_to_range.items()):
        for bound, relation in ((span.lower, sympy.Ge), (span.upper, sympy.Le)):
            if symbol in known.var_to_sources and getattr(bound, "is_Integer", False):
                yield relation(symbol, bound), None


def examine(
    trace: Trace, axes: Axes, symbols: Symbols, ranges: dict[str, tuple[int, int]]
) -> SizeFindings:
    found = SizeFindings(loop_error=trace.loop_error)
    sums = _sums(trace)
    for name, size in axes.solve(trace.input_shapes).items():
        expression = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
        expression = sums.get(expression, expression)
        if ranges[name][0] == ranges[name][1]:
            continue
        if expression.is_Integer:
            found.frozen[name] = int(expression)
        elif tie := _tie(name, in_user_sizes(str(expression), symbols.names), ranges):
            found.ties[name] = tie
        else:
            continue
        # The symbol as it was made, before torch replaced it.
        own = {s.node._expr for dim, s in _dynamic(trace, axes) if name in shapes.names_in([dim])}
        found.culprits[name] = _culprit(trace, own) if own else None
        if name in found.frozen and own & trace.counted:
            found.counted.add(name)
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
