"""Adds axes of size 1 for operators that TensorRT takes only from some rank on.

scores.softmax(0)       # a vector
loss.sum()              # a scalar

before: Softmax or ArgMax on a vector; a reduction or scan of a scalar; MatMul with a vector
after:  Unsqueeze, the operator, Squeeze
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule

_ALONG_THE_LAST = ("Hardmax", "LayerNormalization", "LogSoftmax", "LpNormalization", "Softmax")
_ON_SCALARS = ("ArgMax", "ArgMin", "CumSum", "TopK", *query.REDUCTIONS)


@rule("MatMul", *_ALONG_THE_LAST, *_ON_SCALARS)
def low_ranks(node: gs.Node, edit: Rewriter) -> Replacement:
    source, rank = node.inputs[0], query.rank(node.inputs[0])
    if node.op == "MatMul":
        return _matmul(source, node.inputs[1], edit)
    if node.op in _ALONG_THE_LAST and rank in (0, 1):
        added = range(2 - rank)
        inputs, attrs = (
            [edit.unsqueeze(source, *added), *node.inputs[1:]],
            node.attrs | {"axis": -1},
        )
        results = edit.ops(node.op, len(node.outputs), *inputs, **attrs)
        return [edit.squeeze(result, *added) for result in results]
    if node.op in ("ArgMax", "ArgMin") and rank == 1:
        attrs = node.attrs | {"axis": 1}
        return edit.squeeze(edit.op(node.op, edit.unsqueeze(source, 0), **attrs), 0)
    if node.op not in _ON_SCALARS or rank != 0:
        return None
    vector = edit.unsqueeze(source, 0)
    if node.op in query.REDUCTIONS:
        return edit.reduce(node.op, vector, [0])
    attrs = node.attrs | ({"axis": 0, "keepdims": 1} if node.op.startswith("Arg") else {})
    results = edit.ops(node.op, len(node.outputs), vector, *node.inputs[1:], **attrs)
    return [edit.squeeze(result, 0) for result in results]


def _matmul(left: gs.Tensor, right: gs.Tensor, edit: Rewriter) -> Replacement:
    ranks = query.rank(left), query.rank(right)
    if None in ranks or 1 not in ranks:
        return None
    row, column = [-2] * (ranks[0] == 1), [-1] * (ranks[1] == 1)
    product = edit.op("MatMul", edit.unsqueeze(left, *row), edit.unsqueeze(right, *column))
    return edit.squeeze(product, *row, *column)
