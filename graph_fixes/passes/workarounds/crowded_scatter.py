"""Adds spare rows to a ScatterND that has more updates than places.

    seen[:, rows[:, None], columns] = 1       # the indices repeat

    before: ScatterND
    after:  Pad, ScatterND, Slice

TensorRT-RTX starts as many threads as the result has elements, and drops the updates that are left
over. Where there are enough places no row is added, and on a pinned profile nothing remains.
"""

from __future__ import annotations

import math

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule

_ROOMY = "scatter_room"


@rule("ScatterND", fault=Fault.DROPPED_UPDATES)
def crowded_scatter(node: gs.Node, edit: Rewriter) -> Replacement:
    data, indices, updates = node.inputs
    if query.has_tag(data, _ROOMY) or not _may_be_crowded(data, indices):
        return None
    rank, depth = len(data.shape), indices.shape[-1]
    rows, entries = edit.size(data, 0), edit.volume(indices, 0, -1)
    in_a_row = edit.op("Max", edit.volume(data, 1, depth), 1)
    needed = edit.op("Div", edit.op("Sub", edit.op("Add", entries, in_a_row), 1), in_a_row)
    spare = edit.op("Max", edit.op("Sub", needed, rows), 0)
    pads = edit.vector(*[0] * rank, spare, *[0] * (rank - 1))
    roomy = edit.tagged(edit.op("Pad", data, pads), _ROOMY)
    # A negative index counts from the real end.
    wrapped = edit.wrapped(indices, edit.shape(data, 0, depth))
    result = edit.op("ScatterND", roomy, wrapped, updates, **node.attrs)
    return edit.reshape(edit.slice(result, 0, 0, rows), edit.shape(data))


def _may_be_crowded(data: gs.Tensor, indices: gs.Tensor) -> bool:
    if data.shape is None or not indices.shape or not isinstance(depth := indices.shape[-1], int):
        return False
    places, entries = list(data.shape[:depth]), []
    for dim in indices.shape[:-1]:
        if dim is not None and dim in places:
            places.remove(dim)
        else:
            entries.append(dim)
    numbers = [[dim for dim in dims if isinstance(dim, int)] for dims in (entries, places)]
    return len(numbers[0]) < len(entries) or math.prod(numbers[0]) > math.prod(numbers[1])
