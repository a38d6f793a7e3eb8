"""Turns picks from a sequence of tensors into slices.

    q, k, v = x.split(64, dim=-1)

    before: SplitToSequence, then SequenceAt for each part
    after:  one Slice for each part

TensorRT has no sequence type.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("SequenceAt", "ConcatFromSequence")
def sequences(node: gs.Node, edit: Rewriter) -> Replacement:
    maker = query.producer(node.inputs[0], "SequenceConstruct", "SplitToSequence")
    if maker is None:
        return None
    if node.op == "ConcatFromSequence":
        if maker.op != "SequenceConstruct":
            return None
        axis, parts = node.attrs["axis"], list(maker.inputs)
        if node.attrs.get("new_axis"):
            parts = [edit.unsqueeze(part, axis) for part in parts]
        return edit.op("Concat", *parts, axis=axis)
    position = query.integers(node.inputs[1])
    if position is None:
        return edit.decline("the position in the list is computed at run time")
    if maker.op == "SequenceConstruct":
        return maker.inputs[position[0]]
    return _part(maker, position[0], edit)


def _part(split: gs.Node, position: int, edit: Rewriter) -> Replacement:
    whole, axis = split.inputs[0], split.attrs.get("axis", 0)
    lengths = query.operand(split, 1)
    if lengths is None:
        index = [position] if split.attrs.get("keepdims", 1) else position
        return edit.op("Gather", whole, index, axis=axis)
    lengths = edit.cast(lengths, np.int64)
    if query.rank(lengths) == 0 and position >= 0:
        step = edit.unsqueeze(lengths, 0)
        start = edit.op("Mul", step, position)
        return edit.slice(whole, axis, start, edit.op("Add", start, step))
    if query.rank(lengths) != 1 or not query.is_static(lengths.shape):
        return None
    # Plain additions, since TensorRT cannot compute a shape with CumSum.
    start = end = edit.vector(0)
    for index in range(position % lengths.shape[0] + 1):
        start, end = end, edit.op("Add", end, edit.op("Gather", lengths, [index]))
    return edit.slice(whole, axis, start, end)
