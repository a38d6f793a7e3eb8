"""Spells half-precision Attention as two products and a softmax.

    heads = F.scaled_dot_product_attention(q, k, v, mask)

    before: Attention
    after:  MatMul, Softmax, MatMul

TensorRT-RTX fuses that into the same kernel as the operator, and then needs no copy of the result
to join the heads. It is slower with a causal mask or grouped heads, so those keep the operator,
except beside a loop where the operator would crash the builder.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.target import Target


@rule("Attention")
def open_attention(node: gs.Node, edit: Rewriter) -> Replacement:
    if node.inputs[0].dtype not in query.HALF_TYPES or not has_heads(node):
        return None
    return as_products(node, edit) if _gains(node, edit.target) or _would_crash(edit) else None


def as_products(node: gs.Node, edit: Rewriter) -> gs.Tensor:
    q, k, v = node.inputs[:3]
    heads, key_heads, width = q.shape[1], k.shape[1], q.shape[3]
    if heads != key_heads:
        shared = np.arange(heads) // (heads // key_heads)
        k, v = (edit.op("Gather", tensor, shared, axis=1) for tensor in (k, v))
    scaled = edit.op("Mul", q, node.attrs.get("scale", width**-0.5))
    scores = edit.op("MatMul", scaled, edit.transpose(k, [0, 1, 3, 2]))
    scores = masked(scores, mask_of(node, edit), edit)
    return edit.op("MatMul", edit.op("Softmax", scores, axis=-1), v)


def mask_of(node: gs.Node, edit: Rewriter) -> gs.Tensor | None:
    if not node.attrs.get("is_causal"):  # `attention_forms` leaves no mask beside that flag.
        return query.operand(node, 3)
    rows, columns = (edit.arange(edit.size(tensor, 2)) for tensor in node.inputs[:2])
    return edit.op("GreaterOrEqual", edit.unsqueeze(rows, 1), columns)


def masked(scores: gs.Tensor, mask: gs.Tensor | None, edit: Rewriter) -> gs.Tensor:
    if mask is None:
        return scores
    if mask.dtype == np.bool_:
        return edit.op("Where", mask, scores, -np.inf)
    return edit.op("Add", scores, mask)


def has_heads(node: gs.Node) -> bool:
    """As [batch, heads, length, width] with fixed heads and width."""
    return all(
        query.rank(tensor) == 4 and query.is_static(tensor.shape[1::2])
        for tensor in node.inputs[:3]
    )


def _gains(node: gs.Node, target: Target) -> bool:
    is_square = query.same_shape(node.inputs[0].shape, node.inputs[1].shape)
    return target.quirks.fuses_plain_forms and is_square and not node.attrs.get("is_causal")


def _would_crash(edit: Rewriter) -> bool:
    if "has_loop" not in edit.memory:
        edit.memory["has_loop"] = any(node.op in query.LOOPS for node in edit.model.nodes())
    return edit.memory["has_loop"] and edit.target.quirks.has(Fault.ATTENTION_BESIDE_LOOP)
