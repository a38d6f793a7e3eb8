"""TensorRT's working memory. Whatever uses one such buffer must run strictly in order."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable

from cuda.bindings import driver

from bridge.runtime import cuda


class Scratch:
    """Hold `lock`, `follow` a stream, queue the work there, and `mark` its end."""

    def __init__(self, gpu: cuda.Device, size: Callable[[], int]) -> None:
        self._gpu, self._size = gpu, size
        self.lock = threading.RLock()
        self._finished = cuda.Event(gpu)
        self._last_stream: int | None = None

    @functools.cached_property
    def buffer(self) -> cuda.Buffer:
        """Made at its first use, which a lane that only stages host tensors never has."""
        return cuda.Buffer(self._gpu, self._size())

    def follow(self, stream: int) -> None:
        """Make `stream` wait for what was last queued on another."""
        if stream != self._last_stream:
            cuda.check(driver.cuStreamWaitEvent(stream, self._finished.handle, 0))
            self._last_stream = stream

    def mark(self, stream: int) -> None:
        driver.cuEventRecord(self._finished.handle, stream)

    def wait(self) -> None:
        driver.cuEventSynchronize(self._finished.handle)
