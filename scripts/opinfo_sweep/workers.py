"""Processes that take one job after another. A crash or hang costs the samples in hand alone."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import time
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

from opinfo_sweep.records import Job, Key, Result, Settings

_SECONDS_FOR_ONE = {"onnxruntime": 300, "build": 300, "gpu": 60}


def _serve(connection: Connection, settings: Settings, dtypes: Sequence[str]) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    from opinfo_sweep import judge, samples

    connection.send(samples.units(dtypes))
    with contextlib.suppress(EOFError, BrokenPipeError):
        while job := connection.recv():
            for result in judge.Judge(settings, connection.send).results(job):
                connection.send(result)
            connection.send(None)


class Worker:
    def __init__(self, settings: Settings, dtypes: Sequence[str], deadline: float) -> None:
        self._settings, self._dtypes, self._deadline = settings, dtypes, deadline
        self._start()

    def _start(self) -> None:
        # Importing OpInfo starts CUDA, which then works in no forked process.
        method = "spawn" if self._settings.stage == "gpu" else "forkserver"
        context = multiprocessing.get_context(method)
        context.set_forkserver_preload(["opinfo_sweep.judge", "bridge.export.from_torch"])
        self._connection, theirs = context.Pipe()
        arguments = (theirs, self._settings, self._dtypes)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self.units: list[tuple[str, str]] = self._connection.recv()

    def results(self, job: Job) -> Iterator[Result]:
        """It ends early at the deadline."""
        while time.monotonic() < self._deadline:
            in_hand: list[Key] = []
            self._connection.send(job)
            with contextlib.suppress(EOFError):
                while self._connection.poll(self._patience()):
                    message = self._connection.recv()
                    if message is None:
                        return
                    if isinstance(message, Result):
                        job.done.add(message.key)
                        yield message
                    else:
                        in_hand = message
            self._process.kill()
            if time.monotonic() >= self._deadline:
                return
            in_hand = [key for key in in_hand if key not in job.done]
            if not in_hand:
                raise RuntimeError(f"A worker ended between conversions, in {job.units}.")
            job.suspects.update(in_hand)
            if len(in_hand) == 1:
                job.done.update(in_hand)
                yield Result(in_hand[0], "crashed", "The process ended or hung.")
            self._start()

    def _patience(self) -> float:
        left = self._deadline - time.monotonic()
        return max(min(_SECONDS_FOR_ONE[self._settings.stage], left), 0)
