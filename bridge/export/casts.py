"""Lets `int(tensor)` and `float(tensor.item())` through tracing, as `.item()` itself goes through.

Python insists that `int()` give a real number, and a traced value has none. So after a trace has
failed at such a call, the name is shadowed in that one file for as long as the next trace takes.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    has_free_unbacked_symbols,
)

from graph_fixes.origin import is_user_file

_T = TypeVar("_T")


def _stand_in(builtin: type, symbolic: Callable[[Any], Any]) -> type:
    class Cast(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and isinstance(args[0], torch.Tensor):
                args = ((args[0].long() if builtin is int else args[0].float()).item(),)
            is_traced = len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat)
            if is_traced and has_free_unbacked_symbols(args[0]):
                return symbolic(args[0])
            return builtin(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, builtin)

    return Cast(builtin.__name__, (builtin,), {})


_STAND_INS = {"int": _stand_in(int, torch.sym_int), "float": _stand_in(float, torch.sym_float)}


def with_symbolic_casts(trace: Callable[[], _T]) -> _T:
    with contextlib.ExitStack() as undo:
        while True:
            try:
                return trace()
            except GuardOnDataDependentSymNode as error:
                frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
                own = [frame for frame in frames if is_user_file(frame.f_code.co_filename)][-1:]
                names = [
                    name
                    for frame in own
                    for name in _STAND_INS
                    if name in frame.f_code.co_names and name not in frame.f_globals
                ]
                if not names:
                    raise
                for name in names:
                    own[0].f_globals[name] = _STAND_INS[name]
                    undo.callback(own[0].f_globals.pop, name)
