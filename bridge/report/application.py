"""What `accelerate` did to an application, as data and as text."""

from __future__ import annotations

import textwrap
from dataclasses import asdict, dataclass
from typing import Any

from bridge.report.summary import table

# In a longer list, the parts that stay in PyTorch and take less of the time are only counted.
_MOST_LISTED, _SMALL_SHARE = 16, 0.02


@dataclass(frozen=True)
class Part:
    """A module, or a method of one, in one form of call."""

    path: str
    kind: str
    calls: int
    # Of the run's time in PyTorch. A module's share holds those of its parts.
    share: float
    # The precision and ranges of each engine. With none, the notes say why.
    engines: list[str]
    notes: list[str]

    @property
    def place(self) -> str:
        return "swapped" if self.engines else "PyTorch"


@dataclass(frozen=True)
class ApplicationReport:
    target: str
    backend: str
    parts: list[Part]
    # Of one run.
    seconds_before: float
    seconds_after: float
    was_checked: bool
    was_loaded: bool
    was_checked_by_call: bool = False

    @property
    def speedup(self) -> float:
        return self.seconds_before / self.seconds_after

    @property
    def swapped_share(self) -> float:
        return min(sum(part.share for part in self.parts if part.engines), 1.0)

    @property
    def listed(self) -> list[Part]:
        is_short = len(self.parts) <= _MOST_LISTED
        return [p for p in self.parts if is_short or p.engines or p.share >= _SMALL_SHARE]

    @property
    def unlisted(self) -> str:
        count = len(self.parts) - len(self.listed)
        text = f"{count} more stay in PyTorch, each with under {_SMALL_SHARE:.0%} of the time."
        return f"{text} report.parts says why." if count else ""

    @property
    def verdict(self) -> str:
        if not (count := sum(len(part.engines) for part in self.parts)):
            return "Nothing was swapped."
        engines = f"{count} engine{'s' * (count > 1)} on {self.backend}"
        return f"{engines}, for {self.swapped_share:.0%} of the time in PyTorch."

    @property
    def notes(self) -> list[str]:
        before, after = (f"{1e3 * s:,.2f} ms" for s in (self.seconds_before, self.seconds_after))
        notes = [
            f"A run took {before} before and {after} after: {self.speedup:.2f} times as fast.",
            self._check,
        ]
        loaded = "Loaded from output_dir: the times are those of the first start."
        return [*notes, loaded] if self.was_loaded else notes

    @property
    def _check(self) -> str:
        if self.was_checked_by_call:
            return (
                "The application's result differs, since a loop in it magnifies rounding. "
                "Each call of an engine is within the tolerance."
            )
        if self.was_checked:
            return "The application's result is the same as before, within the tolerance."
        return "Not verified: the application's result was not compared."

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def html(self) -> str:
        """A whole page, as `output_dir` holds it."""
        from bridge.report.page import render_application

        return render_application(self, is_whole=True)

    def _repr_html_(self) -> str:
        from bridge.report.page import render_application

        return render_application(self, is_whole=False)

    def __str__(self) -> str:
        rows = [(p.path, p.kind, str(p.calls), f"{p.share:.1%}", p.place) for p in self.listed]
        head, *lines = table([("module", "class", "calls", "share", "runs"), *rows])
        text = [f"{self.target}: {self.verdict}", *self.notes, "", head]
        for part, line in zip(self.listed, lines, strict=True):
            text += [line, *(textwrap.indent(note, "    ") for note in part.engines + part.notes)]
        return "\n".join([*text, self.unlisted]).rstrip()
