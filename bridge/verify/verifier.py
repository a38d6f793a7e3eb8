"""The checks of one conversion: the fixed graph, its half-precision form, and the engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from bridge import metrics, precision, shapes
from bridge.errors import Place, RunError, VerificationError, summary
from bridge.export import Exported
from bridge.options import Tolerance
from bridge.report import FAILED, NOT_RUN, Check, Report
from bridge.runtime import Engine
from bridge.signature import Signature
from bridge.verify import blame, inputs, points
from bridge.verify.cases import Case, Outcome, attempt, judge, set_typical_magnitudes
from bridge.verify.graph_runner import lacks_kernel, running
from graph_fixes import Model, Pass, Target

_NO_GPU = "this machine has no GPU"


class Verifier:
    """Writes each check into the report, and raises VerificationError at the first stage that fails."""

    def __init__(
        self,
        exported: Exported,
        make_inputs: inputs.MakeInputs | None,
        tolerance: Tolerance | None,
        report: Report,
    ) -> None:
        self.cases: list[Case] = []
        self._exported = exported
        self._make_inputs = make_inputs
        self._tolerance = tolerance
        self._report = report
        self._own_precision = precision.precision_of(exported.model)

    def tolerance(self, graph_precision: str) -> Tolerance:
        """The reference is no more exact than the model's own types."""
        coarsest = max(graph_precision, self._own_precision, key=list(metrics.TOLERANCES).index)
        return self._tolerance or metrics.TOLERANCES[coarsest]

    def check_graph(
        self, fixed: Model, signature: Signature, target: Target, passes: Sequence[Pass]
    ) -> None:
        """Also gathers the cases, which the later checks use again."""
        exported = self._exported
        is_exact = self._own_precision == "fp32" and self._tolerance is None
        tolerance = metrics.GRAPH_TOLERANCE if is_exact else self.tolerance("fp32")
        self.cases = [Case(sizes, self._inputs(sizes)) for sizes in points.points(exported)]
        with running(fixed, signature, exported.profiles) as run:
            results = [attempt(run, case) for case in self.cases]
        for case, result in zip(self.cases, results, strict=True):
            self._ask_reference(
                case, may_be_invalid=isinstance(result, RunError) and not lacks_kernel(result)
            )
        set_typical_magnitudes(self.cases)
        outcomes = [
            judge("graph", case, result, tolerance)
            for case, result in zip(self.cases, results, strict=True)
        ]
        if (failure := self._record(outcomes)) is None:
            return
        case, outcome = failure

        def is_right(model: Model) -> bool:
            with running(model, exported.signature, exported.profiles) as run:
                return judge("graph", case, attempt(run, case), tolerance).check.status != FAILED

        if culprit := blame.first_wrong_pass(exported.model, target, passes, is_right):
            name, places = culprit
            advice = f'That is a fault of the pass. Options(skip_passes=["{name}"]) leaves it out.'
            raise self._error(
                f"pass {name}", f"The pass {name} made the graph differ", outcome, advice, places
            )
        places = blame.places_of(outcome, fixed, exported.assumptions)
        advice = "The fault is in the export, before any pass. Randomness and branches on sizes cannot be exported."
        raise self._error("export", "The exported graph differs", outcome, advice, places)

    def check_precision(self, model: Model, signature: Signature) -> None:
        name = precision.precision_of(model)
        with running(model, signature, self._exported.profiles) as run:
            outcomes = [
                judge("precision", case, attempt(run, case), self.tolerance(name))
                for case in self.cases
            ]
        if failure := self._record(outcomes):
            advice = "Choose a wider precision, or accept the error with Options(tolerance=...)."
            places = blame.places_of(failure[1], model)
            raise self._error(
                "precision", f"At precision {name} the graph differs", failure[1], advice, places
            )

    def check_engine(self, engine: Engine, model: Model, *, was_converted: bool) -> None:
        if engine.backend.gpu is None:
            self._report.checks += [
                Check("engine", case.sizes, NOT_RUN, note=_NO_GPU) for case in self.cases
            ]
            return
        self._report.gpu = engine.backend.gpu.name
        tolerance = self.tolerance(precision.precision_of(model))
        outcomes = []
        for case in self.cases:
            # A repeated shape runs other kernels, and from its third call on as a CUDA graph.
            runs = [
                judge("engine", case, attempt(engine.run, case), tolerance)
                for _ in range(1 if case.rejection else 3)
            ]
            outcomes.append(
                max(runs, key=lambda o: (o.check.status == FAILED, o.check.share or 0.0))
            )
        if (failure := self._record(outcomes)) is None:
            return
        if was_converted and not self._report.passed("precision"):
            self.check_precision(model, engine.signature)
        advice = "The ONNX graph is right, so TensorRT computes it otherwise. Options(tolerance=...) accepts a small error."
        raise self._error(
            "engine",
            "The TensorRT engine differs",
            failure[1],
            advice,
            blame.places_of(failure[1], model),
        )

    def _inputs(self, sizes: shapes.Sizes) -> list:
        exported = self._exported
        if self._make_inputs is None or sizes == points.example_point(exported):
            return inputs.resized(exported.signature, exported.example, sizes)
        return inputs.made(self._make_inputs, exported.signature, exported.example, sizes)

    def _ask_reference(self, case: Case, *, may_be_invalid: bool) -> None:
        exported = self._exported
        try:
            outputs = exported.reference(case.inputs, may_be_invalid=may_be_invalid)
        except Exception as error:
            case.rejection = (
                f"{exported.reference_name} rejects these inputs: {summary(error, 120)}"
            )
            advice = "Some checks did not run, since the reference rejected their inputs. make_inputs can supply valid ones."
            if advice not in self._report.notes:
                self._report.notes.append(advice)
        else:
            case.expected = dict(
                zip((spec.name for spec in exported.signature.outputs), outputs, strict=True)
            )

    def _record(self, outcomes: Sequence[Outcome]) -> tuple[Case, Outcome] | None:
        """Returns the first failure."""
        outcomes = [
            replace(o, check=replace(o.check, status=NOT_RUN)) if lacks_kernel(o.error) else o
            for o in outcomes
        ]
        self._report.checks += [outcome.check for outcome in outcomes]
        pairs = zip(self.cases, outcomes, strict=True)
        return next(
            ((case, outcome) for case, outcome in pairs if outcome.check.status == FAILED), None
        )

    def _error(
        self, stage: str, what: str, outcome: Outcome, advice: str, places: Sequence[Place]
    ) -> VerificationError:
        check = outcome.check
        cause = f"{what} from {self._exported.reference_name} at {shapes.describe(check.sizes)}. {check.note}"
        error = VerificationError(cause, advice, places)
        error.stage = stage
        error.__cause__ = outcome.error
        return error
