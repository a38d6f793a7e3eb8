"""Times the ten points of the speed suite in float16, beside the usual ways to run them.

Contenders prepare side by side, each in a process of its own, and are then timed one at a time.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import multiprocessing
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import benchmarks as suite
import speed_table
import torch
from contenders import CONTENDERS, Subject
from figures import add_flags, loaded_or_measured
from timing import median_milliseconds
from torch.utils._pytree import tree_leaves

_TIMING_SECONDS = 30


@torch.no_grad()
def work(model: str, contender: str, line: Connection) -> None:
    sys.stdout = sys.stderr
    subject, offers = Subject(model), []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = [tree_leaves(subject.model(*inputs))[0] for inputs in subject.inputs]
    with reporting(f"{model}, {contender}"):
        offers.extend(CONTENDERS[contender](subject))
    torch.cuda.synchronize()
    line.send("ready")
    line.recv()
    for column, point, make_call in offers:
        with reporting(f"{model}, {column}"):
            call = make_call()
            milliseconds = median_milliseconds(call)
            error = (tree_leaves(call())[0].float() - expected[point]).norm() / expected[
                point
            ].norm()
            sizes = "x".join(map(str, subject.points[point].values()))
            line.send((f"{model}, {sizes}", column, milliseconds, error.item()))
    line.send(None)
    # Tearing down would disturb the contender that is timed next.
    line.recv()


@contextlib.contextmanager
def reporting(title: str) -> Any:
    """A contender that fails at a model leaves a gap in the table."""
    try:
        yield
    except Exception:
        print(f"{title} fails:\n{traceback.format_exc()[-800:]}", file=sys.stderr, flush=True)


def measure(models: list[str], contenders: list[str], patience: float) -> speed_table.Results:
    context, workers = multiprocessing.get_context("spawn"), []
    for contender in contenders:
        for model in models:
            line, theirs = context.Pipe()
            process = context.Process(target=work, args=(model, contender, theirs))
            process.start()
            theirs.close()
            workers.append((f"{model}, {contender}", process, line))
    deadline = time.monotonic() + patience
    for title, process, line in workers:
        if not line.poll(max(deadline - time.monotonic(), 0)):
            print(f"{title} was not ready in time.", file=sys.stderr)
            process.kill()
    results: speed_table.Results = {}
    for _, _, line in workers:
        with contextlib.suppress(EOFError, OSError):
            line.recv()
            line.send("go")
            while line.poll(_TIMING_SECONDS) and (result := line.recv()):
                row, column, *figures = result
                cells = results.setdefault(row, {})
                cells[column] = min(cells.get(column, figures), figures)
    for _, process, _ in workers:
        process.kill()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark speed", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=suite.TIMED_AT, default=list(suite.TIMED_AT))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument(
        "--patience", type=float, default=1800, help="seconds to wait for all to be ready"
    )
    add_flags(parser)
    arguments = parser.parse_args()
    has_peer = importlib.util.find_spec("torch_tensorrt")
    contenders = [name for name in arguments.contenders if has_peer or name != "torch_tensorrt"]
    saved = loaded_or_measured(
        arguments, lambda: measure(arguments.models, contenders, arguments.patience)
    )
    print(f"{saved['gpu']}, torch {saved['torch']}\n\n{speed_table.markdown(saved['results'])}")
    if arguments.plot:
        speed_table.plot(saved["results"], saved["gpu"], arguments.plot)


if __name__ == "__main__":
    main()
