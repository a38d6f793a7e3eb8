"""Replaces a mask that is computed from sizes alone by what it comes to: causal, or nothing.

    mask = torch.arange(seq)[:, None] >= torch.arange(seq)       # or transformers' long form

    before: Range, CumSum, Gather, Expand and so on; Attention(q, k, v, mask)
    after:  Attention(q, k, v) with is_causal=1

A causal kernel skips half of the work and reads no mask. Masks are written in too many ways to
match, so this finds the formula of the mask's entries, and proves it equal to the triangle.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.entries import Entries, UnknownError
from graph_fixes.formulas import make
from graph_fixes.rewrite import Replacement, Rewriter, rule

# An additive mask at or below this leaves a key no weight at all.
_HIDING = -1e9


@rule("Attention", "Where")
def causal_attention(node: gs.Node, edit: Rewriter) -> Replacement:
    if node.op == "Where":
        # The export zeroes the rows that may attend to nothing; a causal mask has none.
        guards_rows = query.producer(node.inputs[1], "Attention") is not None
        keeps_shape = query.same_shape(node.inputs[1].shape, node.outputs[0].shape)
        is_idle = guards_rows and keeps_shape and _kind(node.inputs[0], edit) == "open"
        return node.inputs[1] if is_idle else None
    mask = query.operand(node, 3)
    if mask is None or len(query.operands(node)) > 4 or len(node.outputs) > 1:
        return None
    q, k = node.inputs[:2]
    if q.shape is None or k.shape is None or mask.shape is None:
        return None
    if not query.same_shape(mask.shape[-2:], [q.shape[-2], k.shape[-2]]):
        return None
    kind = _kind(mask, edit)
    if kind == "causal" and query.same_dim(q.shape[-2], k.shape[-2]):
        return edit.op("Attention", *node.inputs[:3], **{**node.attrs, "is_causal": 1})
    return edit.op("Attention", *node.inputs[:3], **node.attrs) if kind == "open" else None


def _kind(mask: gs.Tensor, edit: Rewriter) -> str | None:
    """Whether at every size the mask is "open" (hides nothing) or "causal" (a lower triangle)."""
    if mask.name not in edit.memory:
        edit.memory[mask.name] = _classify(mask, edit)
    return edit.memory[mask.name]


def _classify(mask: gs.Tensor, edit: Rewriter) -> str | None:
    if mask.shape is None or len(mask.shape) < 2:
        return None
    entries = Entries(edit.target.ranges)
    try:
        index, inside = entries.indices(mask)
        entry = entries.at(mask, index)
    except UnknownError:
        return None
    is_seen, is_hidden = entry, make("not", entry)
    if mask.dtype != np.bool_:
        is_seen, is_hidden = make("eq", entry, 0), make("le", entry, _HIDING)
    if entries.always(is_seen, inside):
        return "open"
    is_causal = make("if", make("le", index[-1], index[-2]), is_seen, is_hidden)
    return "causal" if entries.always(is_causal, inside) else None
