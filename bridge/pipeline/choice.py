"""The choice of a precision, and of the nodes that stay in float32."""

from __future__ import annotations

from bridge import precision as precisions
from bridge.errors import BuildError, VerificationError
from bridge.options import Tolerance
from bridge.pipeline.attempt import Attempts, Candidate, OutOfRangeError
from bridge.pipeline.rounding import Rounding, TooCoarseError
from bridge.precision import Kept
from bridge.precision.state import running_sums
from bridge.runtime import cuda
from bridge.verify.cases import Case

# Each search mends the smallest case that failed; another may fail after it.
_MOST_SEARCHES = 3
# A search aims below the tolerance, since the engine rounds in other places than onnxruntime.
_SEARCH_SHARE = 0.8
# Where a check fails if TF32 is too coarse.
_ROUNDING_STAGES = ("engine", "pass rounded_operands")


def best(attempts: Attempts, precision: str | None) -> Candidate:
    if precision == "auto":
        return _fastest(attempts)
    own = precisions.precision_of(attempts.fixed.model)
    return _mended(attempts, precision, attempts.verifier.tolerance(precision or own))


def _fastest(attempts: Attempts) -> Candidate:
    """Every half precision is held to float16's tolerance, unless the user set one."""
    timed: list[tuple[float, Candidate]] = []
    for precision in (*precisions.HALF, "fp32"):
        # bfloat16 is no faster and less exact: it wins only where float16 lacks the range.
        if precision == "bf16" and timed and not timed[0][1].engine.report.kept_float32:
            continue
        tolerance = attempts.verifier.tolerance("fp16" if precision in precisions.HALF else "fp32")
        try:
            candidate = _mended(attempts, precision, tolerance, may_search=precision != "bf16")
        except (BuildError, VerificationError) as error:
            is_in_graph = getattr(error, "stage", "engine") not in ("precision", "engine")
            if is_in_graph or (precision == "fp32" and not timed):
                raise
            continue
        valid = [case for case in attempts.verifier.cases if not case.rejection]
        if not cuda.device_count() or not valid:
            return candidate
        typical = min(valid, key=lambda case: case.sizes != attempts.exported.profiles[0].opt)
        timed.append((precisions.latency(candidate.engine, typical.inputs), candidate))
    (_, best), *slower = sorted(timed, key=lambda pair: pair[0])
    times = (f"{each.engine.report.precision} {1e3 * seconds:.3f} ms" for seconds, each in timed)
    best.engine.report.notes.append(f"Precisions timed: {', '.join(times)}.")
    for _, candidate in slower:
        candidate.discard()
    return best


def _mended(
    attempts: Attempts, precision: str | None, tolerance: Tolerance, *, may_search: bool = True
) -> Candidate:
    """Ranges on the example mostly suffice. Where they do not, search, and build again."""
    model, kept = attempts.fixed.model, Kept()
    if precision in precisions.HALF:
        kept = running_sums(model, attempts.fixed.signature)
        kept |= precisions.hazards(model, precision, attempts.exported.wide_modules)
    searches = _MOST_SEARCHES if may_search and precision in precisions.HALF else 0
    while True:
        try:
            return attempts.candidate(precision, kept, tolerance)
        except OutOfRangeError:
            kept = {**attempts.out_of_range, **kept}
        except TooCoarseError as error:
            kept = _exact_products(attempts, error.case, precision, kept, tolerance)
        except VerificationError as error:
            if error.stage in _ROUNDING_STAGES and (case := attempts.verifier.failed):
                if (more := _exact_products(attempts, case, precision, kept, tolerance)) == kept:
                    attempts.blame_passes(tolerance)
                    raise
                kept = more
                continue
            if (
                not searches
                or error.stage != "precision"
                or (more := _search(attempts, precision, kept, tolerance)) == kept
            ):
                raise
            kept, searches = more, searches - 1


def _exact_products(
    attempts: Attempts, case: Case, precision: str | None, kept: Kept, tolerance: Tolerance
) -> Kept:
    """At first those that matter; if that was not enough, all. `kept` if TF32 is not the cause."""
    rounding = Rounding(attempts.fixed, attempts.verifier, case, tolerance)
    with attempts.stages("precision", "finding the products that need more than TF32"):
        if not rounding.may_explain_a_failure(precision):
            return kept
        return rounding.products() if kept else rounding.products_that_matter()


def _search(attempts: Attempts, precision: str | None, kept: Kept, tolerance: Tolerance) -> Kept:
    model, signature, case = (
        attempts.fixed.model,
        attempts.fixed.signature,
        attempts.verifier.failed,
    )
    assert case is not None

    def is_close(trial: Kept) -> bool:
        narrowed = precisions.converted(model, precision, trial)
        return attempts.verifier.share_used(narrowed, signature, case, tolerance) <= _SEARCH_SHARE

    with attempts.stages("precision", "finding the nodes that need float32"):
        if precision == "fp16":
            kept = {**precisions.out_of_range(model, signature, [case.inputs]), **kept}
        return precisions.by_error(model, kept, is_close)
