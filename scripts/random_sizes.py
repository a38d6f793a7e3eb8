"""Converts random models that branch and compute on sizes, and checks each at every size.

    python scripts/random_sizes.py --count 500 --log random_sizes.tsv

The repaired graphs run on onnxruntime. Seeds that the log already holds are not run again.
"""

from __future__ import annotations

import argparse
import collections
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import bridge
import size_models

_LEAST_CONVERTED = 0.95


def outcome(seed: int) -> tuple[str, str]:
    model, _, ranges = size_models.random_model(seed)
    example = size_models.inputs(**{name: span[1] for name, span in ranges.items()})
    try:
        with size_models.graph_of(model, example, size_models.AXES, ranges) as (exported, _, run):
            wrong = size_models.wrong_sizes(run, model, size_models.inputs, ranges)
    except bridge.RunError as error:
        return "wrong", error.cause
    except bridge.BridgeError as error:
        return "refused", " ".join(str(error).split())
    return ("wrong", str(wrong[:4])) if wrong else ("right", f"{len(exported.sides)} sides")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--log", type=Path, default=Path("random_sizes.tsv"))
    parser.add_argument("--jobs", type=int, default=1, help="processes to run at once")
    arguments = parser.parse_args()
    pool = ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"))
    with pool, arguments.log.open("a+", buffering=1) as log:
        log.seek(0)
        results = {int(line.split("\t")[0]): line.split("\t")[1] for line in log}
        seeds = sorted(set(range(arguments.count)) - results.keys())
        for seed, (verdict, detail) in zip(seeds, pool.map(outcome, seeds), strict=True):
            results[seed] = verdict
            print(seed, verdict, detail, sep="\t", file=log)
            if verdict != "right":
                print(f"Seed {seed}: {verdict}. {detail}\n{size_models.random_model(seed)[1]}")
    counts = collections.Counter(results.values())
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("right", "refused", "wrong")))
    return int(counts["wrong"] > 0 or counts["right"] < _LEAST_CONVERTED * len(results))


if __name__ == "__main__":
    sys.exit(main())
