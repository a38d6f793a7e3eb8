"""How far a quantized model's outputs move when a few of its roundings go the other way.

Two right computations differ in their last bits. Now and then a quantizer makes a whole step of
that, and the layers after it spread the step. So no runtime can equal another on such a model.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

import graph_fixes
from bridge.errors import RunError
from bridge.export import Exported
from bridge.options import Tolerance
from bridge.verify import metrics
from bridge.verify.graph_runner import running
from graph_fixes import Model, Target, query
from graph_fixes.build import Builder
from graph_fixes.passes.lower.quantized_operators import quantized_operators

# Of a step. It tips one rounding in so many, which even a small example shows.
_NUDGE = 1 / 16
# Other inputs, and more of them, move further than the example.
_MARGIN = 2
_WIDEST = metrics.TOLERANCES["bf16"]
_QUANTIZERS = ("DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul", "QuantizeLinear")
_AFTER_ROUNDING = ("Add", "Cast", "Clip", "Identity", "Max", "Min", "Mul", "Sub")


def step_error(exported: Exported) -> Tolerance | None:
    """What tipped roundings account for; None for a model that quantizes no activation."""
    if not any(node.op in _QUANTIZERS for node in exported.model.graph.nodes):
        return None
    model = graph_fixes.clone(exported.model)
    graph_fixes.run_passes(model, Target(), [quantized_operators])
    if not _of_activations(model):
        return None
    runs = []
    for by in (0, _NUDGE, -_NUDGE):
        try:
            with running(_nudged(model, by), exported.signature, exported.profiles) as run:
                runs.append(run(exported.example))
        except RunError:
            return None
    worst = overall = 0.0
    for plain, *others in zip(*runs, strict=True):
        typical = metrics.typical_magnitude(plain)
        for other in (other for other in others if typical and other.shape == plain.shape):
            scale = np.maximum(metrics.distance(plain, np.zeros_like(plain)), typical)
            errors = np.nan_to_num(metrics.distance(other, plain) / scale)
            worst = max(worst, float(errors.max()))
            overall = max(overall, float(np.sqrt(np.mean(np.square(errors)))))
    return Tolerance(
        rtol=min(_MARGIN * worst, _WIDEST.rtol),
        overall=min(_MARGIN * overall, _WIDEST.overall or 0) or None,
    )


def allowing(steps: Tolerance | None, tolerance: Tolerance) -> Tolerance:
    if steps is None or steps.rtol <= tolerance.rtol:
        return tolerance
    overall = max(steps.overall or 0, tolerance.overall or 0) or None
    return replace(tolerance, rtol=steps.rtol, overall=overall)


def note(steps: Tolerance) -> str:
    return (
        "The model quantizes activations, and the last bit of a value may tip its rounding by a "
        f"whole step. From what that does to the example, a result may be off by {steps.rtol:.1%} "
        f"in one element and {steps.overall or 0:.1%} as a whole."
    )


def _of_activations(model: Model) -> list[gs.Node]:
    varying, found = {tensor.name for tensor in model.graph.inputs}, []
    for node in model.graph.nodes:
        if any(tensor.name in varying for tensor in (*node.inputs, *query.captured(node))):
            varying.update(tensor.name for tensor in node.outputs if not tensor.is_empty())
            found += [node] * (node.op == "QuantizeLinear")
    return found


def _nudged(model: Model, by: float) -> Model:
    model = graph_fixes.clone(model)
    moves = {}
    for node in _of_activations(model):
        # PyTorch's fake quantization has rounded already, in units of a step.
        source = node.inputs[0]
        while earlier := query.producer(source, *_AFTER_ROUNDING):
            source = earlier.inputs[0]
        rounding = query.producer(source, "Round")
        moves[(rounding or node).name] = node.inputs[1] if rounding is None else None
    edit = Builder(model, None)
    for node in model.graph.nodes:
        if node.name in moves:
            step = moves[node.name]
            move = (
                by if step is None else edit.op("Mul", edit.op("ReduceMin", step, keepdims=0), by)
            )
            node.inputs[0] = edit.op("Add", node.inputs[0], move)
        edit.nodes.append(node)
    model.graph.nodes = edit.nodes
    return model
