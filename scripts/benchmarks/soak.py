"""Calls one engine 100,000 times from 8 threads at random shapes, and watches results and memory.

Half of the threads pass NumPy arrays, and half pass GPU tensors on streams of their own. GPU memory
is that of the whole device, so nothing else should run on it.
"""

from __future__ import annotations

import argparse
import itertools
import random
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import torch
from torch import nn

import bridge

THREADS = 8
_BATCH, _SEQ, _WIDTH = 8, 32, 64
_PERIODS = 10
# The first periods are the warm-up, in which lanes and CUDA graphs are made.
_WARM_UP = 2
_FLAT_MB = 16
_TOLERANCE = 2e-2


def memory() -> tuple[float, float]:
    """Host and GPU megabytes in use."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return psutil.Process().memory_info().rss / 1e6, (total - free) / 1e6


def main(argv: Sequence[str] | None = ()) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    calls = parser.parse_args(argv).calls // (THREADS * _PERIODS)
    if not torch.cuda.is_available():
        print("This benchmark needs a GPU.")
        return 1
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(_WIDTH, 4, 128, batch_first=True).eval()
    engine = bridge.export_and_build(
        model,
        (torch.randn(2, 8, _WIDTH),),
        dynamic_shapes=({0: "batch", 1: "seq"},),
        profiles={"batch": (1, 4, _BATCH), "seq": (1, 16, _SEQ)},
    )
    # Several inputs of each shape, so that a stale or swapped result is a wrong one.
    sizes = itertools.product(range(1, _BATCH + 1), range(1, _SEQ + 1), range(4))
    inputs = [torch.randn(batch, seq, _WIDTH) for batch, seq, _ in sizes]
    with torch.no_grad():
        pairs = [(x, model(x)) for x in inputs]
    on_host = [(x.numpy(), y.numpy()) for x, y in pairs]
    on_gpu = [(x.cuda(), y.cuda()) for x, y in pairs]
    streams = [torch.cuda.Stream() for _ in range(THREADS)]
    choosers = [random.Random(thread) for thread in range(THREADS)]
    torch.cuda.synchronize()

    def largest_error(thread: int) -> float:
        if thread % 2:
            chosen = choosers[thread].choices(on_host, k=calls)
            return np.max([np.abs(engine(x) - y).max() for x, y in chosen])
        with torch.cuda.stream(streams[thread]):
            worst = torch.zeros((), device="cuda")
            for x, y in choosers[thread].choices(on_gpu, k=calls):
                worst = torch.maximum(worst, (engine(x) - y).abs().max())
            return worst.item()

    print(f"{'calls':>7} {'seconds':>8} {'max error':>10} {'host MB':>8} {'GPU MB':>8}")
    start, errors, readings = time.perf_counter(), [], []
    with ThreadPoolExecutor(THREADS) as pool:
        for period in range(1, _PERIODS + 1):
            errors.append(np.max(list(pool.map(largest_error, range(THREADS)))))
            readings.append(memory())
            done, seconds = period * calls * THREADS, time.perf_counter() - start
            host, gpu = readings[-1]
            print(f"{done:7} {seconds:8.1f} {errors[-1]:10.1e} {host:8.0f} {gpu:8.0f}", flush=True)
    growth = np.max(readings[_WARM_UP:], axis=0) - readings[_WARM_UP - 1]
    print(f"{torch.cuda.get_device_name()}: largest error {np.max(errors):.1e}")
    print(f"growth after warm-up: host {growth[0]:.0f} MB, GPU {growth[1]:.0f} MB")
    return 0 if np.max(errors) < _TOLERANCE and growth.max() < _FLAT_MB else 1


if __name__ == "__main__":
    sys.exit(main(None))
