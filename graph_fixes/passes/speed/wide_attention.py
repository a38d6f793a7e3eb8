"""Has float16 attention add its terms in float32, in a large model or over many keys.

    heads = F.scaled_dot_product_attention(q, k, v, mask)       # k: [batch, 8, 8192, 64]

    before: Attention
    after:  MatMul, Softmax, MatMul, with casts to float32 around each product

TensorRT-RTX's kernel keeps its sums in float16 and scales them anew for every 32 keys, so its error
grows with their number, masked or not. It reads this form as the same kernel with wide sums.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.passes.speed.open_attention import has_heads, mask_of, masked
from graph_fixes.passes.speed.wide_sums import WIDE_SUM, is_large_model
from graph_fixes.rewrite import Replacement, Rewriter, rule

_MOST_KEYS = 1024
# Of all rows together.
_FEW_GROUPS = 16


@rule("Attention")
def wide_attention(node: gs.Node, edit: Rewriter) -> Replacement:
    q, k, v = node.inputs[:3]
    if not edit.target.quirks.fuses_plain_forms or q.dtype != np.float16 or not has_heads(node):
        return None
    is_long = (edit.target.upper_bound(k.shape[2]) or 0) > _MOST_KEYS
    if not (_are_few_groups(q, k) if q.shape[2] == 1 else is_long or is_large_model(edit)):
        return None
    (heads, width), groups, mask = q.shape[1::2], k.shape[1], mask_of(node, edit)
    rows = edit.op("Mul", q, node.attrs.get("scale", width**-0.5))
    if heads > groups:
        # The heads that share their keys become rows, so that the keys need no copies.
        rows = edit.op("Reshape", rows, [0, groups, -1, width])
        mask = None if mask is None else _for_groups(mask, q, groups, edit)
    scores = masked(_product(rows, edit.transpose(k, [0, 1, 3, 2]), edit), mask, edit)
    result = _product(edit.op("Softmax", scores, axis=-1), v, edit)
    return edit.op("Reshape", result, [0, heads, -1, v.shape[3]]) if heads > groups else result


def _are_few_groups(q: gs.Tensor, k: gs.Tensor) -> bool:
    """A single query has a kernel of its own, which is slower than this form only here."""
    is_grouped = query.is_static(k.shape) and q.shape[1] > k.shape[1]
    return is_grouped and k.shape[0] * k.shape[1] <= _FEW_GROUPS


def _for_groups(mask: gs.Tensor, q: gs.Tensor, groups: int, edit: Rewriter) -> gs.Tensor:
    heads = q.shape[1]
    if q.shape[2] == 1 and query.same_shape(mask.shape[-3:-1], [1, 1]):
        return mask
    if (key := (mask.name, heads, groups, q.shape[2])) not in edit.memory:
        mask = edit.unsqueeze(mask, *range(4 - len(mask.shape)))
        if not query.same_shape(mask.shape[2:3], q.shape[2:3]):
            mask = edit.op("Expand", mask, edit.vector(edit.size(q, 2), 1))
        edit.memory[key] = (
            edit.op("Concat", *[mask] * (heads // groups), axis=2)
            if mask.shape[1] == 1
            else edit.reshape(mask, edit.size(mask, 0), groups, -1, edit.size(mask, 3))
        )
    return edit.memory[key]


def _product(left: gs.Tensor, right: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    wide = edit.op("MatMul", edit.cast(left, np.float32), edit.cast(right, np.float32))
    return edit.cast(edit.tagged(wide, WIDE_SUM), np.float16)
