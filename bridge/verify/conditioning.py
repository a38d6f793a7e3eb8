"""Tells a model that magnifies the last bit of its values from a graph that is wrong."""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

import graph_fixes
from bridge.errors import RunError
from bridge.export import Exported
from bridge.options import Tolerance
from bridge.verify import metrics
from bridge.verify.cases import Case, Outcome, attempt
from bridge.verify.graph_runner import running
from graph_fixes import Model

# Another order of sums moves a result by several times what its weights' last bits do.
_REACH = 10


def advice(exported: Exported, case: Case, failure: Outcome, tolerance: Tolerance) -> str:
    """Empty unless rounding alone accounts for a failure of that size."""
    if failure.output is None or failure.check.share is None:
        return ""
    results = []
    for model in (exported.model, _nudged(exported.model)):
        with running(model, exported.signature, exported.profiles) as run:
            if isinstance(outputs := attempt(run, case), RunError):
                return ""
        results.append(dict(zip(case.expected, outputs, strict=True))[failure.output])
    moved = metrics.difference(results[0], results[1], tolerance, case.typical[failure.output])
    if not failure.check.share <= _REACH * moved.share < math.inf:
        return ""
    return (
        f"The model magnifies rounding: the last bit of its weights moves this output by "
        f"{moved.error:.2g}. Deep untrained models may do so. Convert trained weights, or accept "
        "the error with Options(tolerance=...)."
    )


def _nudged(source: Model) -> Model:
    model, random = graph_fixes.clone(source), np.random.default_rng(0)
    for tensor in model.graph.tensors().values():
        if isinstance(tensor, gs.Constant) and tensor.dtype == np.float32 and len(tensor.shape) > 1:
            is_moved = random.integers(2, size=tensor.shape, dtype=bool)
            tensor.values = np.where(is_moved, np.nextafter(tensor.values, 0), tensor.values)
    return model
