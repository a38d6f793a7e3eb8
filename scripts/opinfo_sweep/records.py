"""What the sweep's processes tell each other, and the file of results. It imports no torch."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

# From the worst to the best.
OUTCOMES = ("crashed", "wrong", "refused", "right", "left out")
FAULTS = OUTCOMES[:2]


class Key(NamedTuple):
    operator: str
    dtype: str
    sample: int


@dataclass(frozen=True)
class Result:
    key: Key
    outcome: str
    detail: str = ""
    # By kind of other values that the sample's graph was fed: how it went wrong on them.
    other_values: dict[str, str] = field(default_factory=dict)

    @property
    def is_fault(self) -> bool:
        return self.outcome in FAULTS or bool(self.other_values)

    def line(self) -> str:
        return json.dumps(asdict(self)) + "\n"

    def __str__(self) -> str:
        others = (f"\n  {kind} values: {text}" for kind, text in self.other_values.items())
        return f"{' '.join(map(str, self.key))}: {self.outcome}. {self.detail}{''.join(others)}"


@dataclass(frozen=True)
class Settings:
    """`stage` is how far a graph goes: "onnxruntime", "build" or "gpu"."""

    stage: str
    # At most this many samples of an operator, from its start or spread over all.
    first: int | None
    spread: int | None
    batch: int


@dataclass
class Job:
    # Operators, each with a type.
    units: list[tuple[str, str]]
    done: set[Key]
    # These were in a conversion that ended its process, and are converted one by one.
    suspects: set[Key] = field(default_factory=set)


def read(path: Path) -> dict[Key, Result]:
    """A later line replaces an earlier one."""
    entries = map(json.loads, path.read_text().splitlines())
    results = (Result(**{**entry, "key": Key(*entry["key"])}) for entry in entries)
    return {result.key: result for result in results}


def summary(results: Iterable[Result]) -> Iterator[str]:
    """An operator's outcome is that of its worst sample."""
    by_type = collections.defaultdict(list)
    for result in results:
        if result.outcome != "left out":
            by_type[result.key.dtype].append(result)
            by_type["all types"].append(result)
    for dtype, own in sorted(by_type.items(), reverse=True):
        best_first = sorted(own, key=lambda result: -OUTCOMES.index(result.outcome))
        operators = {result.key.operator: result.outcome for result in best_first}
        differing = [result.key.operator for result in own if result.other_values]
        yield f"{dtype}: {_counted(list(operators.values()), 'operators')}"
        yield f"  {_counted([result.outcome for result in own], 'samples')}"
        yield f"  wrong on other values: {len(differing)} samples, {len(set(differing))} operators"


def _counted(outcomes: list[str], what: str) -> str:
    counts = (f"{outcomes.count(outcome)} {outcome}" for outcome in reversed(OUTCOMES[:-1]))
    return f"of {len(outcomes)} {what}, {', '.join(counts)}"
