"""The fix stage: runs the passes on a copy of the exported graph, and refuses what is left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import graph_fixes
from bridge import shapes
from bridge.errors import FixError, Place, UsageError, summary
from bridge.export import Exported
from bridge.options import Options
from bridge.report import PassRecord, SourceLine
from bridge.signature import Signature
from graph_fixes import Finding, Model, Pass, Target


@dataclass(frozen=True)
class Fixed:
    model: Model
    signature: Signature
    target: Target
    records: list[PassRecord]


def chosen_passes(options: Options) -> list[Pass]:
    names = [step.name for step in graph_fixes.PASSES]
    if unknown := [name for name in options.skip_passes if name not in names]:
        raise UsageError(
            f"skip_passes names {', '.join(unknown)}; the passes are {', '.join(names)}."
        )
    return [step for step in graph_fixes.PASSES if step.name not in options.skip_passes] + list(
        options.extra_passes
    )


def fix(exported: Exported, passes: Sequence[Pass], options: Options) -> Fixed:
    model = graph_fixes.clone(exported.model)
    target = Target(shapes.overall_ranges(exported.profiles))
    try:
        applied = graph_fixes.run_passes(model, target, passes)
    except graph_fixes.PassError as error:
        raise FixError(
            f"The pass {error.name} failed. {summary(error.__cause__ or error)}",
            f'That is a fault of the pass. Options(skip_passes=["{error.name}"]) leaves it out.',
        ) from error
    if findings := graph_fixes.lint(model, target):
        raise refusal(findings)
    records = [
        PassRecord(
            entry.name, entry.count, [SourceLine(**asdict(origin)) for origin in entry.origins]
        )
        for entry in applied
    ]
    return Fixed(model, exported.signature, target, records)


def refusal(findings: Sequence[Finding]) -> FixError:
    places = [
        Place(
            found.origin,
            f"{found.op if found.origin else f'{found.op} node {found.node}'}: {found.why}.",
            f"{found.advice}.",
        )
        for found in findings
    ]
    return FixError("The model uses what TensorRT cannot run.", places=places)
