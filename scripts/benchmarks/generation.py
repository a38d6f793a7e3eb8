"""Greedy generate() in float16, beside eager and transformers' compiled static cache.

Each contender has a process of its own, with empty caches. It is ready when its first call has
answered, and is timed while all others rest. Host memory is the peak resident set of that process
and its children, summed. GPU memory is what the device gets back when the process ends.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
from large_model import resident

MODELS = ("gpt2", "llama", "llama_512", "t5_base", "whisper_small")
CONTENDERS = ("eager", "compiled", "onnx-bridge")
# Eager calls take seconds.
RUNS = {"eager": 1, "compiled": 3, "onnx-bridge": 5}
_COLUMNS = {
    "model": "{}",
    "contender": "{}",
    "batch": "{}",
    "tokens a second": "{:.0f}",
    "of the bandwidth": "{:.0%}",
    "first token": "{:.1f} ms",
    "after 1024": "{:.1f} ms",
    "ready": "{:.0f} s",
    "GPU": "{:.1f} GB",
    "host": "{:.1f} GB",
}
_CACHES = ("ONNX_BRIDGE_CACHE", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_SAMPLE_SECONDS = 0.1


def measure(name: str, contender: str, batches: Sequence[int], own: Path) -> Iterator[Any]:
    import generation_models as suite
    import torch

    model = suite.make(name)

    def seconds(call: Callable[..., Any], *size: int, runs: int = RUNS[contender]) -> float:
        request, times = suite.request(model, *size), []
        for _ in range(runs):
            torch.cuda.synchronize()
            start = time.perf_counter()
            call(**request)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    start = time.perf_counter()
    generate = suite.CONTENDERS[contender](model, name)
    seconds(generate, batches[0], suite.NEW_TOKENS, runs=1)
    ready = time.perf_counter() - start
    for batch in batches:
        seconds(generate, batch, suite.NEW_TOKENS, runs=1)
    (own / "ready").touch()
    sys.stdin.read()
    for batch in batches:
        row = {"model": name, "contender": contender, "batch": batch, "ready": ready}
        steps = suite.NEW_TOKENS / seconds(generate, batch, suite.NEW_TOKENS)
        row["first token"] = 1e3 * seconds(generate, batch, 1, runs=5)
        if name == "llama":
            row["after 1024"] = 1e3 * seconds(generate, batch, 1, suite.LONG_PROMPT, runs=5)
        row["tokens a second"] = batch * steps
        row["of the bandwidth"] = steps * suite.step_bytes(model) / bandwidth()
        yield row | {"free": torch.cuda.mem_get_info()[0]}


def bandwidth() -> float:
    """Bytes a second, from the memory's clock and width."""
    from cuda.bindings import driver

    kinds, (_, gpu) = driver.CUdevice_attribute, driver.cuDeviceGet(0)
    _, kilohertz = driver.cuDeviceGetAttribute(kinds.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, gpu)
    _, bits = driver.cuDeviceGetAttribute(kinds.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, gpu)
    return 2e3 * kilohertz * bits / 8


class Job:
    """Gets ready from construction on, and then waits to be asked for its rows."""

    def __init__(self, job: tuple[str, str, Sequence[int]], folder: str) -> None:
        self._job, self._own, self._peak = job, Path(tempfile.mkdtemp(dir=folder)), 0
        self._child = psutil.Popen(
            [sys.executable, __file__, "--measure", json.dumps([*job, str(self._own)])],
            env=os.environ | {name: str(self._own / name) for name in _CACHES},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
        )
        self.getting_ready = threading.Thread(target=self._watch_memory)
        self.getting_ready.start()

    def rows(self) -> list[dict[str, Any]]:
        import torch

        torch.cuda.mem_get_info()  # Makes this process's own context, ahead of both readings.
        self._child.communicate()
        if self._child.returncode:
            return [{"model": self._job[0], "contender": f"{self._job[1]} failed"}]
        free, _ = torch.cuda.mem_get_info()
        rows = json.loads((self._own / "rows.json").read_bytes())
        return [row | {"host": self._peak / 1e9, "GPU": (free - row["free"]) / 1e9} for row in rows]

    def _watch_memory(self) -> None:
        while self._child.poll() is None and not (self._own / "ready").exists():
            self._peak = max(self._peak, sum(resident(self._child)))
            time.sleep(_SAMPLE_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark generation", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--together", action="store_true", help="get all ready side by side")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        *job, own = arguments.measure
        rows = list(measure(job[0], job[1], job[2], Path(own)))
        Path(own, "rows.json").write_text(json.dumps(rows))
        return
    from bridge.runtime import cuda

    if not cuda.device_count():
        sys.exit("This benchmark needs an NVIDIA GPU.")
    jobs = [
        (name, contender, batches)
        for name, contender in itertools.product(arguments.models, arguments.contenders)
        if name != "llama_512" or contender == "onnx-bridge"
        # transformers compiles again for each batch size.
        for batches in ([[1], [8]] if contender == "compiled" else [[1, 8]])
    ]
    print(f"{cuda.describe(0)}\n\n| {' | '.join(_COLUMNS)} |\n|{' --- |' * len(_COLUMNS)}")
    with tempfile.TemporaryDirectory() as folder:
        for group in [jobs] if arguments.together else [[job] for job in jobs]:
            started = [Job(job, folder) for job in group]
            for each in started:
                each.getting_ready.join()
            for row in itertools.chain.from_iterable(each.rows() for each in started):
                cells = (
                    form.format(row[key]) if key in row else "" for key, form in _COLUMNS.items()
                )
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
