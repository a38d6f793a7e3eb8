"""Lets threads convert at once, although tracing and quieting change the whole process."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

# Held while a model is traced, run or read. torch.export patches nn.Module, sets flags that models
# read, and swaps the model's weights for fakes.
TURN = threading.RLock()


def shared(
    change: Callable[[], AbstractContextManager[object]],
) -> Callable[[], AbstractContextManager[None]]:
    """A change to the process that the first thread in makes, and the last one out undoes."""
    undo = contextlib.ExitStack()
    users = 0

    @functools.wraps(change)
    @contextlib.contextmanager
    def joined() -> Iterator[None]:
        nonlocal users
        # Never during another thread's trace, which saves and restores some of the same things.
        with TURN:
            if not users:
                undo.enter_context(change())
            users += 1
        try:
            yield
        finally:
            with TURN:
                users -= 1
                if not users:
                    undo.close()

    return joined
