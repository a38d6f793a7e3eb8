"""Where the entries of a Resize's result lie in its input."""

from __future__ import annotations

from fractions import Fraction

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.build import Builder
from graph_fixes.sizes import sizes

_COORDINATES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
# A float32 scale such as 1.7 is read as the fraction that it was rounded from.
_FINEST_SCALE = 10_000


def coordinates(node: gs.Node) -> str | None:
    """None for a mode that `places` lacks."""
    mode = node.attrs.get("coordinate_transformation_mode", "half_pixel")
    return mode if mode in _COORDINATES else None


def by_axis(node: gs.Node, edit: Builder) -> dict[int, tuple[gs.Tensor, gs.Tensor]] | None:
    """The `places` of all entries, for each axis that changes. None if they are not known."""
    source, mode = node.inputs[0], coordinates(node)
    is_stretched = node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if mode is None or source.shape is None or not is_stretched:
        return None
    axes = node.attrs.get("axes", range(len(source.shape)))
    wanted, scales = sizes(query.operand(node, 3)), query.constant(query.operand(node, 2))
    # The new length, and the old length over the new as a fraction.
    changes: dict[int, tuple[gs.Tensor, gs.Tensor, gs.Tensor]] = {}
    if wanted:
        for axis, size in zip(axes, wanted, strict=True):
            if not query.same_dim(source.shape[axis], size.dim):
                changes[axis] = edit.vector(size), edit.size(source, axis), edit.vector(size)
    elif scales is not None and scales.size:
        for axis, scale in zip(axes, scales, strict=True):
            if scale != 1:
                ratio = Fraction(float(scale)).limit_denominator(_FINEST_SCALE)
                over, under = edit.vector(ratio.denominator), edit.vector(ratio.numerator)
                length = edit.op("Div", edit.op("Mul", edit.size(source, axis), under), over)
                changes[axis] = length, over, under
    else:
        return None
    return {
        axis: places(edit.arange(change[0]), mode, edit.size(source, axis), *change, edit)
        for axis, change in changes.items()
    }


def neighbours(
    top: gs.Tensor, whole: gs.Tensor, edit: Builder
) -> list[tuple[gs.Tensor, gs.Tensor]]:
    """The two entries around each place, with their weights. They may lie past the end."""
    top = edit.op("Max", top, 0)
    before = edit.op("Div", top, whole)
    rest = edit.op("Sub", top, edit.op("Mul", before, whole))
    share = edit.op("Div", edit.cast(rest, np.float32), edit.cast(whole, np.float32))
    return [(before, edit.op("Sub", 1, share)), (edit.op("Add", before, 1), share)]


def places(
    own: gs.Tensor,
    mode: str,
    old: gs.Tensor,
    new: gs.Tensor,
    over: gs.Tensor,
    under: gs.Tensor,
    edit: Builder,
) -> tuple[gs.Tensor, gs.Tensor]:
    """Of the entries `own`, as a fraction with an even bottom. A step is `over / under`.

    In whole numbers, so that a place on the edge between two pixels falls alike everywhere.
    """
    if mode == "align_corners":
        over, under = edit.op("Sub", old, 1), edit.op("Max", edit.op("Sub", new, 1), 1)
    top = edit.op("Mul", own, edit.op("Mul", over, 2))
    if mode.endswith("half_pixel"):
        top = edit.op("Add", top, edit.op("Sub", over, under))
    if mode == "pytorch_half_pixel":
        top = edit.op("Mul", top, edit.op("Min", edit.op("Sub", new, 1), 1))
    return top, edit.op("Mul", under, 2)
