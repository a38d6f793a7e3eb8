"""How far a result lies from its reference, and whether that is close enough."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bridge.options import Tolerance

# onnxruntime against PyTorch in float32 differs by the order of sums alone.
GRAPH_TOLERANCE = Tolerance(rtol=1e-3, atol=1e-5)
# By precision. TensorRT multiplies float32 matrices as TF32, which has the 10 bits of float16.
TOLERANCES = {
    "fp32": Tolerance(rtol=8e-3, atol=1e-5, overall=3e-3),
    "fp16": Tolerance(rtol=5e-2, atol=1e-4, overall=1e-2),
    "bf16": Tolerance(rtol=2.5e-1, atol=1e-3, overall=6e-2),
}
# An output with fewer elements says too little about its own typical magnitude.
LARGE = 256
# Masks are filled with values this large, which must not set the scale for their neighbours.
SENTINEL = 6e4


@dataclass(frozen=True)
class Difference:
    # Empty if the result is right.
    problem: str
    error: float = float("inf")
    share: float = float("inf")


def is_exact(array: np.ndarray) -> bool:
    return array.dtype.kind in "biu"


def _as_real(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag]).reshape(-1)
    return array.reshape(-1).astype(np.promote_types(array.dtype, np.float32), copy=False)


def typical_magnitude(array: np.ndarray) -> float:
    """The root mean square of the finite elements."""
    if is_exact(array):
        return 0.0
    values = np.abs(_as_real(array))
    ordinary = values[values < SENTINEL]
    values = ordinary if 2 * ordinary.size >= values.size else values[values < 1e30]
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64)))) if values.size else 0.0


def distance(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Element by element, for outputs that are not exact."""
    wide = np.complex128 if expected.dtype.kind == "c" else np.float32
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(np.abs(actual.astype(wide) - expected.astype(wide)))


def close(
    actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance, typical: float
) -> np.ndarray:
    """Whether each element is right by itself."""
    is_same = (actual == expected) | ((actual != actual) & (expected != expected))
    if is_exact(expected):
        return np.asarray(is_same)
    errors, magnitudes = distance(actual, expected), distance(expected, np.zeros_like(expected))
    allowed = tolerance.atol + tolerance.rtol * np.maximum(magnitudes, typical)
    return np.asarray(is_same | (np.isfinite(errors) & (errors <= allowed)))


def difference(
    actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance, typical: float | None = None
) -> Difference:
    if actual.shape != expected.shape:
        return Difference(f"has shape {list(actual.shape)}, not {list(expected.shape)}")
    if actual.dtype != expected.dtype:
        return Difference(f"has type {actual.dtype}, not {expected.dtype}")
    if actual.size == 0:
        return Difference("", 0.0, 0.0)
    if is_exact(expected):
        return _exact_difference(actual, expected, tolerance)
    typical = typical_magnitude(expected) if typical is None else typical
    actual, expected = _as_real(actual), _as_real(expected)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not finite.all():
        odd, wanted = actual[~finite], expected[~finite]
        if wrong := int(np.sum((odd != wanted) & ~(np.isnan(odd) & np.isnan(wanted)))):
            return Difference(
                f"has NaN or infinity in other places ({wrong} of {actual.size} elements)"
            )
        actual, expected = np.where(finite, actual, 0), np.where(finite, expected, 0)
    with np.errstate(over="ignore"):
        return _float_difference(np.abs(actual - expected), np.abs(expected), tolerance, typical)


def _exact_difference(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> Difference:
    wrong = int(np.count_nonzero(actual != expected))
    if not wrong:
        return Difference("", 0.0, 0.0)
    error = float(np.max(np.abs(actual.astype(np.float64) - expected.astype(np.float64))))
    share = wrong / (tolerance.outliers * actual.size) if tolerance.outliers else float("inf")
    return Difference(
        f"differs in {wrong} of {actual.size} elements" if share > 1 else "", error, share
    )


def _float_difference(
    errors: np.ndarray, magnitudes: np.ndarray, tolerance: Tolerance, typical: float
) -> Difference:
    allowed = tolerance.atol + tolerance.rtol * np.maximum(magnitudes, typical)
    shares = errors / np.maximum(allowed, np.finfo(np.float32).tiny)
    error = float(errors.max())
    share = float(
        np.quantile(shares, 1 - tolerance.outliers) if tolerance.outliers else shares.max()
    )
    if share > 1:
        outside = int(np.count_nonzero(shares > 1))
        return Difference(
            f"is off by up to {error:.3g}, "
            f"with {outside} of {errors.size} elements outside the tolerance",
            error,
            share,
        )
    if tolerance.overall and errors.size >= LARGE and not tolerance.outliers:
        # `shares * allowed` is the error; weighing by `allowed` keeps mask values out of the sum.
        overall = float(np.sqrt(np.mean(np.square(shares), dtype=np.float64))) * tolerance.rtol
        share = max(share, overall / tolerance.overall)
        if share > 1:
            return Difference(f"is off by {overall:.2%} as a whole", error, share)
    return Difference("", error, share)
