"""Lets `int()`, `float()`, `len()`, `min()` and their like through tracing, with no number fixed.

Python insists that these give a real number. A traced value has none, and a size would be frozen.
So after a trace has met such a call, the name is shadowed in that one file while later traces run.
"""

from __future__ import annotations

import contextlib
import functools
import math
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bridge.export.flow import parts
from bridge.export.numpy_steps import TracedArray, TracedNumPy, root

_NUMBERS = (torch.SymInt, torch.SymFloat)


def _stand_in(builtin: type, symbolic: Callable[[Any], Any]) -> type:
    class Cast(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and isinstance(args[0], torch.Tensor):
                args = ((args[0].long() if builtin is int else args[0].float()).item(),)
            if len(args) == 1 and isinstance(args[0], _NUMBERS):
                return symbolic(args[0])
            return builtin(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, builtin)

    return Cast(builtin.__name__, (builtin,), {})


def _length(value: Any) -> Any:
    if parts.has_parts(value):
        return parts.length(value)
    is_array = isinstance(value, torch.Tensor | TracedArray) and value.ndim
    return value.shape[0] if is_array else len(value)


def _extreme(builtin: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        values = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
        kinds = {isinstance(value, float | torch.SymFloat) for value in values}
        are_numbers = all(isinstance(value, (int, float, *_NUMBERS)) for value in values)
        # Of an integer and a float, the type of the result hangs on the values.
        if are_numbers and len(kinds) == 1 and not kwargs:
            return functools.reduce(symbolic, values)
        return builtin(*args, **kwargs)

    return extreme


def _truncated(number: Any) -> Any:
    """torch takes int(a / b) for a // b, which is wrong below zero. A factor hides that form."""
    is_signed = isinstance(number, torch.SymFloat) and not statically_known_true(number >= 0)
    return torch.sym_int(number * 1.0 if is_signed else number)


_root = functools.partial(root, math.sqrt)


class _Math(types.ModuleType):
    sqrt = staticmethod(_root)

    def __getattr__(self, name: str) -> Any:
        return getattr(math, name)


_BUILTINS = {
    "int": _stand_in(int, _truncated),
    "float": _stand_in(float, torch.sym_float),
    "len": _length,
    "max": _extreme(max, torch.sym_max),
    "min": _extreme(min, torch.sym_min),
    "sum": parts.total,
}
_IMPORTED = ((math, _Math("math")), (math.sqrt, _root), (np, TracedNumPy("numpy")))


class Casts:
    """Remembers the names to shadow, for all traces of one model."""

    def __init__(self) -> None:
        self.shadows: list[tuple[dict[str, Any], str, Any]] = []
        self._tried: set[tuple[int, str]] = set()

    def shadow(self, names: Iterable[str], scope: dict[str, Any]) -> None:
        for name in names:
            stand_in = _BUILTINS.get(name)
            if name in scope:
                stand_in = next((new for old, new in _IMPORTED if scope[name] is old), None)
            if stand_in is not None and (id(scope), name) not in self._tried:
                self._tried.add((id(scope), name))
                self.shadows.append((scope, name, stand_in))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for scope, name, stand_in in self.shadows:
                if name in scope:
                    undo.callback(scope.__setitem__, name, scope[name])
                else:
                    undo.callback(scope.pop, name)
                scope[name] = stand_in
            yield
