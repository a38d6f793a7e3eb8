"""Seconds and peak host memory from a model on the GPU to the first answer of its engine.

Each route runs in a new process, on the dynamic range: the stock route (unverified), ours with an
empty cache (verified), and ours again. The processes make their models side by side, and are then
timed one at a time. Memory is the peak resident size of the process, plus that of the builder's.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import benchmarks as suite
import torch
from contenders import Subject

ROUTES = ("stock", "cold", "cached")

_subject = functools.cache(Subject)


def prepare(model: str, route: str, folder: str) -> None:
    os.environ["ONNX_BRIDGE_CACHE"] = f"{folder}/{model}"
    # The driver keeps compiled kernels too, and no route may inherit another's.
    os.environ["CUDA_CACHE_PATH"] = f"{folder}/driver-{model}-{route}"
    _subject(model)
    torch.cuda.synchronize()


def convert(model: str, route: str) -> tuple[float, float]:
    subject = _subject(model)
    start = time.perf_counter()
    if route == "stock":
        stock, inputs = subject.stock()
        stock.bind(inputs[0])
    else:
        engine = subject.convert([subject.case.ranges])
        engine(*subject.inputs[0])
        print(model, route, str(engine.report).partition("Seconds:")[2], file=sys.stderr)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    whom = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return seconds, sum(resource.getrusage(who).ru_maxrss for who in whom) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark conversion", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=suite.TIMED_AT, default=list(suite.TIMED_AT))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU.")
    with tempfile.TemporaryDirectory() as folder:
        measure(list(dict.fromkeys(arguments.models)), folder)


def measure(models: list[str], folder: str) -> None:
    context = multiprocessing.get_context("spawn")
    pools = {(model, way): ProcessPoolExecutor(1, context) for model in models for way in ROUTES}
    for prepared in [pool.submit(prepare, *key, folder) for key, pool in pools.items()]:
        prepared.result()
    columns = ["Model", *ROUTES, "cold over stock", "cold over cached"]
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    ratios = []
    for model in models:
        cells, times = [], []
        for route in ROUTES:
            with pools[model, route] as pool:
                seconds, gibibytes = pool.submit(convert, model, route).result()
            cells.append(f"{seconds:.1f} s, {gibibytes:.1f} GiB")
            times.append(seconds)
        stock, cold, cached = times
        ratios.append((cold / stock, cold / cached))
        cells += [f"{ratio:.2f}" for ratio in ratios[-1]]
        print(f"| {model} | {' | '.join(cells)} |", flush=True)
    means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    print(f"| **Geometric mean** |{' |' * len(ROUTES)} {' | '.join(means)} |")


if __name__ == "__main__":
    main()
