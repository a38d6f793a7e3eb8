"""Counts a reduction's axes from the front where its tensor may be empty.

    total = x[:, prefix:].sum(-1)

    before: ReduceSum(x, [-1]);  ArgMax(x, axis=-2)
    after:  ReduceSum(x, [1]);  ArgMax(x, axis=0)

onnxruntime 1.30 ignores a negative axis of an empty tensor, and returns another shape.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("ArgMax", "ArgMin", *query.REDUCTIONS)
def empty_reductions(node: gs.Node, edit: Rewriter) -> Replacement:
    source = node.inputs[0]
    named = node.attrs.get("axes") or query.integers(query.operand(node, 1))
    axes = named or [node.attrs.get("axis", 0)]
    if not source.shape or min(axes) >= 0:
        return None
    if all(span and span[0] > 0 for span in map(edit.target.bounds, source.shape)):
        return None
    if named:
        return edit.reduce(node.op, source, axes, keepdims=bool(node.attrs.get("keepdims", 1)))
    return edit.op(node.op, source, **(node.attrs | {"axis": axes[0] % len(source.shape)}))
