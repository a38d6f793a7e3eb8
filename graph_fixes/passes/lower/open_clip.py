"""Spells a Clip with Max and Min, unless it is a plain activation.

    y = x.clamp(min=0);  y = x.clamp(low, high)

    before: Clip with a bound that is missing, computed, or above the other
    after:  Max with the lower bound, then Min with the upper

ONNX's Clip turns infinity into the largest finite value where a bound is missing, and some releases
of TensorRT let the lower bound win where they cross. Between two fixed bounds it stays, and fuses
with a convolution.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("Clip")
def open_clip(node: gs.Node, edit: Rewriter) -> Replacement:
    result, bounds = node.inputs[0], [query.operand(node, index) for index in (1, 2)]
    low, high = map(query.scalar, bounds)
    if low is not None and high is not None and low <= high:
        return None
    for op, bound in zip(("Max", "Min"), bounds, strict=True):
        if bound is not None:
            result = edit.op(op, result, bound)
    return result
