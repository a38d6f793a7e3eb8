"""Lists the widths of a Pad one by one, where torch's older exporter shuffles them as a matrix.

    y = F.pad(x, (0, x.size(2) - 1))

    before: Concat, Reshape, Slice, Transpose and Reshape of the widths
    after:  one Concat

Only then is it known which axes keep their size. Padded for a bucket, each would get room to grow.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.evaluate import evaluate_node
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.sizes import sizes


@rule("Pad")
def pad_widths(node: gs.Node, edit: Rewriter) -> Replacement:
    source, moves = node.inputs[1], list[gs.Node]()
    while move := query.producer(source, "Reshape", "Slice", "Transpose"):
        source, moves = move.inputs[0], [move, *moves]
    if not any(move.op == "Transpose" for move in moves) or (widths := sizes(source)) is None:
        return None
    places = np.arange(len(widths)).reshape(source.shape)
    for move in moves:
        settings = query.operands(move)[1:]
        if not all(isinstance(tensor, gs.Constant) for tensor in settings):
            return None
        given = {move.inputs[0].name: places, **{t.name: t.values for t in settings}}
        if (moved := evaluate_node(move, given, edit.model.opset)) is None:
            return None
        places = moved[0]
    listed = edit.vector(*(widths[place] for place in places))
    return edit.copy(node, [node.inputs[0], listed, *node.inputs[2:]])
