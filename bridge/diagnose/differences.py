"""The figures that are given for each pair of tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from polygraphy.comparator.compare import BaseCompareFunc

from bridge.options import Tolerance
from bridge.runtime import arrays
from bridge.verify import metrics


@dataclass(frozen=True)
class TensorDifference:
    """True if the tensors match, as Polygraphy's results are."""

    name: str
    # Empty if they match.
    problem: str
    # Each of these is the reference's, then the other's.
    shapes: tuple[tuple[int, ...], ...]
    nan: tuple[int, ...] = (0, 0)
    inf: tuple[int, ...] = (0, 0)
    # Over the elements that are finite in both; None if the shapes differ.
    max_abs_error: float | None = None
    mean_abs_error: float | None = None
    # Against the element or the tensor's typical magnitude, whichever is larger.
    max_rel_error: float | None = None
    cosine_similarity: float | None = None

    def __bool__(self) -> bool:
        return not self.problem

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "matches": bool(self)}


class ToleranceCompareFunc(BaseCompareFunc):
    """Our tolerance as a `compare_func` for Polygraphy. The first runner is the reference."""

    def __init__(self, tolerance: Tolerance = metrics.TOLERANCES["fp32"]) -> None:
        self.tolerance = tolerance

    def __call__(self, expected: Any, actual: Any) -> dict[str, TensorDifference]:
        host = arrays.to_numpy
        return {
            name: measure(name, host(expected[own]), host(actual[name]), self.tolerance)
            for own, name in paired(list(expected.keys()), list(actual.keys())).items()
        }


def paired(first: Sequence[str], second: Sequence[str]) -> Mapping[str, str]:
    """By name; and the rest by position, if as many are left on both sides."""
    rest = [name for name in first if name not in second], [n for n in second if n not in first]
    by_position = dict(zip(*rest, strict=True)) if len(rest[0]) == len(rest[1]) else {}
    return {n: by_position.get(n, n) for n in first if n in second or n in by_position}


def measure(
    name: str, expected: np.ndarray, actual: np.ndarray, tolerance: Tolerance
) -> TensorDifference:
    """Values are compared, whatever their types."""
    shapes = expected.shape, actual.shape
    if "O" in (expected.dtype.kind, actual.dtype.kind):
        return TensorDifference(name, "" if np.array_equal(expected, actual) else "differs", shapes)
    common = np.result_type(_arithmetic(expected.dtype), _arithmetic(actual.dtype))
    both = expected, actual = [array.astype(common, copy=False) for array in (expected, actual)]
    problem = metrics.difference(actual, expected, tolerance).problem
    nan, inf = (tuple(int(test(a).sum()) for a in both) for test in (np.isnan, np.isinf))
    if expected.shape != actual.shape:
        return TensorDifference(name, problem, shapes, nan, inf)
    finite = np.isfinite(expected) & np.isfinite(actual)
    right, found = (array[finite].astype(np.result_type(common, np.float64)) for array in both)
    errors = np.abs(found - right)
    scale = np.maximum(np.abs(right), metrics.typical_magnitude(right) or 1.0)
    largest, relative = (float(values.max(initial=0)) for values in (errors, errors / scale))
    mean = float(errors.sum() / max(errors.size, 1))
    lengths = np.linalg.norm(right) * np.linalg.norm(found)
    cosine = float(np.vdot(right, found).real / lengths if lengths else not largest)
    return TensorDifference(
        name, problem, shapes, nan, inf, largest, mean, relative, min(max(cosine, -1.0), 1.0)
    )


def _arithmetic(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind in "biuc" or dtype == np.float64 else np.dtype(np.float32)
