"""Spells Attention as two products and a softmax.

    heads = F.scaled_dot_product_attention(q, k, v, mask)

    before: Attention
    after:  MatMul, Softmax, MatMul

In half precision TensorRT-RTX fuses that into the same kernel as the operator, and then needs no
copy of the result to join the heads. It is slower with a causal mask or grouped heads, so those
keep the operator, as float32 does. Beside a loop none keeps it: there it crashes the builder, or
the loop never ends.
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
    if has_heads(node) and (_gains(node, edit.target) or breaks_a_loop(node, edit)):
        return as_products(node, edit)
    return None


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


def breaks_a_loop(node: gs.Node, edit: Rewriter) -> bool:
    if "has_loop" not in edit.memory:
        edit.memory["has_loop"] = any(each.op in query.LOOPS for each in edit.model.nodes())
    faults = [Fault.ENDLESS_RECURRENCE] + [Fault.ATTENTION_BESIDE_LOOP] * _is_half(node)
    return edit.memory["has_loop"] and any(map(edit.target.quirks.has, faults))


def _gains(node: gs.Node, target: Target) -> bool:
    is_square = query.same_shape(node.inputs[0].shape, node.inputs[1].shape)
    is_plain = is_square and not node.attrs.get("is_causal")
    return target.quirks.fuses_plain_forms and _is_half(node) and is_plain


def _is_half(node: gs.Node) -> bool:
    return node.inputs[0].dtype in query.HALF_TYPES
