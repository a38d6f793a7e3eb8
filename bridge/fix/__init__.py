"""The fix stage: runs the passes on a copy of the exported graph, and refuses what is left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import graph_fixes
from bridge import shapes, trt
from bridge.builder.plans import BUILD_PASS_NAMES
from bridge.errors import FixError, Place, UsageError, summary
from bridge.export import Exported
from bridge.options import Options
from bridge.report import PassRecord
from bridge.shapes import Profile
from bridge.signature import Limit, Signature
from graph_fixes import Finding, Model, Pass, Target
from graph_fixes.padded.outputs import expose_counts

# The room for a size that depends on the data, where neither a shape nor the user bounds it.
DEFAULT_DATA_SIZE = 4096


@dataclass(frozen=True)
class Fixed:
    model: Model
    signature: Signature
    target: Target
    records: list[PassRecord]
    notes: list[str] = field(default_factory=list)


def chosen_passes(options: Options) -> list[Pass]:
    names = [*(step.name for step in graph_fixes.PASSES), *BUILD_PASS_NAMES]
    if unknown := [name for name in options.skip_passes if name not in names]:
        raise UsageError(
            f"skip_passes names {', '.join(unknown)}; the passes are {', '.join(names)}."
        )
    own = [step for step in graph_fixes.PASSES if step.name not in options.skip_passes]
    return [*own, *options.extra_passes]


def target_for(profiles: Sequence[Profile], options: Options) -> Target:
    size = DEFAULT_DATA_SIZE if options.max_data_size is None else options.max_data_size
    if isinstance(size, bool) or not isinstance(size, int) or not 0 < size <= shapes.LARGEST_SIZE:
        raise UsageError(f"max_data_size is {size!r}; give a whole number of 1 or more.")
    has_plugins = trt.choose(options.library) != trt.RTX
    return Target(shapes.overall_ranges(profiles), max_data_size=size, has_plugins=has_plugins)


def fix(exported: Exported, passes: Sequence[Pass], options: Options) -> Fixed:
    fixed, findings = repair(exported, passes, options)
    if findings:
        raise refusal(findings)
    return fixed


def repair(
    exported: Exported, passes: Sequence[Pass], options: Options
) -> tuple[Fixed, list[Finding]]:
    """The graph as far as the passes mend it, and what TensorRT would still refuse."""
    model = graph_fixes.clone(exported.model)
    target = target_for(exported.profiles, options)
    try:
        applied = graph_fixes.run_passes(model, target, passes)
    except graph_fixes.PassError as error:
        raise FixError(
            f"The pass {error.name} failed. {summary(error.__cause__ or error)}",
            f'That is a fault of the pass. Options(skip_passes=["{error.name}"]) leaves it out.',
        ) from error
    findings = graph_fixes.lint(model, target)
    records = [PassRecord(entry.name, entry.count, entry.origins) for entry in applied]
    signature = _with_counts(exported.signature, model, target.max_data_size or 0)
    notes = [
        f"The size made at {limit.place} depends on the data, and no shape bounds it. The engine "
        f"has room for {limit.most} entries and raises past that; max_data_size sets the room."
        for limit in signature.limits
    ]
    return Fixed(model, signature, target, records, list(dict.fromkeys(notes))), findings


def _with_counts(signature: Signature, model: Model, most: int) -> Signature:
    """Leaves the cutting of padded outputs, and the check of assumed bounds, to the runtime."""
    counts = expose_counts(model, most)
    outputs = [replace(o, trims=tuple(counts.trims.get(o.name, ()))) for o in signature.outputs]
    limits = [
        Limit(name, most, str(origin or "an unknown line"))
        for name, origin in counts.limits.items()
    ]
    signature = replace(signature, outputs=tuple(outputs), limits=tuple(limits))
    by_name = {tensor.name: tensor for tensor in model.graph.outputs}
    model.graph.outputs = [by_name[name] for name in signature.graph_outputs]
    return signature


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
