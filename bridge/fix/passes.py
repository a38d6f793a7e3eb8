"""Which passes run, for which target; and what they did, as the report tells it."""

from __future__ import annotations

from collections.abc import Sequence

import graph_fixes
from bridge import shapes, trt
from bridge.errors import FixError, UsageError, summary
from bridge.options import DEFAULT_DATA_SIZE, Options
from bridge.report import PassRecord
from bridge.shapes import Profile
from graph_fixes import PASSES, Model, Pass, Target
from graph_fixes.passes.engine import ENGINE_PASSES


def chosen_passes(options: Options) -> list[Pass]:
    """Those that make the bundle's graph."""
    names = [step.name for step in (*PASSES, *ENGINE_PASSES)]
    if unknown := [name for name in options.skip_passes if name not in names]:
        raise UsageError(
            f"skip_passes names {', '.join(unknown)}; the passes are {', '.join(names)}."
        )
    return [*unskipped(PASSES, options), *options.extra_passes]


def unskipped(passes: Sequence[Pass], options: Options) -> list[Pass]:
    return [step for step in passes if step.name not in options.skip_passes]


def target_for(profiles: Sequence[Profile], options: Options) -> Target:
    library = trt.library(trt.choose(options.library))
    return Target(
        shapes.overall_ranges(profiles),
        max_data_size=options.max_data_size or DEFAULT_DATA_SIZE,
        quirks=library.quirks,
        plugins=library.plugin_operators(),
    )


def apply(model: Model, target: Target, passes: Sequence[Pass]) -> list[PassRecord]:
    """Edits `model` in place."""
    try:
        applied = graph_fixes.run_passes(model, target, passes)
    except graph_fixes.PassError as error:
        failure = FixError(
            f"The pass {error.name} failed. {summary(error.__cause__ or error)}",
            f'That is a fault of the pass. Options(skip_passes=["{error.name}"]) leaves it out.',
        )
        failure.stage = f"pass {error.name}"
        raise failure from error
    return [PassRecord(entry.name, entry.count, entry.origins) for entry in applied]
