"""Runs a bundle's reference cases. Needs neither torch nor the model."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import graph_fixes
from bridge import bundle
from bridge.bundle.reference import sampled
from bridge.errors import RunError
from bridge.report import FAILED, Check
from bridge.runtime import Engine
from bridge.verify.cases import Case, Run, attempt, judge
from bridge.verify.padded_runs import NAN, in_bucket
from bridge.verify.ties import NearTies

# A repeated shape runs other kernels, and from its third call on as a CUDA graph.
_ENGINE_CALLS = 3


def check_cases(folder: Path, manifest: bundle.Manifest, stage: str, run: Run) -> list[Check]:
    checks = []
    for index in range(len(manifest.cases)):
        calls = _ENGINE_CALLS if stage == "engine" else 1
        repeats = [check_case(folder, manifest, index, stage, run) for _ in range(calls)]
        checks.append(max(repeats, key=_badness))
    return checks


def check_buckets(folder: Path, manifest: bundle.Manifest, engine: Engine) -> list[Check]:
    """Each bucket on the largest case that it holds, with NaN in its padding."""
    checks: dict[int, Check] = {}
    for index, bucket in enumerate(manifest.buckets.plans if manifest.buckets else ()):
        fitting = [i for i, case in enumerate(manifest.cases) if bucket.holds(case.sizes)]
        if fitting:
            case = max(fitting, key=lambda i: math.prod(manifest.cases[i].sizes.values()))
            found = check_case(folder, manifest, case, "buckets", in_bucket(engine, index, NAN))
            checks[case] = max(checks.get(case, found), found, key=_badness)
    return list(checks.values())


def _badness(check: Check) -> tuple[bool, float]:
    return check.status == FAILED, check.share or 0.0


def check_case(folder: Path, manifest: bundle.Manifest, index: int, stage: str, run: Run) -> Check:
    assert manifest.tolerance is not None
    stored, names = manifest.cases[index], [spec.name for spec in manifest.signature.outputs]
    inputs, outputs = bundle.read_case(folder, manifest, index)

    counted = {spec.name for spec in manifest.signature.outputs if 0 in dict(spec.trims)}

    def run_and_sample(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = run(inputs)
        for name, result in zip(names, results, strict=True):
            # The number of rows is for `judge` to compare, where it depends on the data.
            first = int(name in counted and sampled(result).shape == result.shape)
            if list(result.shape)[first:] != stored.shapes[name][first:]:
                shapes = f"{list(result.shape)}, not {stored.shapes[name]}"
                raise RunError(f"Output {name} has shape {shapes}.")
        return list(map(sampled, results))

    case = Case(
        stored.sizes, inputs, dict(zip(names, outputs, strict=True)), typical=stored.typical
    )
    graph = functools.partial(graph_fixes.load, folder / bundle.GRAPH_FILE, trust_shapes=True)
    ties = NearTies(graph, manifest.signature, manifest.profiles, sampled)
    return judge(stage, case, attempt(run_and_sample, case), manifest.tolerance, ties).check
