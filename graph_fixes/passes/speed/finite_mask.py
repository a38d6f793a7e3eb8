"""Drops the care for rows that attend to nothing, where a mask has no infinity.

    mask = torch.where(is_token, bias, torch.finfo(dtype).min)      # as in T5
    heads = F.scaled_dot_product_attention(q, k, v, mask)

    before: Attention, and Where(any of the row's mask is above minus infinity, heads, 0)
    after:  Attention

That Where is a kernel of its own after each attention.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule

_MOVES = ("Expand", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


@rule("Where")
def finite_mask(node: gs.Node, edit: Rewriter) -> Replacement:
    attends, heads, _ = node.inputs
    for op in ("Cast", "ReduceMax", "Cast", "Not", "Equal"):
        if (step := query.producer(attends, op)) is None:
            return None
        attends = step.inputs[0]
    spans = [edit.target.bounds(dim) for dim in attends.shape or [None]]
    is_filled = all(span and span[0] > 0 for span in spans)
    if not (step and is_filled and query.scalar(step.inputs[1]) == -np.inf):
        return None
    is_whole = query.same_shape(heads.shape, node.outputs[0].shape)
    return heads if is_whole and _is_finite(attends) else None


def _is_finite(tensor: gs.Tensor) -> bool:
    if (values := query.constant(tensor)) is not None:
        return bool(np.isfinite(values).all())
    if where := query.producer(tensor, "Where"):
        return all(map(_is_finite, where.inputs[1:]))
    if cast := query.producer(tensor, "Cast"):
        is_widened = cast.inputs[0].dtype in query.HALF_TYPES and tensor.dtype == np.float32
        return is_widened and _is_finite(cast.inputs[0])
    move = query.producer(tensor, *_MOVES)
    return move is not None and _is_finite(move.inputs[0])
