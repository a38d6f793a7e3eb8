"""How every latency in the docs is taken."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

WARM_UP, MOST_CALLS, FEWEST_CALLS = 10, 200, 15
SECONDS = 0.2


def median_milliseconds(call: Callable[[], Any]) -> float:
    """Of a call followed by a synchronisation, by the host's clock."""
    for _ in range(WARM_UP):
        call()
    torch.cuda.synchronize()
    times: list[float] = []
    while len(times) < FEWEST_CALLS or (len(times) < MOST_CALLS and sum(times) < SECONDS):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def captured(call: Callable[[], Any], pool: Any = None) -> Callable[[], Any]:
    """`call` as a CUDA graph on its own inputs and outputs, with no copies."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    # The new stream does not wait for the one that made the inputs.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, pool, stream=stream):
        result = call()

    def replay() -> Any:
        graph.replay()
        return result

    return replay
