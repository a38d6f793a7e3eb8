"""A branch on sizes that only picks whole numbers becomes arithmetic, and so makes no side.

    if height % stride == 0:
        pad = kernel - stride
    else:
        pad = kernel - height % stride

With five such layers and two axes, the sides would be a thousand.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._sympy.functions import FloatTrueDiv, FloorDiv, IntTrueDiv, Mod, PythonMod

from bridge.export.flow.joining import is_same
from bridge.export.named_sizes import symbol_of

Test = Callable[[], Any]

_DIVISIONS = (FloatTrueDiv, FloorDiv, IntTrueDiv, Mod, PythonMod)


def _open(test: Test) -> Any:
    """A bool, or a question about sizes that has not been asked."""
    value = test()
    if not isinstance(value, torch.SymBool | torch.SymInt) or has_free_unbacked_symbols(value):
        return bool(value)
    holds: Any = value if isinstance(value, torch.SymBool) else value != 0
    is_known = statically_known_true(holds) or statically_known_true(torch.sym_not(holds))
    return bool(holds) if is_known or _divides_by_size(holds) else holds


def open_not(test: Test) -> Any:
    return torch.sym_not(_open(test))


def open_and(*tests: Test) -> Any:
    found: Any = True
    for test in tests:
        try:
            own = _open(test)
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


def selected(test: Test, first: Test, second: Test) -> Any:
    """`first() if test() else second()`."""
    variables: dict[str, Any] = {}
    selection = Selection(test, ["value"], variables)
    for holds in selection:
        with selection.side():
            variables = {"value": first() if holds else second()}
        variables = selection.after_side(variables)
    return variables["value"]


class Selection:
    """Yields the side that is taken; then the other, if there are only numbers so far."""

    def __init__(self, test: Test, names: Collection[str], variables: Mapping[str, Any]) -> None:
        self._test, self._names = _open(test), names
        self._is_open = isinstance(self._test, torch.SymBool)
        self._holds = bool(self._test.node.hint) if self._is_open else self._test
        self._before = self._own(variables)
        self._taken: dict[str, Any] | None = None

    def __iter__(self) -> Iterator[bool]:
        yield self._holds
        if self._is_open:
            yield not self._holds

    @contextlib.contextmanager
    def side(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._ask()
            if self._taken is None:
                raise

    def after_side(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """The variables that the function must set."""
        own, taken = self._own(variables), self._taken
        if taken is None:
            self._taken = own
            if not all(map(_is_whole, (*own.values(), *self._before.values()))):
                self._ask()
            return self._before if self._is_open else own
        if not (self._is_open and all(_are_alike(taken.get(n, own[n]), own[n]) for n in own)):
            self._ask()
            return taken
        return {name: self._joined(taken.get(name, own[name]), own[name]) for name in own}

    def _own(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        return {name: variables[name] for name in self._names if name in variables}

    def _ask(self) -> None:
        """So it is a branch with two sides after all."""
        bool(self._test)
        self._is_open = False

    def _joined(self, taken: Any, other: Any) -> Any:
        if isinstance(taken, tuple):
            return tuple(map(self._joined, taken, other))
        if is_same(taken, other):
            return taken
        # sympy would fold nested conditions into forms that torch lacks.
        is_taken = symbol_of(torch.sym_ite(self._test, int(self._holds), int(not self._holds)))
        joined = other + is_taken * (taken - other)
        # Slices and pads must know the sign, which that difference hides.
        is_natural = all(statically_known_true(value >= 0) for value in (taken, other))
        return symbol_of(torch.sym_max(joined, 0) if is_natural else joined)


def _is_whole(value: Any) -> bool:
    """Of a number or a tuple of them."""
    if type(value) is tuple:
        return all(map(_is_whole, value))
    return not _divides_by_size(value) if isinstance(value, torch.SymInt) else type(value) is int


def _divides_by_size(value: Any) -> bool:
    """The branch may be what keeps that size from 0."""
    return not all(part.args[1].is_number for part in value.node.expr.atoms(*_DIVISIONS))


def _are_alike(first: Any, second: Any) -> bool:
    if type(first) is tuple and type(second) is tuple:
        return len(first) == len(second) and all(map(_are_alike, first, second))
    return tuple not in (type(first), type(second)) and _is_whole(second)
