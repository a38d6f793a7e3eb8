"""How long an engine takes, to choose between precisions."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence

import numpy as np

from bridge.runtime import Engine

_WARM_UP, _CALLS = 3, 30


def latency(engine: Engine, inputs: Sequence[np.ndarray]) -> float:
    """Median seconds of a call. The copies are the same for every precision."""
    times = []
    for _ in range(_WARM_UP + _CALLS):
        start = time.perf_counter()
        engine.run(inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times[_WARM_UP:])
