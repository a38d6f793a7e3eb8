"""The settings that most calls leave alone."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bridge.errors import UsageError

if TYPE_CHECKING:
    from graph_fixes import Pass

BACKENDS = ("tensorrt", "onnxruntime")
LIBRARIES = ("tensorrt", "tensorrt_rtx")
# The room for a size that neither a shape nor the user bounds.
DEFAULT_DATA_SIZE = 4096


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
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
    # How far rounding may move the scores of an argmax, sort or top-k, as a share of their size.
    # An element that such a move is shown to change may have the other value.
    ties: float = 0.0

    def __post_init__(self) -> None:
        limits = (self.rtol, self.atol, self.overall or 0.0, self.outliers, self.ties)
        if not all(map(_is_number, limits)):
            raise UsageError(f"{self} needs numbers as its limits.")
        if not all(limit >= 0 for limit in limits) or self.outliers >= 1:
            raise UsageError(f"{self} needs limits of zero or more, and outliers below 1.")


@dataclass(frozen=True)
class Options:
    # None takes the default of the precision.
    tolerance: Tolerance | None = None
    verify: bool = True
    # What the returned engine runs on. The plan is built either way.
    backend: str = "tensorrt"
    # None takes TensorRT 10 or 11 where that can build, and else TensorRT-RTX.
    library: str | None = None
    # A compute capability for TensorRT-RTX to build for, such as "sm89". None suits many.
    target_gpu: str | None = None
    # The GPU that verifies and runs. None takes the example's, and else the first.
    device: int | None = None
    # CUDA graphs kept for each concurrent caller, for shapes in no bucket. 0 turns all graphs off.
    max_cuda_graphs: int = 16
    # The most entries of a result whose size depends on the data, or of state that grows.
    max_data_size: int | None = None
    # Seconds after which TensorRT's builder is taken to hang. None waits for ever.
    build_timeout: float = 3600.0
    # Reuse the result of an earlier conversion of the same model.
    cache: bool = True
    # Names of passes to leave out, and passes of your own to run after the others.
    skip_passes: Sequence[str] = ()
    extra_passes: Sequence[Pass] = ()
    # Show the logs and warnings of torch, onnxruntime and TensorRT.
    verbose: bool = False
    # Shared libraries of plugins, for TensorRT 10 and 11. The bundle keeps a copy.
    plugins: Sequence[str | os.PathLike[str]] = ()
    # Sizes are rounded up inside the engine. None chooses the steps, False turns that off, and a
    # dict lists the steps of some sizes.
    buckets: Mapping[str, Sequence[int]] | bool | None = None
    # The sizes to verify at, in place of each profile's min, opt, max and a point between.
    check_sizes: Sequence[Mapping[str, int]] = ()
    # For a custom operator: a function of plain torch that computes the same.
    decompositions: Mapping[Any, Callable[..., Any]] | None = None
    # Whether the engine evaluates the model's asserts on values. That makes each call wait for it.
    value_checks: bool = True
    # Whether the engine draws the model's random numbers. If not, such a model is refused.
    noise: bool = True

    def __post_init__(self) -> None:
        require_choice("backend", self.backend, BACKENDS)
        require_choice("library", self.library, (None, *LIBRARIES))
        if not isinstance(self.tolerance, Tolerance | None):
            raise UsageError("tolerance must be a bridge.Tolerance, such as Tolerance(rtol=1e-2).")
        for name, value in self._tidied().items():
            object.__setattr__(self, name, value)

    def _tidied(self) -> dict[str, Any]:
        """The fields that have more than one spelling, in the one that the stages read."""
        timeout: Any = math.inf if self.build_timeout is None else self.build_timeout
        if not _is_number(timeout) or not timeout > 0:
            raise UsageError(f"build_timeout is {timeout!r}; it must be above 0 seconds.")
        for name in ("verify", "cache", "verbose", "value_checks", "noise"):
            if getattr(self, name) not in (True, False, None):
                raise UsageError(f"{name} is {getattr(self, name)!r}; give True or False.")
        given = {} if self.decompositions is None else self.decompositions
        if not isinstance(given, Mapping) or not all(map(callable, given.values())):
            raise UsageError(
                "decompositions must map operators to functions, "
                "as in {torch.ops.mylib.scale.default: lambda x, k: x * k}."
            )
        passes = _listed("extra_passes", self.extra_passes, object, "passes")
        if not all(hasattr(step, "run") and hasattr(step, "name") for step in passes):
            raise UsageError("extra_passes must hold passes, such as graph_fixes.rule makes.")
        return {
            "build_timeout": timeout,
            "target_gpu": _gpu_name(self.target_gpu),
            "device": None if self.device is None else device_index(self.device),
            "max_cuda_graphs": whole_number("max_cuda_graphs", self.max_cuda_graphs, 0),
            "max_data_size": None
            if self.max_data_size is None
            else whole_number("max_data_size", self.max_data_size, 1),
            "skip_passes": _listed("skip_passes", self.skip_passes, str, "names"),
            "extra_passes": passes,
            "buckets": _steps(self.buckets),
            "check_sizes": _listed("check_sizes", self.check_sizes, Mapping, "dicts of sizes"),
            "plugins": _listed("plugins", self.plugins, str | os.PathLike, "paths"),
        }


def whole_number(name: str, value: Any, least: int) -> int:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or not least <= value < 2**31:
        raise UsageError(f"{name} is {value!r}; give a whole number of {least} or more.")
    return int(value)


def device_index(device: Any) -> int:
    """Of a number, or of a name or torch.device such as "cuda:1"."""
    if match := re.fullmatch(r"cuda(?::(\d+))?", str(device)):
        return int(match[1] or 0)
    return whole_number("device", device, 0)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _gpu_name(target: Any) -> str | None:
    """Also of 89, 8.9, and the (8, 9) that torch gives."""
    if target is None or isinstance(target, str):
        return target
    parts = target if isinstance(target, tuple | list) else [target]
    if not all(map(_is_number, parts)):
        raise UsageError(f'target_gpu is {target!r}; give a name such as "sm89".')
    return "sm" + "".join(map(str, parts)).replace(".", "")


def _steps(buckets: Any) -> dict[str, tuple[int, ...]] | bool | None:
    if buckets is None or isinstance(buckets, bool):
        return None if buckets else buckets
    if not isinstance(buckets, Mapping) or not all(isinstance(name, str) for name in buckets):
        raise UsageError(f'buckets is {buckets!r}; give False, or steps as in {{"seq": [32, 64]}}.')
    found = {}
    for name, given in buckets.items():
        title = f"A step of buckets[{name!r}]"
        steps = () if given is False else _listed(title, given, object, "steps")
        found[name] = tuple(sorted({whole_number(title, step, 1) for step in steps}))
    return found


def _listed(name: str, value: Any, kind: Any, what: str) -> tuple[Any, ...]:
    """One item may stand alone."""
    is_many = isinstance(value, Iterable) and not isinstance(value, str)
    items = () if value is None else tuple(value) if is_many else (value,)
    if not all(isinstance(item, kind) for item in items):
        raise UsageError(f"{name} is {value!r}; give a list of {what}.")
    return items
