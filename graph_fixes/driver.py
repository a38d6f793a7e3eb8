"""Runs the passes in order, again and again, until none changes the graph."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import onnx

from graph_fixes.files import OLDEST_OPSET, load, to_proto
from graph_fixes.model import Model
from graph_fixes.origin import Origin
from graph_fixes.passes import PASSES
from graph_fixes.passes.speed import DISPENSABLE, left_out_note
from graph_fixes.rewrite import Changes, Pass
from graph_fixes.target import Target

# Every round leaves a right graph, so stopping early can only leave something unmended.
MAX_ROUNDS = 12


class PassError(Exception):
    """A pass crashed: a fault of ours, not of the model."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the pass {name} failed")
        self.name = name


@dataclass
class Applied:
    """What one pass did, over all rounds."""

    name: str
    count: int = 0
    origins: list[Origin] = field(default_factory=list)


def steps(
    model: Model, target: Target, passes: Sequence[Pass] = PASSES
) -> Iterator[tuple[str, Changes]]:
    """Edit `model` in place, pausing after each run of a pass that changed it."""
    if model.opset < OLDEST_OPSET:
        return
    model.remove_dead_nodes()
    passes = [step for step in passes if _is_needed(step, target)]
    idle = 0
    for step in passes * MAX_ROUNDS:
        try:
            changes = step.run(model, target)
        except Exception as error:
            raise PassError(step.name) from error
        idle = 0 if changes else idle + 1
        if changes:
            model.remove_dead_nodes()
            yield step.name, changes
        elif idle == len(passes):
            return


def _is_needed(step: Pass, target: Target) -> bool:
    fault = getattr(step, "fault", None)  # A user's pass may be any object with a name and `run`.
    return fault is None or target.quirks.has(fault)


def run_passes(model: Model, target: Target, passes: Sequence[Pass] = PASSES) -> list[Applied]:
    """Edit `model` in place, and say what each pass did."""
    applied: dict[str, Applied] = {}
    for name, changes in steps(model, target, passes):
        entry = applied.setdefault(name, Applied(name))
        entry.count += len(changes)
        entry.origins = list(dict.fromkeys([*entry.origins, *filter(None, changes)]))
    return list(applied.values())


def fix(
    onnx_model: onnx.ModelProto | str | os.PathLike[str],
    target: Target | None = None,
    passes: Sequence[Pass] = PASSES,
) -> onnx.ModelProto:
    """A repaired copy of a model or file, with the same inputs, outputs and results.

    For weights over 2 GB use `load`, `run_passes` and `save`.
    """
    model = load(onnx_model)
    try:
        run_passes(model, target or Target(), passes)
    except PassError as error:
        if error.name not in DISPENSABLE:
            raise
        warnings.warn(left_out_note(error.name, repr(error.__cause__)), stacklevel=2)
        return fix(onnx_model, target, [step for step in passes if step.name != error.name])
    return to_proto(model)
