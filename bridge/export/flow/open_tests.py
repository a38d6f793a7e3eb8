"""Questions about sizes that a trace computes with, and does not ask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._sympy.functions import FloatTrueDiv, FloorDiv, IntTrueDiv, Mod, PythonMod

from bridge.export.flow.joining import is_same
from bridge.export.named_sizes import symbol_of

Test = Callable[[], Any]

_DIVISIONS = (FloatTrueDiv, FloorDiv, IntTrueDiv, Mod, PythonMod)


def opened(test: Test) -> Any:
    """A bool, or a question about sizes that has not been asked."""
    value = test()
    if not isinstance(value, torch.SymBool | torch.SymInt) or has_free_unbacked_symbols(value):
        return bool(value)
    holds: Any = value if isinstance(value, torch.SymBool) else value != 0
    is_known = statically_known_true(holds) or statically_known_true(torch.sym_not(holds))
    return bool(holds) if is_known or _divides_by_size(holds) else holds


def open_not(test: Test) -> Any:
    return torch.sym_not(opened(test))


def open_and(*tests: Test) -> Any:
    found: Any = True
    for test in tests:
        try:
            own = opened(test)
        except Exception:
            if found:
                raise
            return False  # Python would not have come this far.
        if own is False:
            return False
        found = own if found is True else found & own
    return found


def open_or(*tests: Test) -> Any:
    return open_not(lambda: open_and(*(lambda test=test: open_not(test) for test in tests)))


def open_equal(first: Any, second: Any) -> Any:
    """Python would ask of each entry of two shapes in turn."""
    if not (isinstance(first, tuple) and isinstance(second, tuple)) or len(first) != len(second):
        return first == second
    return open_and(*(lambda p=pair: open_equal(*p) for pair in zip(first, second, strict=True)))


def open_unequal(first: Any, second: Any) -> Any:
    are_tuples = isinstance(first, tuple) and isinstance(second, tuple)
    return open_not(lambda: open_equal(first, second)) if are_tuples else first != second


def picked(holds: Any, first: Any, second: Any) -> Any:
    """`first if holds else second`, of whole numbers."""
    if isinstance(holds, bool) or is_same(first, second):
        return second if holds is False else first
    if is_at_least_unless(holds, first, second) and is_at_least_unless(holds, second, first):
        return first
    # sympy would fold nested conditions into forms that torch lacks.
    value = second + symbol_of(torch.sym_ite(holds, 1, 0)) * (first - second)
    # Slices and pads must know the sign, which that difference hides.
    is_natural = all(statically_known_true(own >= 0) for own in (first, second))
    return symbol_of(torch.sym_max(value, 0) if is_natural else value)


def is_at_least_unless(holds: Any, first: Any, second: Any) -> bool:
    """Whether `first >= second` wherever it fails, since it compares just these."""
    if not isinstance(difference := first - second, torch.SymInt):
        return False
    facts = sympy.And.make_args(sympy.Not(holds.node.expr))
    natural = [f.lhs - f.rhs for f in facts if isinstance(f, sympy.Eq | sympy.Ge)]
    natural += [f.rhs - f.lhs for f in facts if isinstance(f, sympy.Eq | sympy.Le)]
    return difference.node.expr in natural


def is_whole(value: Any) -> bool:
    """Of a number or a tuple of them."""
    if type(value) is tuple:
        return all(map(is_whole, value))
    return not _divides_by_size(value) if isinstance(value, torch.SymInt) else type(value) is int


def _divides_by_size(value: Any) -> bool:
    """The branch may be what keeps that size from 0."""
    return not all(part.args[1].is_number for part in value.node.expr.atoms(*_DIVISIONS))
