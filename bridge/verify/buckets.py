"""Shows that padding changes no result, with NaN and with huge values in it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from bridge.builder.buckets.choice import Box
from bridge.errors import RunError
from bridge.options import Tolerance
from bridge.report import FAILED, NOT_RUN, Check
from bridge.runtime import Engine
from bridge.runtime.bucket_files import BucketFile
from bridge.shapes import Sizes
from bridge.verify.cases import Case, Run, attempt, set_typical_magnitudes
from bridge.verify.graph_runner import lacks_kernel
from bridge.verify.padded_runs import FILLS, HUGE, NAN, in_bucket
from bridge.verify.verifier import Verifier


def telling_box(boxes: Sequence[Box]) -> Box:
    """The quickest of the buckets that pad the most sizes."""
    return max(boxes, key=lambda box: sum(low < high for low, high in box.values()))


def edge_sizes(box: Box, boxes: Sequence[Box]) -> list[Sizes]:
    """The bucket's room, and one past the steps below it."""
    below = {
        name: max((other[name][1] for other in boxes if other[name][1] < high), default=0)
        for name, (_, high) in box.items()
    }
    above = {name: max(below[name] + 1, low) for name, (low, _) in box.items()}
    room = {name: high for name, (_, high) in box.items()}
    return [room] if above == room else [room, above]


def check_graph(
    with_fill: Callable[[int], Run],
    points: Sequence[Sizes],
    verifier: Verifier,
    tolerance: Tolerance,
) -> tuple[list[Case], list[Check]]:
    """One bucket's graph on onnxruntime. Also returns the cases, for the checks on the GPU."""
    cases, checks = [], []
    for sizes in points:
        case = verifier.case_at(sizes, with_fill(NAN))
        fills = FILLS if sizes != points[0] else [NAN]
        runs = [with_fill(fill) for fill in fills]
        cases.append(case)
        checks.append(_worst("padding", case, runs, verifier, tolerance))
    return cases, checks


def check_plans(
    engine: Engine, cases: Sequence[Case], verifier: Verifier, tolerance: Tolerance
) -> list[Check]:
    """Each case in the bucket that serves it; then every other bucket, as full as it can be."""
    buckets = engine.on_gpu.buckets
    assert buckets is not None
    valid = [case for case in cases if not case.rejection]
    checks, full = [], set()
    for case in valid:
        if (index := buckets.first_holding(case.sizes)) is not None:
            runs = [in_bucket(engine, index, fill) for fill in FILLS]
            checks.append(_worst("buckets", case, runs, verifier, tolerance))
            full |= {index} if case.sizes == buckets.files[index].room else set()
    # Inputs that are cut from the example are safe at any size if they were at all those tried.
    is_safe = len(valid) == len(cases)
    for index, bucket in enumerate(buckets.files):
        fitting = [case for case in valid if bucket.holds(case.sizes)]
        if smallest := min(fitting, key=lambda c: sum(a.size for a in c.inputs), default=None):
            check = _worst(
                "buckets", smallest, [in_bucket(engine, index, NAN)], verifier, tolerance
            )
            checks += [check] * (check.status == FAILED)
        if index not in full and is_safe:
            found = _against_a_larger(engine, index, bucket, verifier, tolerance)
            checks += [found] if found and found.status == FAILED else []
    return checks


def _against_a_larger(
    engine: Engine, index: int, bucket: BucketFile, verifier: Verifier, tolerance: Tolerance
) -> Check | None:
    """The reference is slow at large sizes, and the largest bucket has been compared with it."""
    assert engine.on_gpu.buckets is not None
    files = engine.on_gpu.buckets.files
    larger = max(other for other, file in enumerate(files) if file.holds(bucket.room))
    case = Case(bucket.room, verifier.inputs_at(bucket.room))
    expected = attempt(in_bucket(engine, larger, HUGE), case)
    if larger == index or isinstance(expected, RunError):
        return None
    names = (spec.name for spec in engine.signature.outputs)
    case.expected = dict(zip(names, expected, strict=True))
    set_typical_magnitudes([case])
    case.typical = _at_least(case.typical, verifier.cases)
    # Both sides are rounded.
    overall = tolerance.overall and 2 * tolerance.overall
    both = replace(tolerance, rtol=2 * tolerance.rtol, atol=2 * tolerance.atol, overall=overall)
    return _worst("buckets", case, [in_bucket(engine, index, NAN)], verifier, both)


def _at_least(typical: Mapping[str, float], cases: Sequence[Case]) -> dict[str, float]:
    return {
        name: max(own, *(case.typical.get(name, 0.0) for case in cases))
        for name, own in typical.items()
    }


def _worst(
    stage: str, case: Case, runs: Sequence[Run], verifier: Verifier, tolerance: Tolerance
) -> Check:
    if case.rejection:
        return verifier.judge(stage, case, [], tolerance).check
    outcomes = [verifier.judge(stage, case, attempt(run, case), tolerance) for run in runs]
    worst = max(outcomes, key=lambda each: (each.check.status == FAILED, each.check.share or 0.0))
    return replace(worst.check, status=NOT_RUN) if lacks_kernel(worst.error) else worst.check
