"""Gives masked float16 attention a spare query, where it may have only one and many keys.

    heads = F.scaled_dot_product_attention(q, k, v, mask)       # q: [batch, heads, 1, size]

    before: Attention
    after:  Concat of the queries and their first, Attention, Slice

For one query TensorRT-RTX 1.5 picks a kernel that has no input for the mask, and its builder fails
with "Expected 3 live inputs, got 4".
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule

_MOST_KEYS_THAT_BUILD = 512


@rule("Attention", fault=Fault.LONE_QUERY)
def second_query(node: gs.Node, edit: Rewriter) -> Replacement:
    (q, k, v), mask = node.inputs[:3], query.operand(node, 3)
    if q.dtype != np.float16 or mask is None or node.attrs.get("is_causal") or node.outputs[1:]:
        return None
    if query.rank(q) != 4 or query.rank(k) != 4 or (query.rank(mask) or 0) < 2:
        return None
    queries, keys = edit.target.bounds(q.shape[2]), edit.target.bounds(k.shape[2])
    if queries is None or queries[0] > 1 or query.same_dim(q.shape[2], k.shape[2]):
        return None
    if keys is not None and keys[1] <= _MOST_KEYS_THAT_BUILD:
        return None

    def with_spare(tensor: gs.Tensor) -> gs.Tensor:
        return edit.op("Concat", tensor, edit.slice(tensor, -2, 0, 1), axis=-2)

    if query.same_dim(mask.shape[-2], q.shape[2]) or mask.shape[-2] != 1:
        mask = with_spare(mask)
    return edit.slice(edit.copy(node, [with_spare(q), k, v, mask])[0], 2, 0, -1)
