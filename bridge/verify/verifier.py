"""The checks of one conversion: the fixed graph, its half-precision form, and the engine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bridge import precision, shapes
from bridge.errors import Place, RunError, VerificationError, summary
from bridge.export import Exported
from bridge.export.from_onnx import NO_EXAMPLE
from bridge.options import Tolerance
from bridge.report import FAILED, NOT_RUN, Check, Report
from bridge.runtime import Engine
from bridge.signature import Signature
from bridge.verify import blame, conditioning, inputs, metrics, noise, points, steps, streams
from bridge.verify.cases import Case, Outcome, Run, attempt, judge, set_typical_magnitudes
from bridge.verify.graph_runner import lacks_kernel, running
from bridge.verify.ties import NearTies
from graph_fixes import Model, Pass, Target

_NO_GPU = "this machine has no GPU"
_REJECTED = (
    "Some checks did not run, since the reference rejected their inputs. "
    "make_inputs can supply valid ones."
)
# A profile's opt gets kernels of its own at its first call, and is a CUDA graph at its second.
_CALLS_TO_REPLAY = 2
_NEAR_TIES = (
    "The model picks by argmax, sort or top-k, and rounding may tip a near tie. "
    "An element that is shown to hang on one may have the other value."
)


class Verifier:
    """Each method writes its checks into a report, and raises VerificationError if one fails."""

    def __init__(
        self,
        exported: Exported,
        make_inputs: inputs.MakeInputs | None,
        tolerance: Tolerance | None,
        sizes: Sequence[Mapping[str, int]] = (),
    ) -> None:
        self._sizes = sizes
        self.cases: list[Case] = []
        # The smallest case of the last check that failed.
        self.failed: Case | None = None
        self._exported = exported
        self._make_inputs = make_inputs
        self._tolerance = tolerance
        self._own_precision = precision.precision_of(exported.model)
        self._is_choosing = tolerance is None and noise.has_choices(exported.model)
        # On the graph from before any pass, so that no pass can make its own excuse.
        ties = NearTies(lambda: exported.model, exported.signature, exported.profiles)
        self.judge = functools.partial(judge, ties=ties)
        self._has_example = NO_EXAMPLE not in exported.notes
        if make_inputs is not None and not self._has_example:
            exported.example = self.inputs_at(points.example_point(exported))
            exported.notes.remove(NO_EXAMPLE)
            self._has_example = True
        self._steps = steps.step_error(exported) if tolerance is None else None

    def tolerance(self, graph_precision: str) -> Tolerance:
        """The reference is no more exact than the model's own types."""
        coarsest = max(graph_precision, self._own_precision, key=list(metrics.TOLERANCES).index)
        return self._tolerance or self._with_ties(metrics.TOLERANCES[coarsest])

    def _with_ties(self, default: Tolerance) -> Tolerance:
        """A score may be off by as much as an output may be as a whole."""
        default = steps.allowing(self._steps, default)
        reach = default.overall or default.rtol / 10
        return replace(default, ties=reach) if self._is_choosing else default

    def check_graph(
        self,
        fixed: Model,
        signature: Signature,
        target: Target,
        passes: Sequence[Pass],
        report: Report,
    ) -> None:
        """Also gathers the cases, which the later checks use again."""
        exported = self._exported
        is_exact = self._own_precision == "fp32" and self._tolerance is None
        tolerance = self._with_ties(metrics.GRAPH_TOLERANCE) if is_exact else self.tolerance("fp32")
        self.cases = self._new_cases()
        with running(fixed, signature, exported.profiles) as run:
            results = [attempt(run, case) for case in self.cases]
            in_a_row = self._in_a_row(run)
        for case, result in zip(self.cases, results, strict=True):
            self._ask_reference(case, isinstance(result, RunError) and not lacks_kernel(result))
        report.random_inputs = not self._has_example
        report.rejected = [case.sizes for case in self.cases if case.rejection]
        if report.rejected:
            report.notes.append(_REJECTED)
        if self._is_choosing:
            report.notes.append(_NEAR_TIES)
        if self._steps:
            report.notes.append(steps.note(self._steps))
        set_typical_magnitudes(self.cases)
        found = dict(zip(map(id, self.cases), results, strict=True))
        failure = self._record(lambda c: self.judge("graph", c, found[id(c)], tolerance), report)
        if failure is None:
            self._check_row("graph", in_a_row, tolerance, report)
            return
        case, outcome = failure
        if advice := conditioning.advice(exported, case, outcome, tolerance):
            places = blame.places_of(outcome, fixed)
            raise self._error("export", "The exported graph differs", outcome, advice, places)

        def is_right(model: Model) -> bool:
            with running(model, exported.signature, exported.profiles) as run:
                return (
                    self.judge("graph", case, attempt(run, case), tolerance).check.status != FAILED
                )

        if culprit := blame.first_wrong_pass(exported.model, target, passes, is_right):
            name, places = culprit
            advice = f'That is a fault of the pass. Options(skip_passes=["{name}"]) leaves it out.'
            what = f"The pass {name} made the graph differ"
            raise self._error(f"pass {name}", what, outcome, advice, places)
        places = blame.places_of(outcome, fixed, exported.sides)
        advice = "The fault is in the export, before any pass."
        raise self._error("export", "The exported graph differs", outcome, advice, places)

    def gather_valid_cases(self) -> None:
        """In place of `check_graph`, for inputs that are known to suit the model."""
        self.cases = self._new_cases()
        for case in self.cases:
            self._ask_reference(case, False)
        set_typical_magnitudes(self.cases)

    def _new_cases(self) -> list[Case]:
        return [Case(at, self.inputs_at(at)) for at in points.points(self._exported, self._sizes)]

    def share_used(
        self, model: Model, signature: Signature, case: Case, tolerance: Tolerance
    ) -> float:
        """How much of the tolerance a graph with rounded values uses on one case."""
        with running(model, signature, self._exported.profiles) as run:
            share = self.judge("precision", case, attempt(run, case), tolerance).check.share
        return float("inf") if share is None else share

    def check_precision(
        self, model: Model, signature: Signature, tolerance: Tolerance, report: Report
    ) -> None:
        with running(model, signature, self._exported.profiles) as run:
            failure = self._record(
                lambda case: self.judge("precision", case, attempt(run, case), tolerance), report
            )
        if failure:
            what = f"At precision {report.precision} the graph differs"
            advice = "Choose a wider precision, or accept the error with Options(tolerance=...)."
            raise self._error(
                "precision", what, failure[1], advice, blame.places_of(failure[1], model)
            )

    def check_engine(
        self,
        engine: Engine,
        model: Model,
        tolerance: Tolerance,
        *,
        was_converted: bool,
    ) -> None:
        report = engine.report
        if engine.on_gpu.gpu is None:
            report.checks += [Check("engine", c.sizes, NOT_RUN, note=_NO_GPU) for c in self.cases]
            return
        report.gpu = engine.on_gpu.gpu.name
        failure = self._record(lambda case: self._run_engine(engine, case, tolerance), report)
        if failure is None:
            self._check_row("engine", self._in_a_row(engine.run), tolerance, report)
            return
        if was_converted:
            self.check_precision(model, engine.signature, tolerance, report)
        advice = (
            "The ONNX graph is right, so TensorRT computes it otherwise. "
            "Options(tolerance=...) accepts a small error."
        )
        places = blame.places_of(failure[1], model)
        raise self._error("engine", "The TensorRT engine differs", failure[1], advice, places)

    def _run_engine(self, engine: Engine, case: Case, tolerance: Tolerance) -> Outcome:
        if case.rejection:  # Invalid indices could end the process's use of the GPU.
            return self.judge("engine", case, [], tolerance)
        # Compiling for a shape takes seconds, so replay is checked at the sizes that will repeat.
        will_repeat = any(case.sizes == profile.opt for profile in engine.profiles)
        calls = range(_CALLS_TO_REPLAY if will_repeat else 1)
        runs = [self.judge("engine", case, attempt(engine.run, case), tolerance) for _ in calls]
        engine.on_gpu.forget_shapes()
        return max(runs, key=lambda run: (run.check.status == FAILED, run.check.share or 0.0))

    def _in_a_row(self, run: Run) -> list[streams.Answered]:
        points = [case.sizes for case in self.cases if not case.rejection]
        if self._exported.stream is None or not points:
            return []
        return streams.calls_in_a_row(self._exported, run, points, self.inputs_at)

    def _check_row(
        self, stage: str, calls: Sequence[streams.Answered], tolerance: Tolerance, report: Report
    ) -> None:
        outcomes = [self.judge(stage, case, outputs, tolerance) for case, outputs in calls]
        for number, outcome in enumerate(outcomes):
            if outcome.check.status == FAILED:
                report.checks.append(outcome.check)
                self.failed = calls[number][0]
                what = f"At call {number + 1} in a row the {stage} differs"
                advice = "Choose a wider precision, or pass the state in as an argument."
                raise self._error(
                    "export" if stage == "graph" else stage, what, outcome, advice, ()
                )
        if checks := [outcome.check for outcome in outcomes]:
            worst = max(checks, key=lambda check: check.share or 0.0)
            report.checks.append(replace(worst, note=f"The worst of {len(checks)} calls in a row."))

    def case_at(self, sizes: shapes.Sizes, run: Run) -> Case:
        """One of `cases`, or one more. `run` shows whether its inputs may be invalid."""
        if known := next((case for case in self.cases if case.sizes == sizes), None):
            return known
        case = Case(sizes, self.inputs_at(sizes))
        self._ask_reference(case, isinstance(attempt(run, case), RunError))
        set_typical_magnitudes([*map(replace, self.cases), case])
        return case

    def inputs_at(self, sizes: shapes.Sizes) -> list[np.ndarray]:
        exported = self._exported
        is_example = self._has_example and sizes == points.example_point(exported)
        if self._make_inputs is None or is_example:
            return inputs.resized(exported.signature, exported.example, sizes)
        return inputs.made(self._make_inputs, exported.signature, exported.example, sizes)

    def _ask_reference(self, case: Case, may_be_invalid: bool) -> None:
        exported = self._exported
        try:
            outputs = exported.reference(case.inputs, may_be_invalid=may_be_invalid)
        except Exception as error:
            case.rejection = (
                f"{exported.reference_name} rejects these inputs: {summary(error, 120)}"
            )
        else:
            names = (spec.name for spec in exported.signature.outputs)
            case.expected = dict(zip(names, outputs, strict=True))

    def _record(
        self, outcome_of: Callable[[Case], Outcome], report: Report
    ) -> tuple[Case, Outcome] | None:
        """Stops at the smallest failure, which is the quickest to look into."""
        checks = {}
        for case in sorted(self.cases, key=lambda case: sum(a.size for a in case.inputs)):
            outcome = outcome_of(case)
            if lacks_kernel(outcome.error):
                outcome = replace(outcome, check=replace(outcome.check, status=NOT_RUN))
            if outcome.check.status == FAILED:
                report.checks.append(outcome.check)
                self.failed = case
                return case, outcome
            checks[id(case)] = outcome.check
        report.checks += [checks[id(case)] for case in self.cases]
        return None

    def _error(
        self, stage: str, what: str, outcome: Outcome, advice: str, places: Sequence[Place]
    ) -> VerificationError:
        check = outcome.check
        where = f"from {self._exported.reference_name} at {shapes.describe(check.sizes)}"
        error = VerificationError(f"{what} {where}. {check.note}", advice, places)
        error.stage = stage
        error.inputs = self.failed.inputs if self.failed else None
        error.__cause__ = outcome.error
        return error
