"""The user's `run`, made to repeat itself: every run draws the same random numbers."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from bridge.acceleration import reach, results
from bridge.errors import BridgeError, UsageError, summary
from bridge.export import failures, holders

# A short run is timed several times, up to these.
_TIMED_SECONDS, _MOST_TIMED = 0.3, 15


class Application:
    def __init__(self, target: Any, run: Callable[[], Any]) -> None:
        if not callable(run):
            raise UsageError(
                f"run is a {type(run).__name__}, which cannot be called.",
                "Pass a function that uses the application once, as in lambda: pipe(samples).",
            )
        self.name = type(target).__name__
        self.modules = reach.modules_of(target)
        if not self.modules:
            raise UsageError(
                f"The target, a {self.name}, holds no nn.Module.",
                "Pass a model, a pipeline, or an object or container with models inside.",
            )
        self._run = run
        self._generators = reach.generators_of(target, run)
        self._draws = Draws(self._generators)

    def result(self) -> results.Result:
        return results.frozen(self._once())

    def seconds(self) -> float:
        return median_seconds(self._once, _TIMED_SECONDS, _MOST_TIMED)

    def rewind(self) -> None:
        self._draws.restore()

    def _once(self) -> Any:
        self.rewind()
        try:
            result = self._run()
            # A pipeline that is given a data set does its work as it is read.
            return list(result) if isinstance(result, Iterator) else result
        except BridgeError:
            raise
        except Exception as error:
            raise UsageError(
                f"run() failed. {summary(error)}",
                "It is called several times, with no arguments.",
                failures.example_error(error, torch.nn.Module()).places,
            ) from error


class Draws:
    """The states of the global random generators, and of some others."""

    def __init__(self, others: list[Any] | None = None) -> None:
        gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        every = [torch.default_generator, *gpus, *(others or ())]
        self._torch = [(g, g.get_state()) for g in every if isinstance(g, torch.Generator)]
        rest = [random.random.__self__, np.random.random.__self__, *(others or ())]  # type: ignore[attr-defined]
        self._rest = [
            holders.Generator(generator, "")
            for generator in rest
            if not isinstance(generator, torch.Generator | random.SystemRandom)
        ]

    def has_torch_drawn(self) -> bool:
        return not all(torch.equal(g.get_state(), state) for g, state in self._torch)

    def restore(self) -> None:
        for generator, state in self._torch:
            generator.set_state(state)
        for holder in self._rest:
            holder.restore()


def now() -> float:
    """The time, once the GPU has done what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def median_seconds(work: Callable[[], object], enough: float, most: int) -> float:
    times: list[float] = []
    while sum(times) < enough and len(times) < most:
        start = now()
        work()
        times.append(now() - start)
    return statistics.median(times)
