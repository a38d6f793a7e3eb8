"""Turns the past and a causal flag beside a mask into inputs that fused attention takes.

    y, keys, values = attention(q, k, v, mask, past_keys, past_values, is_causal=True)

    before: Attention with past and present, or with a mask and is_causal
    after:  Concat for the present, and Attention with one mask

TensorRT's parser refuses both. Rarer forms are left to `function_bodies`.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule

_FUSED_ATTRIBUTES = ("is_causal", "kv_num_heads", "q_num_heads", "scale", "softmax_precision")


def is_fusable(node: gs.Node) -> bool:
    """Whether TensorRT's Attention takes the node, once this pass has run."""
    queries, keys, values = node.inputs[:3]
    if queries is keys:  # TensorRT-RTX's builder crashes on that.
        return False
    mask, has_past = query.operand(node, 3), query.operand(node, 4) is not None
    if keys.shape is None or values.shape is None or keys.shape[-1] != values.shape[-1]:
        return False
    # From opset 24 a mask may be shorter than the keys.
    lengths = [mask.shape[-1], keys.shape[-2]] if mask is not None and mask.shape else []
    return not (
        any(
            value not in (0, -1)
            for key, value in node.attrs.items()
            if key not in _FUSED_ATTRIBUTES
        )
        or query.operand(node, 6) is not None
        or any(not tensor.is_empty() for tensor in node.outputs[3 if has_past else 1 :])
        or (has_past and len(keys.shape) != 4)
        or (not has_past and query.is_static(lengths) and len({1, *lengths}) > 2)
    )


@rule("Attention")
def attention_forms(node: gs.Node, edit: Rewriter) -> Replacement:
    queries, keys, values = node.inputs[:3]
    mask, past = query.operand(node, 3), query.operand(node, 4)
    is_causal = node.attrs.get("is_causal")
    if not is_fusable(node) or (past is None and not (is_causal and mask is not None)):
        return None
    if past is not None:
        keys = edit.op("Concat", past, keys, axis=2)
        values = edit.op("Concat", node.inputs[5], values, axis=2)
    if is_causal:
        own = edit.positions(edit.size(queries, -2), 0, 2)
        own = own if past is None else edit.op("Add", own, edit.size(past, 2))
        allowed = edit.op("GreaterOrEqual", own, edit.arange(edit.size(keys, -2)))
        closed = None if mask is None else query.extreme(mask.dtype, largest=False)
        mask = allowed if mask is None else edit.op("Where", allowed, mask, closed)
    attrs = {key: value for key, value in node.attrs.items() if key != "is_causal"}
    inputs = [queries, keys, values] + [mask] * (mask is not None)
    return [edit.op("Attention", *inputs, **attrs), keys, values]
