"""Pauses Python's cycle collector. Tracing makes millions of objects, and each walk takes long."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator

from bridge import turns


@contextlib.contextmanager
def collector_paused() -> Iterator[Callable[[], None]]:
    """The function given ends the pause early."""
    with contextlib.ExitStack() as pause:
        pause.enter_context(_paused())
        yield pause.close


@turns.shared
@contextlib.contextmanager
def _paused() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        yield
