"""Spells Unique and Compress with a sort and NonZero, which `bounded_sizes` then pads.

    values, inverse = torch.unique(cells, return_inverse=True)

    before: Unique
    after:  TopK, a comparison of each entry with the one before it, NonZero, Gather

TensorRT has neither operator.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule

# Rows are sorted once for each of their entries.
_WIDEST_ROW = 32


@rule("Compress", "Unique")
def selections(node: gs.Node, edit: Rewriter) -> Replacement:
    data, axis = node.inputs[0], node.attrs.get("axis")
    if data.shape is None or data.dtype is None:
        return None
    if axis is None:
        data, axis = edit.reshape(data, edit.volume(data)), 0
    if node.op == "Compress":
        return edit.op("Gather", data, _where(node.inputs[1], edit), axis=axis)
    return _unique(data, axis % len(data.shape), node.attrs.get("sorted", 1), edit)


def _where(mask: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    return edit.squeeze(edit.op("NonZero", mask), 0)


def _ascending(keys: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    return edit.ops("TopK", 2, keys, edit.size(keys, 0), axis=0, largest=0)[1]


def _unique(data: gs.Tensor, axis: int, is_sorted: int, edit: Rewriter) -> Replacement:
    others = [other for other in range(len(data.shape)) if other != axis]
    tail = [data.shape[other] for other in others]
    if not query.is_static(tail) or math.prod(tail) > _WIDEST_ROW:
        return edit.decline(f"its rows are not of a fixed width of at most {_WIDEST_ROW}")
    count = edit.size(data, axis)
    rows = edit.reshape(edit.transpose(data, [axis, *others]), count, math.prod(tail))
    order = own = edit.arange(count)
    # Stable sorts, from the last column to the first.
    for column in reversed(range(math.prod(tail))):
        keys = edit.op("Gather", edit.op("Gather", rows, column, axis=1), order)
        order = edit.op("Gather", order, _ascending(keys, edit))
    rows = edit.op("Gather", rows, order)
    previous = edit.op("Gather", rows, edit.op("Max", edit.op("Sub", own, 1), 0))
    differs = edit.cast(edit.op("Not", edit.op("Equal", rows, previous)), np.int64)
    is_first = edit.op("Max", edit.reduce("ReduceMax", differs, [1]), edit.op("Sub", 1, own))
    starts = _where(is_first, edit)
    groups = edit.op("Sub", edit.op("CumSum", is_first, 0), 1)
    inverse = edit.op("ScatterElements", groups, order, groups)
    firsts = edit.op("Gather", order, starts)
    numbers = edit.arange(edit.size(starts, 0))
    ends = edit.op("Gather", edit.op("Concat", starts, count, axis=0), edit.op("Add", numbers, 1))
    counts = edit.op("Sub", ends, starts)
    if not is_sorted:
        seen = _ascending(firsts, edit)
        firsts, counts = edit.op("Gather", firsts, seen), edit.op("Gather", counts, seen)
        inverse = edit.op("Gather", edit.op("ScatterElements", numbers, seen, numbers), inverse)
    return [edit.op("Gather", data, firsts, axis=axis), firsts, inverse, counts]
