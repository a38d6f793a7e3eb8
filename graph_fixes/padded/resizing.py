"""Resize of a padded image, or to the size of one."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query, resize_places
from graph_fixes.padded import amounts
from graph_fixes.padded.layers import MIXES
from graph_fixes.padded.padder import (
    Length,
    Padded,
    PaddedRule,
    Padder,
    Unbounded,
    require_in_order,
)


def _resize(node: gs.Node, pad: Padder) -> Padded:
    value, attrs = pad.value(node.inputs[0]), node.attrs
    if "axes" in attrs:
        raise Unbounded(MIXES)
    scales = query.constant(query.operand(node, 2))
    if query.operand(node, 3) is not None:
        scales, wanted = None, [amounts.length_of(n, pad) for n in amounts.elements(node.inputs[3])]
        is_batch = wanted[0] is pad.length(value, 0).whole
        if is_batch and set(value.axes) == {0} and not any(n.is_padded for n in wanted[1:]):
            rooms = pad.vector(value.axes[0].room, *(length.room for length in wanted[1:]))
            return _of_rows(node, [*node.inputs[1:3], rooms], pad)
    elif scales is not None and scales[0] == 1 and set(value.axes) == {0}:
        return _of_rows(node, node.inputs[1:], pad)
    elif scales is not None and not (scales % 1).any():
        wanted = [
            own if scale == 1 else pad.derived(pad.product, own, pad.plain(int(scale)))
            for own, scale in zip(pad.lengths(value), scales, strict=True)
        ]
    else:
        raise Unbounded(MIXES)
    coordinates = resize_places.coordinates(node)
    if attrs.get("exclude_outside") or attrs.get("antialias") or coordinates is None:
        raise Unbounded(MIXES)
    if scales is not None and coordinates != "align_corners":
        return _enlarged(node, wanted, pad)
    is_stretched = attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if attrs.get("mode") != "linear" or not is_stretched:
        raise Unbounded(MIXES)
    for axis, new in enumerate(wanted):
        own = pad.length(value, axis)
        if not new.equals(own) and new is not own.whole:
            value = _blended(value, axis, new, coordinates, pad)
    return value


def _of_rows(node: gs.Node, rest: list[gs.Tensor], pad: Padder) -> Padded:
    value = pad.value(node.inputs[0])
    return Padded(pad.copy(node, [pad.filled(value, 0), *rest])[0], value.axes)


def _enlarged(node: gs.Node, wanted: list[Length], pad: Padder) -> Padded:
    """By whole factors, where an entry's source does not depend on the size."""
    value = pad.value(node.inputs[0])
    for axis, own in value.axes.items():
        # Interpolation repeats the edge, and even a weight of zero would pass NaN on.
        value = pad.take(value, axis, pad.arange(own.room), own)
    return Padded.of(pad.again(node, value.tensor)[0], wanted)


def _blended(value: Padded, axis: int, new: Length, coordinates: str, pad: Padder) -> Padded:
    """Each entry lies between two, at a place that follows from the true lengths."""
    old = pad.length(value, axis)
    require_in_order(old, new)
    over, under = (pad.op("Max", length.count, 1) for length in (old, new))
    top, whole = resize_places.places(
        pad.arange(new.room), coordinates, over, under, over, under, pad
    )
    terms = []
    for places, weights in resize_places.neighbours(top, whole, pad):
        taken = pad.take(value, axis, places, new)
        weights = pad.unsqueeze(weights, *range(1, value.rank - axis))
        terms.append(pad.op("Mul", taken.tensor, pad.cast(weights, value.tensor.dtype)))
    return Padded(pad.op("Add", *terms), taken.axes)


RULES: dict[str, PaddedRule] = {"Resize": _resize}
