"""Resizes by the nearest pixel with gathers, unless each axis grows by a whole factor.

    y = F.interpolate(x, size=(8, 4))       # from 5 x 6

    before: Resize with mode="nearest"
    after:  one Gather for each axis that changes

TensorRT-RTX leaves zeros in the result for some such sizes.
"""

from __future__ import annotations

from fractions import Fraction

import onnx_graphsurgeon as gs

from graph_fixes import query, resize_places
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.sizes import sizes

# A float32 scale such as 1.7 is read as the fraction that it was rounded from.
_FINEST_SCALE = 10_000


@rule("Resize")
def nearest_resize(node: gs.Node, edit: Rewriter) -> Replacement:
    source, attrs = node.inputs[0], node.attrs
    coordinates = resize_places.coordinates(node)
    if attrs.get("mode", "nearest") != "nearest" or coordinates is None:
        return None
    if source.shape is None or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    axes = attrs.get("axes", range(len(source.shape)))
    wanted, scales = sizes(query.operand(node, 3)), query.constant(query.operand(node, 2))
    # For each axis that changes: its new length, and the old length over the new as a fraction.
    changes: dict[int, tuple[gs.Tensor, gs.Tensor, gs.Tensor]] = {}
    if wanted:
        pairs = [
            (a, s)
            for a, s in zip(axes, wanted, strict=True)
            if not query.same_dim(source.shape[a], s.dim)
        ]
        if all(
            s.number and isinstance(source.shape[a], int) and s.number % source.shape[a] == 0
            for a, s in pairs
        ):
            return None
        for axis, size in pairs:
            changes[axis] = edit.vector(size), edit.size(source, axis), edit.vector(size)
    elif scales is not None and (scales % 1).any():
        for axis, scale in zip(axes, scales, strict=True):
            if scale != 1:
                ratio = Fraction(float(scale)).limit_denominator(_FINEST_SCALE)
                over, under = edit.vector(ratio.denominator), edit.vector(ratio.numerator)
                length = edit.op("Div", edit.op("Mul", edit.size(source, axis), under), over)
                changes[axis] = length, over, under
    else:
        return None
    result = source
    for axis, change in changes.items():
        old = edit.size(source, axis)
        top, whole = resize_places.places(edit.arange(change[0]), coordinates, old, *change, edit)
        indices = edit.clamp(_rounded(node, top, whole, edit), 0, edit.op("Sub", old, 1))
        result = edit.op("Gather", result, indices, axis=axis)
    return result


def _rounded(node: gs.Node, top: gs.Tensor, whole: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    rounding = node.attrs.get("nearest_mode", "round_prefer_floor")
    if rounding != "floor":
        top = edit.op("Add", top, whole if rounding == "ceil" else edit.op("Div", whole, 2))
    if rounding in ("ceil", "round_prefer_floor"):
        top = edit.op("Sub", top, 1)
    return edit.op("Div", top, whole)
