"""Spells attention out in a graph that also has a loop.

    y, _ = self.lstm(self.transformer(x))

    before: Attention
    after:  MatMul, Softmax, MatMul

TensorRT-RTX 1.5's builder crashes on a fused half-precision Attention beside a loop. Like
`recurrent_loop`, this runs on the builder's copy of such graphs alone.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("Attention")
def unfused_attention(node: gs.Node, edit: Rewriter) -> Replacement:
    q, k, v = node.inputs[:3]
    if query.rank(q) != 4 or not query.is_static([q.shape[1], q.shape[3], k.shape[1]]):
        return None
    if (shared := q.shape[1] // k.shape[1]) > 1:
        heads = np.arange(q.shape[1], dtype=np.int64) // shared
        k, v = (edit.op("Gather", tensor, heads, axis=1) for tensor in (k, v))
    scaled = edit.op("Mul", q, node.attrs.get("scale", q.shape[3] ** -0.5))
    scores = edit.op("MatMul", scaled, edit.transpose(k, [0, 1, 3, 2]))
    mask = query.operand(node, 3)
    if node.attrs.get("is_causal"):  # `attention_forms` leaves no mask beside it.
        rows, columns = (edit.arange(edit.size(tensor, 2)) for tensor in (q, k))
        mask = edit.op("GreaterOrEqual", edit.unsqueeze(rows, 1), columns)
    if mask is not None and mask.dtype == np.bool_:
        scores = edit.op("Where", mask, scores, -np.inf)
    elif mask is not None:
        scores = edit.op("Add", scores, mask)
    return edit.op("MatMul", edit.op("Softmax", scores, axis=-1), v)
