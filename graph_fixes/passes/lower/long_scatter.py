"""Scatters more entries along an axis than the axis has, by their flat places.

    seen = torch.zeros(batch, 4).scatter(1, labels, 1.0)       # labels is [batch, 100]

    before: ScatterElements whose indices may be longer on its axis than its data
    after:  ScatterND into the flattened data

ONNX allows it, as indices may repeat. TensorRT-RTX fails to build it.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import bounds, query
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("ScatterElements")
def long_scatter(node: gs.Node, edit: Rewriter) -> Replacement:
    data, indices, updates = node.inputs
    if node.attrs.get("reduction", "none") != "none" or not all(t.shape for t in node.inputs):
        return None
    rank = len(data.shape)
    axis = node.attrs.get("axis", 0) % rank
    if any(query.same_dim(tensor.shape[axis], data.shape[axis]) for tensor in (indices, updates)):
        return None
    shortest = (edit.target.bounds(data.shape[axis]) or (1,))[0]
    if (bounds.longest(indices, axis, edit.target) or shortest + 1) <= max(shortest, 1):
        return None
    places = edit.op(
        "Mul", edit.wrapped(indices, edit.size(data, axis)), edit.volume(data, axis + 1)
    )
    for other in (other for other in range(rank) if other != axis):
        own = edit.positions(edit.size(indices, other), other, rank)
        places = edit.op("Add", places, edit.op("Mul", own, edit.volume(data, other + 1)))
    if not query.same_shape(indices.shape, updates.shape):
        updates = edit.op("Slice", updates, [0] * rank, edit.shape(indices), list(range(rank)))
    count, flat = edit.volume(indices), edit.reshape(data, edit.volume(data))
    result = edit.op(
        "ScatterND", flat, edit.reshape(places, count, 1), edit.reshape(updates, count)
    )
    return edit.reshape(result, edit.shape(data))
