"""Resizes by the nearest pixel with gathers, unless each axis grows by a whole factor.

    y = F.interpolate(x, size=(8, 4))       # from 5 x 6

    before: Resize with mode="nearest"
    after:  one Gather for each axis that changes

TensorRT-RTX leaves zeros in the result for some such sizes.
"""

from __future__ import annotations

from fractions import Fraction

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.sizes import sizes

_COORDINATES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
# A float32 scale such as 1.7 is read as the fraction that it was rounded from.
_FINEST_SCALE = 10_000


@rule("Resize")
def nearest_resize(node: gs.Node, edit: Rewriter) -> Replacement:
    source, attrs = node.inputs[0], node.attrs
    coordinates = attrs.get("coordinate_transformation_mode", "half_pixel")
    if attrs.get("mode", "nearest") != "nearest" or coordinates not in _COORDINATES:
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
        indices = _nearest(node, coordinates, edit.size(source, axis), *change, edit)
        result = edit.op("Gather", result, indices, axis=axis)
    return result


def _nearest(
    node: gs.Node,
    coordinates: str,
    old: gs.Tensor,
    new: gs.Tensor,
    over: gs.Tensor,
    under: gs.Tensor,
    edit: Rewriter,
) -> gs.Tensor:
    """In whole numbers, so that a place on the edge between two pixels falls alike everywhere."""
    own, last = edit.arange(new), edit.op("Sub", old, 1)
    if coordinates == "align_corners":
        over, under = last, edit.op("Max", edit.op("Sub", new, 1), 1)
    # The place in the input is `top / whole`.
    top, whole = edit.op("Mul", own, edit.op("Mul", over, 2)), edit.op("Mul", under, 2)
    if coordinates.endswith("half_pixel"):
        top = edit.op("Add", top, edit.op("Sub", over, under))
    if coordinates == "pytorch_half_pixel":
        top = edit.op("Mul", top, edit.op("Min", edit.op("Sub", new, 1), 1))
    rounding = node.attrs.get("nearest_mode", "round_prefer_floor")
    if rounding != "floor":
        top = edit.op("Add", top, whole if rounding == "ceil" else under)
    if rounding in ("ceil", "round_prefer_floor"):
        top = edit.op("Sub", top, 1)
    return edit.clamp(edit.op("Div", top, whole), 0, last)
