"""Zeroes the rows that attend to nothing after the output projection, and not before it.

    y = self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))

    before: Where(row attends, heads, 0), Transpose, Reshape, MatMul
    after:  Transpose, Reshape, MatMul, Where

A row of zeros gives zeros either way. Before the product the Where is a kernel of its own; after
it, it joins the residual sum and the norm.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("MatMul")
def late_row_mask(node: gs.Node, edit: Rewriter) -> Replacement:
    join = query.producer(node.inputs[0], "Reshape")
    transpose = join and query.producer(join.inputs[0], "Transpose")
    where = transpose and query.producer(transpose.inputs[0], "Where")
    if not (join and transpose and where) or transpose.attrs.get("perm") != [0, 2, 1, 3]:
        return None
    attends, heads, other = where.inputs
    weight, joined = query.constant(node.inputs[1]), join.outputs[0]
    if query.producer(heads, "Attention") is None or query.scalar(other) != 0:
        return None
    if weight is None or weight.ndim != 2 or query.rank(attends) != 4 or query.rank(heads) != 4:
        return None
    # One flag for each row, alike for all heads; and a reshape that only joins those.
    if attends.shape[1::2] != [1, 1] or not query.same_shape(heads.shape, where.outputs[0].shape):
        return None
    if query.rank(joined) != 3 or not query.same_shape(joined.shape[:2], heads.shape[::2]):
        return None
    if any(len(step.outputs[0].outputs) != 1 for step in (where, transpose, join)):
        return None
    [rows] = edit.copy(join, [edit.transpose(heads, [0, 2, 1, 3]), join.inputs[1]])
    rows.shape = joined.shape
    return edit.op("Where", edit.squeeze(attends, 1), edit.op("MatMul", rows, node.inputs[1]), 0)
