"""Pauses Python's cycle collector. Tracing makes millions of objects, and each walk takes long."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[Callable[[], None]]:
    """The function given ends the pause early."""
    with contextlib.ExitStack() as pause:
        if gc.isenabled():
            gc.disable()
            pause.callback(gc.enable)
        yield pause.close
