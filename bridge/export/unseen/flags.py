"""Code that asks whether it is being traced, and then computes something else."""

from __future__ import annotations

import collections
import contextlib
import re
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from bridge.errors import ExportError, Place
from bridge.export.code import is_examined
from bridge.export.unseen import lines, stress
from bridge.export.unseen.rehearsal import Rehearsal, Result, Tensors
from bridge.export.unseen.unknown import Site, site
from graph_fixes import Origin

# torch's own functions, and those that libraries wrap them in.
NAME = re.compile(r"_?is_\w*(compiling|exporting|tracing)(_flag)?")
# What those functions read.
_FLAGS = (
    "torch.compiler._is_compiling_flag",
    "torch.compiler._is_exporting_flag",
    "torch.fx._symbolic_trace._is_fx_tracing_flag",
)


def refuse_flagged_code(rehearsal: Rehearsal) -> None:
    """Skipping a check or a cache is harmless, and so is another spelling of the same formula."""
    askers: dict[Origin, None] = {}
    flagged, plain = rehearsal.once(rehearsal.inputs, _as_if_traced(askers)), rehearsal.plain
    if not askers or flagged is None or plain is None or flagged.formula == plain.formula:
        return
    if _differs(rehearsal.off_gpu()):
        why = "This is true only while the model is traced, and the result depends on it."
        advice = "compute the same on both sides."
        raise ExportError(
            "The model computes something else while it is traced.",
            places=[Place(origin, why, advice) for origin in askers],
        )


def _differs(rehearsal: Rehearsal) -> bool:
    taken: dict[Site, set[bool]] = collections.defaultdict(set)

    def traced(inputs: Tensors) -> Result | None:
        return rehearsal.once(inputs, _as_if_traced({}))

    def eager(forced: Mapping[Site, bool]) -> stress.Run:
        return lambda inputs: rehearsal.once(inputs, _Branches(taken, forced))

    if stress.ever_differ(eager({}), traced, rehearsal.inputs):
        return True
    # The sides of branches on values that no input reached.
    missed = [{at: not min(ways)} for at, ways in taken.items() if len(ways) == 1]
    return any(stress.differ(eager(forced), traced, rehearsal.inputs) for forced in missed)


@contextlib.contextmanager
def _as_if_traced(askers: dict[Origin, None]) -> Iterator[None]:
    """Sets the flags, and notes the lines that are told so."""

    def note(frame: FrameType, event: str, answer: object) -> None:
        caller = frame.f_back
        if event == "return" and answer is True and caller and NAME.fullmatch(frame.f_code.co_name):
            file = caller.f_code.co_filename
            if is_examined(file) and not NAME.fullmatch(caller.f_code.co_name):
                askers[lines.origin_at(file, caller.f_lineno)] = None

    with contextlib.ExitStack() as undo:
        for flag in _FLAGS:
            undo.enter_context(mock.patch(flag, True, create=True))
        undo.callback(sys.setprofile, sys.getprofile())
        sys.setprofile(note)
        yield


class _Branches(TorchFunctionMode):
    """Notes which way each branch on a tensor goes, or sends it the way given."""

    def __init__(self, taken: dict[Site, set[bool]], forced: Mapping[Site, bool]) -> None:
        super().__init__()
        self._taken, self._forced = taken, dict(forced)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling() or not isinstance(result, bool):
            return result
        if func not in (torch.Tensor.__bool__, torch.equal, torch.allclose):
            return result
        if is_examined((at := site())[0].co_filename):
            self._taken[at].add(result)
        # Once, or a loop would never end.
        return self._forced.pop(at, result)
