"""The fix stage: runs the passes on a copy of the exported graph, and refuses what is left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import graph_fixes
from bridge.errors import FixError, Place
from bridge.export import Exported
from bridge.fix.passes import DEFAULT_DATA_SIZE, apply, chosen_passes, target_for
from bridge.options import Options
from bridge.report import PassRecord
from bridge.signature import Limit, Signature
from graph_fixes import Finding, Model, Pass, Target
from graph_fixes.padded.outputs import expose_counts
from graph_fixes.passes.lower.float_quantization import float_quantization

_LINES_SHOWN = 3

__all__ = ["DEFAULT_DATA_SIZE", "Fixed", "chosen_passes", "fix", "refusal", "repair", "target_for"]


@dataclass(frozen=True)
class Fixed:
    model: Model
    signature: Signature
    target: Target
    records: list[PassRecord]
    notes: list[str] = field(default_factory=list)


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
    records = apply(model, target, passes)
    findings = graph_fixes.lint(model, target)
    signature = _with_counts(exported.signature, model, target.max_data_size or 0)
    notes = [
        f"The size made at {limit.place} depends on the data, and no shape bounds it. The engine "
        f"has room for {limit.most} entries and raises past that; max_data_size sets the room."
        for limit in signature.limits
    ]
    notes += [_in_floats(each) for each in records if each.name == float_quantization.name]
    return Fixed(model, signature, target, records, list(dict.fromkeys(notes))), findings


def _in_floats(record: PassRecord) -> str:
    places = "; ".join(map(str, record.lines[:_LINES_SHOWN]))
    more = "; ..." if len(record.lines) > _LINES_SHOWN else ""
    return (
        f"TensorRT has no narrow form for {record.count} of the model's quantization steps "
        f"({places}{more}). The engine computes the same quantized values in floats, so they make "
        "it neither smaller nor faster."
    )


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
