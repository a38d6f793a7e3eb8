"""Does other threads' work on one thread, so that what it allocates comes from one heap.

The C library gives each thread a heap of its own, which never shrinks below its peak. Spread over
many callers, what a context keeps for each change of shape would raise every one of those peaks.
"""

from __future__ import annotations

import concurrent.futures
import queue
import threading
import weakref
from collections.abc import Callable

_Job = tuple[Callable[[], None], concurrent.futures.Future[None]]


class OneThread:
    """Not an executor, which refuses work once the main thread has ended. Callers take turns."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=_serve, args=[self._jobs], name="onnx-bridge shapes", daemon=True
        )
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def run(self, work: Callable[[], None]) -> None:
        # A plain script has no other heaps, and is spared the handover.
        if threading.current_thread() is threading.main_thread():
            return work()
        if self._thread.ident is None:
            self._thread.start()
        done: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._jobs.put((work, done))
        return done.result()


def _serve(jobs: queue.SimpleQueue[_Job | None]) -> None:
    while job := jobs.get():
        work, done = job
        try:
            work()
        except BaseException as error:
            done.set_exception(error)
            continue
        finally:
            del job, work  # They hold a context, which must end when the engine is closed.
        done.set_result(None)
