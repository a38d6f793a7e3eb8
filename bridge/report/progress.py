"""What the user sees while a conversion runs: the current stage, and no library noise."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
import time
import warnings
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from bridge import turns


class Stages:
    """Times each stage, and shows it on a terminal."""

    def __init__(self, *, verbose: bool) -> None:
        self.seconds: dict[str, float] = {}
        self._verbose = verbose
        self._console = Console(file=sys.stderr)

    @contextlib.contextmanager
    def __call__(self, stage: str, doing: str) -> Iterator[None]:
        start = time.perf_counter()
        with self._spinner(doing), contextlib.nullcontext() if self._verbose else quiet():
            yield
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - start

    def _spinner(self, doing: str) -> contextlib.AbstractContextManager[object]:
        if self._verbose or not self._console.is_terminal:
            return contextlib.nullcontext()
        spinner = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        spinner.add_task(f"onnx-bridge: {doing}")
        return spinner


@turns.shared
@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """torch logs, warns, and prints whole graphs to stderr; failures reach us as exceptions."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(_Sink(sys.stderr)) as sink:
            warnings.simplefilter("ignore")
            try:
                yield
            finally:
                sink.is_open = False
    finally:
        logging.disable(disabled)


class _Sink(io.TextIOBase):
    """Drops text for a while. A log handler made meanwhile keeps this stream for good."""

    def __init__(self, real: TextIO) -> None:
        self.is_open = True
        self._real = real

    def write(self, text: str) -> int:
        if not self.is_open:
            self._real.write(text)
        return len(text)
