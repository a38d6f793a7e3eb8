"""The passes alone: an ONNX file in, a repaired and checked one out."""

from __future__ import annotations

import collections
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import graph_fixes
from bridge import shapes
from bridge.diagnose import feeds, tensor_files
from bridge.diagnose.calls import choose_calls
from bridge.diagnose.comparison import compare
from bridge.diagnose.contenders import OnnxFile, Saved, graph_ranges
from bridge.diagnose.graph import ONNXRUNTIME
from bridge.diagnose.tensor_files import Feed, PathLike
from bridge.errors import (
    BridgeError,
    ExportError,
    RunError,
    VerificationError,
)
from bridge.export import existing_file, from_onnx
from bridge.fix import chosen_passes, refusal
from bridge.fix.dispensable import without_failing_passes
from bridge.fix.passes import apply
from bridge.options import Options
from bridge.report import NOT_RUN, PASSED, Check, PassRecord
from graph_fixes import Finding, Model, Target, query, reading

_LINES_SHOWN = 3


@dataclass
class Repair:
    output: Path
    passes: list[PassRecord]
    # Operator -> how many nodes before and after, where that changed.
    operators: dict[str, tuple[int, int]]
    nodes: tuple[int, int]
    # What TensorRT will still refuse.
    findings: list[Finding]
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_checked(self) -> bool:
        return any(check.status == PASSED for check in self.checks)

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "checked": self.is_checked}

    def __str__(self) -> str:
        verdict = "matches the original on onnxruntime" if self.is_checked else "was NOT checked"
        lines = [
            f"Wrote {self.output}, which {verdict}. Nodes: {self.nodes[0]} -> {self.nodes[1]}."
        ]
        lines += describe_passes(self.passes)
        if changes := [f"{op} {old} -> {new}" for op, (old, new) in self.operators.items()]:
            lines.append(f"Operators: {', '.join(changes)}")
        for check in self.checks:
            detail = f"max error {check.error:.1e}" if check.status == PASSED else check.note
            lines.append(f"Check at {shapes.describe(check.sizes)}: {check.status}, {detail}")
        lines += [str(refusal(self.findings))] if self.findings else []
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])


def fix_file(
    source: PathLike,
    output: PathLike,
    *,
    sizes: Mapping[str, Any] | None = None,
    inputs: Any = None,
    options: Options | None = None,
) -> Repair:
    """Write a repaired copy of an ONNX file; nothing, if its results differ from the original's.

    The passes may rely on the `(min, opt, max)` in `sizes`. `inputs` is as for `compare`.
    """
    options = options or Options()
    source, output = existing_file(source), Path(output).expanduser()
    unedited = from_onnx.load(source)
    files = reading.files_of(source)
    tensor_files.require_distinct([output, f"{output}.data"], [*files, inputs])
    before, opset = _operators(unedited), reading.read_file(source).opset_imports.get("", 0)
    target = _target(source, sizes, options)

    def mended(options: Options, notes: list[str]) -> tuple[Model, list[PassRecord], list[str]]:
        own = from_onnx.load(source) if notes else unedited
        return own, apply(own, target, chosen_passes(options)), notes

    model, applied, notes = without_failing_passes(mended, options)
    after = _operators(model)
    changed = {
        op: (before[op], after[op]) for op in sorted(before | after) if before[op] != after[op]
    }
    findings = graph_fixes.lint(model, target)
    result = Repair(output, applied, changed, (before.total(), after.total()), findings)
    result.notes += notes
    if model.opset != opset:
        result.notes.append(f"The opset was raised from {opset} to {model.opset}.")
    elif 0 < opset < graph_fixes.files.OLDEST_OPSET:
        result.notes.append(f"ONNX cannot convert this graph from opset {opset}, so no pass ran.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as folder:
            draft = Path(folder, output.name)
            graph_fixes.save(model, draft, one_file=len(files) == 1)
            if options.verify:
                result.checks = _checks(source, draft, sizes, inputs, options)
            for path in sorted(Path(folder).iterdir(), reverse=True):
                os.replace(path, output.with_name(path.name))
    except OSError as error:
        raise BridgeError(f"{output} cannot be written: {error.strerror}.") from error
    return result


def describe_passes(records: Sequence[PassRecord]) -> list[str]:
    lines = ["Passes:" if records else "No pass changed the graph."]
    for entry in records:
        places = "; ".join(map(str, entry.lines[:_LINES_SHOWN]))
        more = "; ..." if len(entry.lines) > _LINES_SHOWN else ""
        lines.append(f"  {entry.name} ({entry.count}) {places}{more}".rstrip())
    return lines


def _operators(model: Model) -> collections.Counter[str]:
    return collections.Counter(node.op for node in model.nodes())


def _target(source: Path, sizes: Mapping[str, Any] | None, options: Options) -> Target:
    if not sizes:
        return Target()
    file = OnnxFile(source, ONNXRUNTIME, options)
    profile = feeds.profile_for(file.inputs, sizes, feeds.guesses(file.inputs)[0])
    # One value says where to check. Only a range is a promise that the passes may rely on.
    given = shapes.Profile({n: s for n, s in profile.ranges.items() if n in sizes and s[0] < s[2]})
    ranges = graph_ranges(file.model, file.inputs, given)
    return Target({name: (low, high) for name, (low, _, high) in ranges.items()})


def _checks(
    source: Path, draft: Path, sizes: Mapping[str, Any] | None, inputs: Any, options: Options
) -> list[Check]:
    try:
        original = OnnxFile(source, ONNXRUNTIME, options)
    except ExportError as error:
        return [Check("graph", {}, NOT_RUN, note=error.cause)]
    if random := (query.RANDOM - {"Dropout"}) & set(_operators(original.model)):
        return [Check("graph", {}, NOT_RUN, note=f"{min(random)} gives random results.")]
    checks = []
    repaired = OnnxFile(draft, ONNXRUNTIME, options)
    repaired.name = "The repaired graph"
    for feed in _calls(original, sizes, inputs):
        at = feeds.sizes_of(original.inputs, original.fitted(feed))
        try:
            expected = Saved(original.name, source, original.run([feed]))
        except RunError as error:
            checks.append(Check("graph", at, NOT_RUN, note=error.cause))
            continue
        found = compare(expected, repaired, inputs=feed or None, options=options)
        if not found:
            where = compare(
                original, repaired, inputs=feed or None, per_layer=True, options=options
            )
            raise VerificationError(
                f"{where}\nNothing was written.",
                "Options(skip_passes=[...]) leaves out the pass that rewrote this.",
            )
        error_size = max(output.max_abs_error or 0.0 for output in found.matches[0].outputs)
        checks.append(Check("graph", at, PASSED, error_size))
    return checks


def _calls(original: OnnxFile, sizes: Mapping[str, Any] | None, inputs: Any) -> list[Feed]:
    """Those given; else random ones, at two sets of sizes or more, so that a frozen size shows."""
    calls = choose_calls([original], inputs, sizes, [])
    if inputs is None and original.profiles:
        profile = original.profiles[0]
        free = {name: size + 1 for name, size in profile.opt.items() if name not in (sizes or {})}
        points = [profile.opt]
        for point in ({**point, **free} for point in profile.points()):
            if point not in points:
                points.append(point)
                calls.append(feeds.random_feed(original.inputs, point))
    return calls
