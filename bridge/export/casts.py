"""Lets `int()`, `float()`, `len()` and `math.sqrt()` through tracing, with no number fixed.

Python insists that these give a real number. A traced value has none, and a size would be frozen.
So after a trace has met such a call, the name is shadowed in that one file while later traces run.
"""

from __future__ import annotations

import contextlib
import math
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true

from bridge.export.tracing import Trace
from graph_fixes.origin import is_user_file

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
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


def _truncated(number: Any) -> Any:
    """torch takes int(a / b) for a // b, which is wrong below zero. A factor hides that form."""
    is_signed = isinstance(number, torch.SymFloat) and not statically_known_true(number >= 0)
    return torch.sym_int(number * 1.0 if is_signed else number)


def _root(number: Any) -> Any:
    return (
        torch.sym_sqrt(torch.sym_float(number))
        if isinstance(number, _NUMBERS)
        else math.sqrt(number)
    )


class _Math(types.ModuleType):
    sqrt = staticmethod(_root)

    def __getattr__(self, name: str) -> Any:
        return getattr(math, name)


_BUILTINS = {
    "int": _stand_in(int, _truncated),
    "float": _stand_in(float, torch.sym_float),
    "len": _length,
}
_IMPORTED = ((math, _Math("math")), (math.sqrt, _root))


class Casts:
    """Remembers the names to shadow, for all traces of one model."""

    def __init__(self) -> None:
        self._shadows: list[tuple[dict[str, Any], str, Any]] = []
        self._tried: set[tuple[int, str]] = set()

    def traced(self, trace: Callable[[], Trace]) -> Trace:
        with self._shadowed():
            result = trace()
        while True:
            count = len(self._shadows)
            for names, scope in _cast_sites(result):
                self._shadow(names, scope)
            if len(self._shadows) == count:
                return result
            with self._shadowed():
                again = trace()
            if again.error is not None and result.error is None:
                del self._shadows[count:]  # That code needs real numbers.
                return result
            result = again

    def _shadow(self, names: tuple[str, ...], scope: dict[str, Any]) -> None:
        for name in names:
            stand_in = _BUILTINS.get(name)
            if name in scope:
                stand_in = next((new for old, new in _IMPORTED if scope[name] is old), None)
            if stand_in is not None and (id(scope), name) not in self._tried:
                self._tried.add((id(scope), name))
                self._shadows.append((scope, name, stand_in))

    @contextlib.contextmanager
    def _shadowed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for scope, name, stand_in in self._shadows:
                if name in scope:
                    undo.callback(scope.__setitem__, name, scope[name])
                else:
                    undo.callback(scope.pop, name)
                scope[name] = stand_in
            yield


def _cast_sites(trace: Trace) -> list[tuple[tuple[str, ...], dict[str, Any]]]:
    """For each function that wanted a real number: the names that it uses, and its globals."""
    sites = list(trace.counting_sites)
    if isinstance(trace.error, GuardOnDataDependentSymNode):
        frames = (frame for frame, _ in traceback.walk_tb(trace.error.__traceback__))
        own = [frame for frame in frames if is_user_file(frame.f_code.co_filename)][-1:]
        sites += [(frame.f_code.co_names, frame.f_globals) for frame in own]
    return sites
