"""Sorts NaN as the largest value, as PyTorch does.

    values, order = torch.sort(x)       # x holds NaN

    before: TopK(x)
    after:  TopK on keys in which NaN is infinity, and infinity the largest finite value; then
            GatherElements for the values

ONNX leaves the place of NaN open, and each runtime puts it elsewhere.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.passes.lower.keep_nan import has_nan_replaced, nan_as_extreme
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("TopK")
def sort_nan(node: gs.Node, edit: Rewriter) -> Replacement:
    data, k = node.inputs
    if data.dtype is None or data.dtype not in query.FLOAT_TYPES or _holds_no_nan(data):
        return None
    keys = nan_as_extreme(data, edit, largest=True)
    _, order = edit.ops("TopK", 2, keys, k, **node.attrs)
    return [edit.op("GatherElements", data, order, axis=node.attrs.get("axis", -1)), order]


def _holds_no_nan(keys: gs.Tensor) -> bool:
    """Whether they are keys made here, perhaps cut into runs by `long_sort` since."""
    while moved := query.producer(keys, "Cast", "Concat", "Reshape", "Transpose"):
        if moved.op == "Concat" and not all(map(_is_filler, moved.inputs[1:])):
            return False
        keys = moved.inputs[0]
    return has_nan_replaced(keys) or keys.dtype not in query.FLOAT_TYPES


def _is_filler(tensor: gs.Tensor) -> bool:
    expand = query.producer(tensor, "Expand")
    return query.constant(expand.inputs[0] if expand else tensor) is not None
