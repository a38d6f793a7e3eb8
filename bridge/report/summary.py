"""What was done to a model, and what was shown about the result."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from bridge import shapes
from bridge.report.page import render_short
from bridge.report.records import FAILED, NOT_RUN, PASSED, Check, KeptNode, PassRecord
from graph_fixes import Origin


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
            skipped = sum(c.status == NOT_RUN for c in self.checks if c.stage == "engine")
            but = f", but {skipped} of its checks could not run" if skipped else ""
            return f"The engine matches {self.reference} on {self.gpu}{but}."
        if self.passed("graph"):
            return f"The ONNX graph matches {self.reference}. The engine was built but not run."
        return "Not verified: the engine was built but not run."

    def __str__(self) -> str:
        passes = ", ".join(f"{entry.name} ({entry.count})" for entry in self.passes)
        times = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in self.seconds.items())
        kept = dict.fromkeys(f"{node.line}: {node.why}" for node in self.kept_float32)
        return "\n".join(
            [
                f"{self.model}, {self.precision}: {self.verdict}",
                "",
                *self._check_table(),
                f"Passes:  {passes or 'none changed the graph'}",
                *(f"Float32: {line}" for line in kept),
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
                rows.append((stage, shapes.describe(check.sizes), check.status, *figures))
        return [*table(rows), ""] if self.checks else []

    def _repr_html_(self) -> str:
        """The short form that a notebook shows."""
        return render_short(self)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligned columns. A row's last cell may be a long note, which does not widen its column."""
    columns = itertools.zip_longest(*(row[:-1] for row in rows), fillvalue="")
    widths = [max(map(len, column)) for column in columns]
    return ["  ".join([*map(str.ljust, row[:-1], widths), row[-1]]).rstrip() for row in rows]
