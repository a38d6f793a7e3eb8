"""What was done to a model, and what was shown about the result."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from bridge import shapes
from bridge.report.page import render_short
from bridge.report.records import FAILED, NOT_RUN, PASSED, Bucket, Check, KeptNode, PassRecord, Side
from graph_fixes import Origin

# So that a verdict stays a line or two. `rejected` holds them all.
_MOST_SIZES_NAMED = 3

_MOST_KEPT_LINES = 8


@dataclass
class Report:
    model: str
    # What the results were compared with: "PyTorch" or "the original ONNX graph".
    reference: str = "PyTorch"
    precision: str = "fp32"
    # The GPU that the engine was checked on.
    gpu: str | None = None
    passes: list[PassRecord] = field(default_factory=list)
    kept_float32: list[KeptNode] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    sides: list[Side] = field(default_factory=list)
    buckets: list[Bucket] = field(default_factory=list)
    # The sizes at which the reference raised, so that nothing could be checked there.
    rejected: list[dict[str, int]] = field(default_factory=list)
    # Whether the checks had no example to go by.
    random_inputs: bool = False
    # How many times the usual tolerance the engine is held to. Only earlier bundles have another.
    widened: float = 1.0
    # Conditions on the sizes under which the model itself raises, and so a call does.
    unserved: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {"verdict": self.verdict, **asdict(self)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Report:
        return cls(
            data["model"],
            data["reference"],
            data["precision"],
            data["gpu"],
            [
                PassRecord(
                    entry["name"], entry["count"], [Origin(**line) for line in entry["lines"]]
                )
                for entry in data["passes"]
            ],
            [KeptNode(**{**kept, "line": Origin(**kept["line"])}) for kept in data["kept_float32"]],
            [Check(**check) for check in data["checks"]],
            data["notes"],
            data["seconds"],
            [
                Side(side["condition"], [Origin(**line) for line in side["lines"]])
                for side in data.get("sides", ())
            ],
            [
                Bucket(**{**bucket, "line": bucket["line"] and Origin(**bucket["line"])})
                for bucket in data.get("buckets", ())
            ],
            data.get("rejected", _rejected_in(data["checks"])),
            data.get("random_inputs", any("use random inputs" in note for note in data["notes"])),
            data.get("widened", 1.0),
            data.get("unserved", []),
        )

    def passed(self, stage: str) -> bool:
        """Whether a check of `stage` ran, and none failed."""
        statuses = {check.status for check in self.checks if check.stage == stage}
        return PASSED in statuses and FAILED not in statuses

    @property
    def verdict(self) -> str:
        if any(check.status == FAILED for check in self.checks):
            return f"The result differs from {self.reference}."
        if self.passed("engine"):
            stage, subject, where, rest = "engine", "engine", f" on {self.gpu}", ""
        elif self.passed("graph"):
            stage, subject, where = "graph", "ONNX graph", ""
            rest = " The engine was built but not run."
        else:
            why = f", since {self._rejection()}" if self.rejected else ""
            return f"Not verified: no check ran{why}. The engine was built but not verified."
        if self.random_inputs:
            where += ", on random inputs only"
        if self.widened > 1 and stage == "engine":
            where += f", with a tolerance {self.widened:g} times as wide as usual"
        if self.unserved:
            cases = ", or where ".join(self.unserved)
            return (
                f"Part of the range is not served: {self.reference} raises where {cases}. At the "
                f"other sizes checked, the {subject} agrees with it{where}.{rest}"
            )
        if self.rejected:
            return (
                f"Part of the range is not verified: {self._rejection()}. At the other sizes "
                f"checked, the {subject} agrees with {self.reference}{where}.{rest}"
            )
        skipped = sum(check.status == NOT_RUN for check in self.checks if check.stage == stage)
        but = f", but {skipped} of its checks could not run" if skipped else ""
        return f"The {subject} matches {self.reference}{where}{but}.{rest}"

    def _rejection(self) -> str:
        named = "; ".join(map(shapes.describe, self.rejected[:_MOST_SIZES_NAMED]))
        rest = len(self.rejected) - _MOST_SIZES_NAMED
        more = f" and {rest} more" if rest > 0 else ""
        return f"{self.reference} rejected the inputs at {named}{more}"

    def warn_if_unverified(self, depth: int = 1) -> None:
        """At the line that called us through that many functions."""
        if not any(check.status == PASSED for check in self.checks):
            reasons = dict.fromkeys(check.note for check in self.checks)
            why = next(iter(reasons), "verification is turned off")
            text = f"{self.model} is not verified, since no check ran: {why}"
            warnings.warn(text, stacklevel=2 + depth)

    def _kept_lines(self) -> list[str]:
        """A reason that holds for many lines is given once. The page lists them all."""
        by_reason: dict[str, dict[str, None]] = {}
        for node in self.kept_float32:
            by_reason.setdefault(node.why, {})[str(node.line)] = None
        lines = []
        for why, (first, *others) in by_reason.items():
            if len(others) < _MOST_KEPT_LINES:
                lines += [f"{place}: {why}" for place in (first, *others)]
            else:
                lines.append(f"{first} and {len(others)} more places: {why}")
        return lines

    def __str__(self) -> str:
        passes = ", ".join(f"{entry.name} ({entry.count})" for entry in self.passes)
        times = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in self.seconds.items())
        kept = self._kept_lines()
        return "\n".join(
            [
                f"{self.model}, {self.precision}: {self.verdict}",
                "",
                *self._check_table(),
                f"Passes:  {passes or 'none changed the graph'}",
                *(f"Float32: {line}" for line in kept),
                *(
                    f"Side:    {side.condition}  {'; '.join(map(str, side.lines))}".rstrip()
                    for side in self.sides
                ),
                *(f"Buckets: {bucket}" for bucket in self.buckets),
                f"Seconds: {times}",
                *(f"Note:    {note}" for note in self.notes),
            ]
        )

    def _check_table(self) -> list[str]:
        rows: list[Sequence[str]] = [("check", "sizes", "result", "max error", "of tolerance")]
        for stage in dict.fromkeys(check.stage for check in self.checks):
            checks = [check for check in self.checks if check.stage == stage]
            if (
                len({(check.status, check.note) for check in checks}) == 1
                and checks[0].status == NOT_RUN
            ):
                rows.append((stage, "all", NOT_RUN, checks[0].note))
                continue
            for check in checks:
                measured = check.error is not None and check.share is not None
                figures = (
                    (f"{check.error:.1e}", f"{check.share:.0%}") if measured else (check.note,)
                )
                more = [check.note] if measured and check.note else []
                rows.append((stage, shapes.describe(check.sizes), check.status, *figures, *more))
        return [*table(rows), ""] if self.checks else []

    def _repr_html_(self) -> str:
        """The short form that a notebook shows."""
        return render_short(self)


def _rejected_in(checks: Sequence[Mapping[str, Any]]) -> list[dict[str, int]]:
    """For a report that has no list of its own."""
    graph = (check for check in checks if check["stage"] == "graph")
    return [check["sizes"] for check in graph if "rejects these inputs" in check["note"]]


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligned columns. A row's last cell may be a long note, which does not widen its column."""
    columns = itertools.zip_longest(*(row[:-1] for row in rows), fillvalue="")
    widths = [max(map(len, column)) for column in columns]
    return ["  ".join([*map(str.ljust, row[:-1], widths), row[-1]]).rstrip() for row in rows]
