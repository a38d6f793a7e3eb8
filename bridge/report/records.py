"""The entries of a report."""

from __future__ import annotations

from dataclasses import dataclass

from graph_fixes import Origin

PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"
ON_THE_GPU = ("engine", "buckets")


@dataclass(frozen=True)
class Check:
    # "graph": after the passes, on onnxruntime. "precision": the converted graph there, with
    # every value rounded to its type. "engine": the plan on the GPU. "padding" and "buckets":
    # a bucket with NaN and with huge values in its padding, on onnxruntime and on the GPU.
    stage: str
    sizes: dict[str, int]
    status: str
    # The largest difference from the reference, and that as a share of the tolerance.
    error: float | None = None
    share: float | None = None
    # Why it failed or was not run, or what near ties account for.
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


@dataclass(frozen=True)
class Side:
    """A part of the range in which the model takes one way through its branches on sizes."""

    # Such as "16 < seq < 32".
    condition: str
    lines: list[Origin]


@dataclass(frozen=True)
class Bucket:
    """The steps that a size is rounded up to inside the engine; or why it is not."""

    size: str
    steps: list[int]
    why: str = ""
    line: Origin | None = None

    def __str__(self) -> str:
        if self.steps:
            return f"{self.size} is padded to {', '.join(map(str, self.steps))}"
        place = f" ({self.line})" if self.line else ""
        return f"{self.size} is not padded: {self.why}{place}"
