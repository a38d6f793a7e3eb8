"""The line of the model's code that is running, or that makes a change."""

from __future__ import annotations

import contextlib
import linecache
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from bridge.export.code import is_model_code
from bridge.export.snapshot import Slot
from graph_fixes.origin import Origin, relative_path


def _is_models(frame: FrameType) -> bool:
    """The methods that a dataclass generates have no file but their module's."""
    file = frame.f_code.co_filename
    return is_model_code(frame.f_globals.get("__file__") or file if file == "<string>" else file)


def model_frame() -> FrameType:
    """The innermost frame of the model's own code."""
    frame = sys._getframe(1)
    while frame.f_back is not None and not _is_models(frame):
        frame = frame.f_back
    return frame


def origin_at(file: str, line: int) -> Origin:
    return Origin(relative_path(file, Path.cwd()), line, linecache.getline(file, line).strip())


def here() -> Origin:
    frame = model_frame()
    return origin_at(frame.f_code.co_filename, frame.f_lineno)


@contextlib.contextmanager
def finding_writes(slots: Sequence[Slot]) -> Iterator[dict[str, Origin]]:
    """Steps through the model's code, and notes by name the line after which each slot differs."""
    found: dict[str, Origin] = {}
    last: tuple[str, int] | None = None

    def step(frame: FrameType, event: str, _: object) -> Any:
        nonlocal last
        if not _is_models(frame):
            return None
        for slot in slots:
            if last and slot.name not in found and slot.key in slot.holder.changed():
                found[slot.name] = origin_at(*last)
        running = frame.f_back if event == "return" else frame
        if running is not None and _is_models(running):
            last = running.f_code.co_filename, running.f_lineno
        return step

    before = sys.gettrace()
    sys.settrace(step)
    try:
        yield found
    finally:
        sys.settrace(before)
