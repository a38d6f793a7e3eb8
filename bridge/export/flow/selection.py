"""A branch on sizes that only picks whole numbers becomes arithmetic, and so makes no side.

    if height % stride == 0:
        pad = kernel - stride
    else:
        pad = kernel - height % stride

With five such layers and two axes, the sides would be a thousand.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from bridge.export.flow.open_tests import Test, is_whole, opened, picked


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
        self._test, self._names = opened(test), names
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
            if not all(map(is_whole, (*own.values(), *self._before.values()))):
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
        return picked(self._test, *((taken, other) if self._holds else (other, taken)))


def _are_alike(first: Any, second: Any) -> bool:
    if type(first) is tuple and type(second) is tuple:
        return len(first) == len(second) and all(map(_are_alike, first, second))
    return tuple not in (type(first), type(second)) and is_whole(second)
