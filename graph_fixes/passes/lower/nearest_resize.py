"""Resizes by the nearest pixel with gathers, unless each axis grows by a whole factor.

    y = F.interpolate(x, size=(8, 4))       # from 5 x 6

    before: Resize with mode="nearest"
    after:  one Gather for each axis that changes

TensorRT-RTX leaves zeros in the result for some such sizes.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query, resize_places
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.sizes import sizes


@rule("Resize")
def nearest_resize(node: gs.Node, edit: Rewriter) -> Replacement:
    if node.attrs.get("mode", "nearest") != "nearest" or node.inputs[0].shape is None:
        return None
    return None if _grows_by_whole_factors(node) else nearest_by_gathers(node, edit)


def nearest_by_gathers(node: gs.Node, edit: Rewriter) -> gs.Tensor | None:
    result = source = node.inputs[0]
    if (fractions := resize_places.by_axis(node, edit)) is None:
        return None
    for axis, (top, whole) in fractions.items():
        last = edit.op("Sub", edit.size(source, axis), 1)
        indices = edit.clamp(_rounded(node, top, whole, edit), 0, last)
        result = edit.op("Gather", result, indices, axis=axis)
    return result


def _grows_by_whole_factors(node: gs.Node) -> bool:
    shape, scales = node.inputs[0].shape, query.constant(query.operand(node, 2))
    if not (wanted := sizes(query.operand(node, 3))):
        return scales is not None and not (scales % 1).any()
    pairs = zip((shape[a] for a in node.attrs.get("axes", range(len(shape)))), wanted, strict=True)
    return all(
        query.same_dim(old, new.dim)
        or (new.number and isinstance(old, int) and new.number % old == 0)
        for old, new in pairs
    )


def _rounded(node: gs.Node, top: gs.Tensor, whole: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    rounding = node.attrs.get("nearest_mode", "round_prefer_floor")
    if rounding != "floor":
        top = edit.op("Add", top, whole if rounding == "ceil" else edit.op("Div", whole, 2))
    if rounding in ("ceil", "round_prefer_floor"):
        top = edit.op("Sub", top, 1)
    return edit.op("Div", top, whole)
