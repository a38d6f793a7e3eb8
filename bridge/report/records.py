"""The entries of a report."""

from __future__ import annotations

from dataclasses import dataclass

from graph_fixes import Origin

PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"


@dataclass(frozen=True)
class Check:
    # "graph": after the passes, on onnxruntime. "precision": the converted graph there, with
    # every value rounded to its type. "engine": the plan on the GPU.
    stage: str
    sizes: dict[str, int]
    status: str
    # The largest difference from the reference, and that as a share of the tolerance.
    error: float | None = None
    share: float | None = None
    # Why it failed or was not run.
    note: str = ""


@dataclass(frozen=True)
class PassRecord:
    name: str
    count: int
    lines: list[Origin]


@dataclass(frozen=True)
class KeptNode:
    """A node that stays in float32 in a half-precision graph."""

    node: str
    op: str
    why: str
    line: Origin
