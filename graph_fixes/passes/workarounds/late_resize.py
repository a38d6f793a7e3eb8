"""Resizes with gathers after a loop.

    y = F.interpolate(self.lstm(x)[0].mT, scale_factor=2)       # x: [batch, seq, 80]

    before: LSTM, Resize
    after:  LSTM, and for each axis that changes a Gather, or a weighted sum of two

With dynamic shapes TensorRT-RTX's builder fails there: "insert_point is not in bb".
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query, resize_places
from graph_fixes.passes.lower.nearest_resize import nearest_by_gathers
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule(fault=Fault.LATE_RESIZE)
def late_resize(node: gs.Node, edit: Rewriter) -> Replacement:
    # The memory has the tensors that come after a loop. A detector's suppression does no harm.
    is_late = any(tensor.name in edit.memory for tensor in node.inputs)
    if is_late or (node.op in query.LOOPS and not query.is_suppression(node)):
        edit.memory |= {tensor.name: True for tensor in node.outputs if not tensor.is_empty()}
    if not is_late or node.op != "Resize" or node.attrs.get("antialias"):
        return None
    if query.is_static(node.inputs[0].shape) and query.is_static(node.outputs[0].shape):
        return None
    spell = {"nearest": nearest_by_gathers, "linear": _blended}.get(
        node.attrs.get("mode", "nearest")
    )
    return spell and spell(node, edit)


def _blended(node: gs.Node, edit: Rewriter) -> gs.Tensor | None:
    result = source = node.inputs[0]
    fractions = resize_places.by_axis(node, edit)
    if fractions is None or source.dtype not in query.FLOAT_TYPES:
        return None
    for axis, fraction in fractions.items():
        last, terms = edit.op("Sub", edit.size(source, axis), 1), []
        later = range(1, len(source.shape) - axis % len(source.shape))
        for places, weights in resize_places.neighbours(*fraction, edit):
            taken = edit.op("Gather", result, edit.op("Min", places, last), axis=axis)
            weights = edit.cast(edit.unsqueeze(weights, *later), source.dtype)
            terms.append(edit.op("Mul", taken, weights))
        result = edit.op("Add", *terms)
    return result
