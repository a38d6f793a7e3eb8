"""A branch on a tensor's value, whose failure under tracing the model catches and goes on from."""

from __future__ import annotations

import dis
import sys
from collections.abc import Collection, Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from bridge.errors import ExportError, Place
from bridge.export.code import global_names, is_model_code
from bridge.export.unseen.rehearsal import Rehearsal
from bridge.export.unseen.unknown import Forks, NoValueError, Unknown, dependence, shadowing
from graph_fixes import Origin

_CONDITIONS = ("__bool__", "allclose", "equal", "is_nonzero")
_VALUES = ("item", "numpy", "tolist")
_NUMBERS = ("__array__", "__complex__", "__float__", "__index__", "__int__")


def refuse_swallowed(rehearsal: Rehearsal, swallowed: Mapping[CodeType, Origin]) -> None:
    """It is harmless if the result is the same either way, and when the error is caught."""

    used = {name for catcher in swallowed for name in global_names(catcher)}
    casts = {kind.__name__: _cast(kind) for kind in (int, float) if kind.__name__ in used}

    def run(forks: Forks) -> object:
        with rehearsal.session() as session, shadowing(session.start, casts):
            try:
                return session.call(rehearsal.inputs, _Unreadable(forks, swallowed)).outputs.digest
            except Exception as error:
                # A check that stops the model, or an error in a place where tracing had none.
                if forks.answers and (isinstance(error, NoValueError) or is_models_own(error)):
                    return None
                raise

    if dependence(run, (True, None)):
        why = "Python needs a tensor's value here, and the model catches tracing's error."
        advice = "compute both sides and choose with torch.where, or use torch.cond."
        raise ExportError(
            "The model's control flow depends on its data.",
            places=[Place(origin, why, advice) for origin in swallowed.values()],
        )


def is_models_own(error: Exception) -> bool:
    """Whether a `raise` or `assert` in the model's code made it."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not is_model_code(last.tb_frame.f_code.co_filename):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _cast(builtin: type) -> type:
    class Cast(type):
        def __call__(cls, *args: Any) -> Any:
            args = tuple(a.item() if isinstance(a, torch.Tensor) else a for a in args)
            return args[0] if args and isinstance(args[0], Unknown) else builtin(*args)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, builtin)

    return Cast(builtin.__name__, (builtin,), {})


class _Unreadable(TorchFunctionMode):
    """Inside the functions that catch, what Python reads of a tensor is unknown."""

    def __init__(self, forks: Forks, catchers: Collection[CodeType]) -> None:
        super().__init__()
        self._forks, self._catchers = forks, catchers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name not in (*_CONDITIONS, *_VALUES, *_NUMBERS) or not self._is_inside():
            return func(*args, **(kwargs or {}))
        if name in _NUMBERS:
            self._forks.fail()
        answer = self._forks.ask()
        return answer if name in _CONDITIONS else Unknown(self._forks)

    def _is_inside(self) -> bool:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code not in self._catchers:
            frame = frame.f_back
        return frame is not None
