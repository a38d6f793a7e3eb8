"""Checks on onnxruntime what the engine's own passes made of the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from bridge import shapes
from bridge.builder.engine_graph import EngineGraph
from bridge.errors import VerificationError
from bridge.options import Tolerance
from bridge.report import FAILED
from bridge.runtime import Engine
from bridge.signature import Signature
from bridge.verify import blame
from bridge.verify.cases import Case, Outcome, attempt
from bridge.verify.graph_runner import lacks_kernel, running
from bridge.verify.verifier import Verifier
from graph_fixes import Model

_Judge = Callable[..., Outcome]
# These passes do the same at every size, and the largest sizes take most of the time.
_SMALLEST_CASES = 3


def check_engine_graphs(
    graphs: Sequence[EngineGraph], verifier: Verifier, engine: Engine, tolerance: Tolerance
) -> None:
    """Raises a VerificationError that names the pass, if one of them made the graph wrong."""
    valid = [case for case in verifier.cases if not case.rejection]
    valid.sort(key=lambda case: (case is not verifier.failed, sum(a.size for a in case.inputs)))
    for graph in (graph for graph in graphs if graph.records):
        cases = [case for case in valid if any(p.holds(case.sizes) for p in graph.profiles)]
        _check(graph, cases[:_SMALLEST_CASES], engine, partial(verifier.judge, tolerance=tolerance))


def _check(graph: EngineGraph, cases: Sequence[Case], engine: Engine, judge: _Judge) -> None:
    def failure(model: Model, cases: Sequence[Case]) -> tuple[Case, Outcome] | None:
        return _first_failure(model, engine.signature, graph, cases, judge)

    if not cases or (failed := failure(graph.model, cases)) is None:
        return
    case, outcome = failed
    culprit = blame.first_wrong_pass(
        graph.source, graph.target, graph.passes, lambda model: not failure(model, [case])
    )
    if culprit:
        name, places = culprit
        where = f"from {engine.report.reference} at {shapes.describe(case.sizes)}"
        error = VerificationError(
            f"The pass {name} made the graph differ {where}. {outcome.check.note}",
            f'That is a fault of the pass. Options(skip_passes=["{name}"]) leaves it out.',
            places,
        )
        error.stage, error.inputs = f"pass {name}", case.inputs
        raise error from outcome.error


def _first_failure(
    model: Model,
    signature: Signature,
    graph: EngineGraph,
    cases: Sequence[Case],
    judge: _Judge,
) -> tuple[Case, Outcome] | None:
    with running(model, signature, graph.profiles) as run:
        for case in cases:
            outcome = judge("graph", case, attempt(run, case))
            if outcome.check.status == FAILED and not lacks_kernel(outcome.error):
                return case, outcome
    return None
