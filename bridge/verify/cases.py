"""Inputs with their right outputs, and what a contender makes of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from bridge.errors import RunError
from bridge.options import Tolerance
from bridge.report import FAILED, NOT_RUN, PASSED, Check
from bridge.shapes import Sizes
from bridge.verify import metrics

Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


@dataclass
class Case:
    sizes: Sizes
    inputs: list[np.ndarray]
    # By output name. Empty if the reference rejected the inputs, and `rejection` says why.
    expected: dict[str, np.ndarray] = field(default_factory=dict)
    rejection: str = ""
    # By output name: the magnitude that errors are measured against.
    typical: dict[str, float] = field(default_factory=dict)


class Excuse(Protocol):
    def __call__(
        self, case: Case, differing: Mapping[str, np.ndarray], tolerance: Tolerance
    ) -> Mapping[str, np.ndarray]:
        """The outputs that differ, with what near ties account for put right."""

    def lists(
        self, case: Case, outputs: Mapping[str, np.ndarray], tolerance: Tolerance
    ) -> tuple[Mapping[str, np.ndarray], int]:
        """The lists of detections that near ties account for, put right; and the rows changed."""


@dataclass(frozen=True)
class Outcome:
    check: Check
    # The output that differs, if the contender ran at all.
    output: str | None = None
    error: RunError | None = None


def set_typical_magnitudes(cases: Sequence[Case]) -> None:
    """A small output borrows its scale from the other cases, as it may be near zero by chance."""
    for case in cases:
        case.typical = {
            name: metrics.typical_magnitude(array) for name, array in case.expected.items()
        }
    own = [dict(case.typical) for case in cases]
    for case in cases:
        for name, array in case.expected.items():
            if array.size < metrics.LARGE:
                case.typical[name] = max(typical.get(name, 0.0) for typical in own)


def attempt(run: Run, case: Case) -> list[np.ndarray] | RunError:
    try:
        return run(case.inputs)
    except RunError as error:
        return error


def judge(
    stage: str,
    case: Case,
    result: list[np.ndarray] | RunError,
    tolerance: Tolerance,
    ties: Excuse | None = None,
) -> Outcome:
    if case.rejection:
        return Outcome(Check(stage, case.sizes, NOT_RUN, note=case.rejection))
    if isinstance(result, RunError):
        return Outcome(Check(stage, case.sizes, FAILED, note=result.cause), error=result)

    def measured(outputs: Mapping[str, np.ndarray]) -> dict[str, metrics.Difference]:
        return {
            name: metrics.difference(actual, case.expected[name], tolerance, case.typical[name])
            for name, actual in outputs.items()
        }

    outputs = dict(zip(case.expected, result, strict=True))
    differences, excused = measured(outputs), 0
    changed_rows = 0
    if ties and tolerance.ties and any(found.problem for found in differences.values()):
        lists, changed_rows = ties.lists(case, outputs, tolerance)
        outputs |= lists
        differences |= measured(lists)
    differing = {name: outputs[name] for name in outputs if differences[name].problem}
    is_comparable = all(
        (actual.shape, actual.dtype) == (case.expected[name].shape, case.expected[name].dtype)
        for name, actual in differing.items()
    )
    if ties and tolerance.ties and differing and is_comparable:
        rest = ties(case, differing, tolerance)
        differences |= measured(rest)
        excused = sum(
            int(np.sum(~metrics.close(differing[name], array, tolerance, case.typical[name])))
            for name, array in rest.items()
        )
    worst = max(differences, key=lambda name: differences[name].share)
    error, share = max(found.error for found in differences.values()), differences[worst].share
    figures = (error, share) if math.isfinite(error + share) else (None, None)
    if problem := differences[worst].problem:
        note = f"Output {worst} {problem}."
        return Outcome(Check(stage, case.sizes, FAILED, figures[0], figures[1], note), worst)
    note = f"Near ties account for {excused} elements." if excused else ""
    note = f"Near ties add or drop {changed_rows} detections." if changed_rows else note
    return Outcome(Check(stage, case.sizes, PASSED, figures[0], figures[1], note))
