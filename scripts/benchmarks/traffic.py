"""Serves streams of requests of varying sizes in float16, beside the usual ways to do that.

Our conversions are timed one at a time. Then the rivals prepare side by side, and each contender
serves its stream alone, in a process of its own. Ours starts there with `bridge.load`.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.util
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import benchmarks as suite
import numpy as np
import torch
import traffic_table
from figures import add_flags, loaded_or_measured
from speed import reporting
from torch.utils._pytree import tree_leaves
from traffic_servers import RIVALS, Server, Stream, loaded
from traffic_table import EXACT, OURS, THREADED

import bridge
from bridge.verify.metrics import LARGE, TOLERANCES

_THREADS = 4
# The first requests, on which every contender's error is taken.
_COMPARED = 4


def convert(stream: Stream, buckets: bool, wait: Callable[[], None]) -> dict[str, Any]:
    case = stream.case
    model, example = case.model.eval().cuda(), stream.inputs(case.points()[0], case)
    wait()
    start = time.perf_counter()
    engine = bridge.export_and_build(
        model,
        example,
        dynamic_shapes=case.axes,
        profiles=case.ranges,
        precision="fp16",
        output_dir=stream.bundle(buckets=buckets),
        options=bridge.Options(cache=False, buckets=buckets),
    )
    print(engine.report)
    return {"convert": time.perf_counter() - start}


def check(stream: Stream, wait: Callable[[], None]) -> dict[str, Any]:
    """Every request against float32 PyTorch: the largest share of float16's tolerance."""
    model, serve = stream.case.model.eval().cuda(), loaded(stream, buckets=True)
    tolerance, worst, first = TOLERANCES["fp16"], torch.zeros((), device="cuda"), []
    for sizes, inputs in stream.requests():
        expected = tree_leaves(model(*inputs))
        first += [expected[0].cpu()] if len(first) < _COMPARED else []
        for actual, right in zip(tree_leaves(serve(sizes, inputs)()), expected, strict=True):
            scale = right.abs().clamp(min=right.square().mean().sqrt())
            share = ((actual - right).abs() / (tolerance.atol + tolerance.rtol * scale)).max()
            if right.numel() >= LARGE:
                share = share.maximum((actual - right).norm() / right.norm() / tolerance.overall)
            worst = worst.maximum(share)
    torch.save(first, stream.folder / f"{stream.name}.pt")
    wait()
    return {"share": worst.item()}


def serve(stream: Stream, contender: str, most: float, wait: Callable[[], None]) -> dict[str, Any]:
    next(stream.requests())
    start, figures = time.perf_counter(), {}
    if contender in RIVALS:
        if (server := RIVALS[contender](stream)) is None:
            return {}
        figures["convert"] = time.perf_counter() - start
    # A full collection would walk all of transformers, in the midst of some request.
    gc.freeze()
    torch.cuda.empty_cache()
    wait()
    if contender not in RIVALS:
        start = time.perf_counter()
        server = loaded(stream, buckets=contender != EXACT)
        figures["load"] = time.perf_counter() - start
    assert server is not None
    if contender == THREADED:
        requests = list(stream.requests())
        torch.cuda.synchronize()
        with ThreadPoolExecutor(_THREADS) as pool:
            parts = [requests[thread::_THREADS] for thread in range(_THREADS)]
            times = [*itertools.chain(*pool.map(_in_a_thread, [server] * _THREADS, parts))]
        del requests, parts
    else:
        times = _timed(server, stream.requests(), torch.cuda.synchronize, most)
    figures |= {"times": times}
    saved = stream.folder / f"{stream.name}.pt"
    if contender != "hand buckets" and saved.exists() and len(times) >= _COMPARED:
        figures["error"] = _error(server, stream, torch.load(saved))
    torch.cuda.empty_cache()
    return figures


def _timed(
    server: Server, requests: Iterable[Any], finish: Callable[[], None], most: float
) -> list[float]:
    times, end = [], time.monotonic() + most
    for request in itertools.takewhile(lambda _: time.monotonic() < end, requests):
        call = server(*request)
        finish()
        start = time.perf_counter()
        call()
        finish()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def _in_a_thread(server: Server, requests: list[Any]) -> list[float]:
    with torch.cuda.stream(own := torch.cuda.Stream()):
        return _timed(server, requests, own.synchronize, np.inf)


def _error(server: Server, stream: Stream, expected: list[torch.Tensor]) -> float:
    errors = []
    for right, request in zip(expected, stream.requests(), strict=False):
        call = server(*request)
        torch.cuda.synchronize()
        actual = tree_leaves(call())[0]
        torch.cuda.synchronize()
        errors.append(((actual.cpu() - right).norm() / right.norm()).item())
    return max(errors)


@torch.no_grad()
def _work(line: Connection, job: Callable[..., Any], stream: Stream, *arguments: Any) -> None:
    sys.stdout = sys.stderr
    # The driver keeps compiled kernels too, and no contender may inherit another's.
    os.environ["CUDA_CACHE_PATH"] = str(stream.folder / f"driver-{os.getpid()}")
    # cuDNN's attention plans for 60 ms at each new shape, which would flatter us.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.allow_tf32 = False

    def wait() -> None:
        torch.cuda.synchronize()
        line.send("ready")
        line.recv()

    figures = {}
    with reporting(f"{stream.name}, {job.__name__}{arguments}"):
        figures = job(stream, *arguments, wait)
    line.send(figures)
    line.recv()


@dataclass
class Worker:
    """A job in a process of its own, which prepares at once and then waits for its turn."""

    process: Any
    line: Connection

    @classmethod
    def of(cls, *job: Any) -> Worker:
        context = multiprocessing.get_context("spawn")
        line, theirs = context.Pipe()
        process = context.Process(target=_work, args=(theirs, *job))
        process.start()
        theirs.close()
        return cls(process, line)

    def run(self, patience: float) -> dict[str, Any]:
        """Its figures, with the GPU memory that it gave back as it ended."""
        figures: Any = {}
        with contextlib.suppress(EOFError, OSError):
            if self.line.poll() and (figures := self.line.recv()) == "ready":
                self.line.send("go")
                figures = self.line.recv() if self.line.poll(patience) else {}
        free = torch.cuda.mem_get_info()[0]
        self.end()
        figures = figures if isinstance(figures, dict) else {}
        return figures and figures | {"memory": (torch.cuda.mem_get_info()[0] - free) / 2**20}

    def end(self) -> None:
        self.process.kill()
        self.process.join()


def _wait_for(workers: Iterable[Worker], patience: float) -> None:
    deadline = time.monotonic() + patience
    for worker in workers:
        if not worker.line.poll(max(deadline - time.monotonic(), 0)):
            worker.end()


def measure(arguments: argparse.Namespace, folder: Path) -> traffic_table.Results:
    streams, patience = [Stream(name, folder) for name in arguments.streams], arguments.patience
    contenders, models = arguments.contenders, {stream.model_name: stream for stream in streams}
    conversions = {
        (model, contender): Worker.of(convert, stream, contender == OURS)
        for model, stream in models.items()
        for contender in (OURS, EXACT)
        if contender in (OURS, *contenders)
    }
    _wait_for(conversions.values(), patience)
    seconds = {key: worker.run(patience).get("convert") for key, worker in conversions.items()}
    checks = {stream.name: Worker.of(check, stream) for stream in streams}
    servers = {
        (stream.name, contender): Worker.of(serve, stream, contender, arguments.seconds)
        for contender in contenders
        for stream in streams
    }
    _wait_for([*checks.values(), *servers.values()], patience)
    shares = {name: worker.run(patience).get("share") for name, worker in checks.items()}
    results: traffic_table.Results = {stream.name: {} for stream in streams}
    for (name, contender), worker in servers.items():
        if figures := worker.run(2 * arguments.seconds + 30):
            figures.setdefault("convert", seconds.get((suite.STREAMS[name][0], contender)))
            results[name][contender] = figures | (
                {"share": shares[name]} if contender == OURS else {}
            )
            print(*traffic_table.row(name, contender, results[name][contender]), file=sys.stderr)
    return results


def main() -> None:
    everyone = [OURS, THREADED, EXACT, *RIVALS]
    parser = argparse.ArgumentParser(prog="scripts/benchmark traffic", description=__doc__)
    parser.add_argument("--streams", nargs="+", choices=suite.STREAMS, default=list(suite.STREAMS))
    parser.add_argument("--contenders", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--seconds", type=float, default=60, help="the most for serving a stream")
    parser.add_argument("--patience", type=float, default=900, help="seconds to wait for a stage")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the bundles")
    add_flags(parser)
    arguments = parser.parse_args()
    if not importlib.util.find_spec("torch_tensorrt"):
        arguments.contenders = [c for c in arguments.contenders if c != "Torch-TensorRT"]

    def measured() -> traffic_table.Results:
        with tempfile.TemporaryDirectory() as temporary:
            (folder := arguments.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
            return measure(arguments, folder)

    saved = loaded_or_measured(arguments, measured)
    print(f"{saved['gpu']}\n\n{traffic_table.markdown(saved['results'])}")
    if arguments.plot:
        traffic_table.plot(saved["results"], saved["gpu"], arguments.plot)


if __name__ == "__main__":
    main()
