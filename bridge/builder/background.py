"""Loads a plan and compiles its kernels on another thread, while the caller checks the graph."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from bridge.errors import BuildError
from bridge.runtime import PlanFile

T = TypeVar("T")
_Plans = tuple[PlanFile, ...]


class Background(Generic[T]):
    """Not an executor, whose shutdown would hold up Ctrl-C until the kernels are compiled."""

    def __init__(self, timeout: float) -> None:
        self._timeout = min(timeout, threading.TIMEOUT_MAX)
        self._future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._is_built = threading.Event()
        self._is_stuck = False

    def start(self, plans: Callable[[], _Plans], load: Callable[[_Plans], T]) -> None:
        """`plans` has a timeout of its own, and ours runs from when it returns."""

        def run() -> None:
            try:
                built = plans()
                self._is_built.set()
                self._future.set_result(load(built))
            except Exception as error:
                self._future.set_exception(error)
            finally:
                self._is_built.set()

        self._future.set_running_or_notify_cancel()
        threading.Thread(target=run, name="onnx-bridge build", daemon=True).start()

    def result(self) -> T:
        self.wait()
        return self._future.result()

    def wait(self) -> None:
        self._is_built.wait()
        if not concurrent.futures.wait([self._future], self._timeout).done:
            self._is_stuck = True
            raise BuildError(
                f"TensorRT did not finish compiling kernels within {self._timeout:g} seconds.",
                "It cannot be stopped, and holds up this process's other engines until it ends. "
                "If it was slow and not stuck, allow more with Options(build_timeout=...).",
            )

    def __enter__(self) -> Background[T]:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # An error may end the process, which must not unload TensorRT under the thread.
        if self._future.running() and not self._is_stuck and kind is not KeyboardInterrupt:
            concurrent.futures.wait([self._future], self._timeout)
