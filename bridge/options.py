"""The settings that most calls leave alone."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bridge.errors import UsageError

if TYPE_CHECKING:
    from graph_fixes import Pass

BACKENDS = ("tensorrt", "onnxruntime")
LIBRARIES = ("tensorrt", "tensorrt_rtx")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}; choose one of {', '.join(map(repr, choices))}.")


@dataclass(frozen=True)
class Tolerance:
    """An element is right within `atol + rtol * max(|reference|, typical)`.

    `typical` is the root mean square of that output, so an element that happens to lie near zero
    is not held to an accuracy that its neighbours lack. Integers and booleans must be equal.
    """

    rtol: float
    atol: float = 0.0
    # The most that a large output may differ as a whole: |result - reference| / |reference|.
    overall: float | None = None
    # The share of elements that may be outside, for outputs such as an argmax over near ties.
    outliers: float = 0.0

    def __post_init__(self) -> None:
        limits = (self.rtol, self.atol, self.overall or 0.0, self.outliers)
        if not all(limit >= 0 for limit in limits) or self.outliers >= 1:
            raise UsageError(f"{self} needs limits of zero or more, and outliers below 1.")


@dataclass(frozen=True)
class Options:
    # None takes the default of the precision.
    tolerance: Tolerance | None = None
    verify: bool = True
    # What the returned engine runs on. The plan is built either way.
    backend: str = "tensorrt"
    # None takes TensorRT 10 or 11 where installed, and else TensorRT-RTX.
    library: str | None = None
    # A compute capability for TensorRT-RTX to build for, such as "sm89". None suits many.
    target_gpu: str | None = None
    # The GPU that verifies and runs. None takes the example's, and else the first.
    device: int | None = None
    # CUDA graphs kept for each concurrent caller; 0 turns them off.
    max_cuda_graphs: int = 16
    # The most entries of a result whose size depends on the data, where no profile bounds it.
    max_data_size: int | None = None
    # Seconds after which TensorRT's builder is taken to hang.
    build_timeout: float = 3600.0
    # Reuse the result of an earlier conversion of the same model.
    cache: bool = True
    # Names of passes to leave out, and passes of your own to run after the others.
    skip_passes: Sequence[str] = ()
    extra_passes: Sequence[Pass] = ()
    # Show the logs and warnings of torch, onnxruntime and TensorRT.
    verbose: bool = False

    def __post_init__(self) -> None:
        require_choice("backend", self.backend, BACKENDS)
        require_choice("library", self.library, (None, *LIBRARIES))
        if not isinstance(self.tolerance, Tolerance | None):
            raise UsageError("tolerance must be a bridge.Tolerance, such as Tolerance(rtol=1e-2).")
        if not self.build_timeout > 0:
            raise UsageError(f"build_timeout is {self.build_timeout}; it must be above 0 seconds.")
        if isinstance(self.skip_passes, str):
            object.__setattr__(self, "skip_passes", (self.skip_passes,))
