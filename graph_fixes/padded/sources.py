"""Operators that make a tensor of a size that is read from data."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.padded import amounts
from graph_fixes.padded.padder import (
    Length,
    Padded,
    PaddedRule,
    Padder,
    Unbounded,
    require_in_order,
)

# Three axes that each have the assumed room would not fit in any memory.
_MOST_ASSUMED_AXES = 2


def _nonzero(node: gs.Node, pad: Padder) -> Padded:
    return nonzero(pad.value(node.inputs[0]), pad)


def nonzero(value: Padded, pad: Padder) -> Padded:
    """Each selected position moves to its rank among the selected; the others follow them."""
    if value.rank == 0:
        raise Unbounded("its input has no axes")
    require_in_order(*value.axes.values())
    mask = pad.cast(value.tensor, np.bool_)
    if (real := pad.real(value)) is not None:
        mask = pad.op("And", mask, real)
    room = pad.volume(mask)
    flat = pad.reshape(mask, room)
    ones, own = pad.cast(flat, np.int64), pad.arange(room)
    so_far, count = pad.op("CumSum", ones, 0), pad.reduce("ReduceSum", ones, [0], keepdims=True)
    behind = pad.op("Add", pad.op("Sub", own, so_far), count)
    places = pad.op("Where", flat, pad.op("Sub", so_far, 1), behind)
    rest = pad.op("ScatterElements", own, places, own, axis=0)
    coordinates = []
    for axis in range(value.rank - 1, 0, -1):
        size = pad.op("Max", pad.size(mask, axis), 1)
        higher = pad.op("Div", rest, size)
        coordinates.append(pad.op("Sub", rest, pad.op("Mul", higher, size)))
        rest = higher
    rows = [pad.unsqueeze(row, 0) for row in (rest, *reversed(coordinates))]
    return Padded(pad.op("Concat", *rows, axis=0), {1: Length(count, room)})


def _range(node: gs.Node, pad: Padder) -> Padded:
    start, limit, step = node.inputs
    if start.dtype in query.FLOAT_TYPES:
        steps = pad.op("Ceil", pad.op("Div", pad.op("Sub", limit, start), step))
        cast = query.producer(limit, "Cast")
        is_count = query.scalar(start) == 0 and query.scalar(step) == 1
        if is_count and cast and cast.inputs[0].dtype in (np.int32, np.int64):
            length = amounts.length_of(amounts.elements(cast.inputs[0])[0], pad)
        else:
            length = amounts.bounded(pad.reshape(pad.cast(steps, np.int64), 1), None, pad)
    else:
        length = _whole_steps(node, pad)
    offsets = pad.op("Mul", pad.cast(pad.arange(length.room), start.dtype), step)
    return Padded.of(pad.op("Add", offsets, start), [length])


def _whole_steps(node: gs.Node, pad: Padder) -> Length:
    start, limit, step = (amounts.elements(tensor)[0] for tensor in node.inputs)
    if start.number == 0 and step.number == 1:
        return amounts.length_of(limit, pad)
    span, stride = pad.op("Sub", pad.vector(limit), pad.vector(start)), pad.vector(step)
    rounded_up = pad.op("Sub", pad.op("Add", span, stride), pad.op("Sign", stride))
    low, high = (start, limit) if (step.number or 0) > 0 else (limit, start)
    most = amounts.most_of(high, pad) if step.number else None
    if most is not None and not low.nonnegative:
        most = None if low.number is None else pad.op("Sub", most, low.number)
    return amounts.bounded(pad.op("Div", rounded_up, stride), most, pad)


def _wanted(shape: gs.Tensor, pad: Padder) -> list[Length]:
    lengths = [amounts.length_of(size, pad) for size in amounts.elements(shape)]
    checks = (query.producer(length.count) for length in lengths)
    if sum(check is not None and query.is_marker(check) for check in checks) > _MOST_ASSUMED_AXES:
        raise Unbounded("too many of its sizes have no bound")
    return lengths


def _constant_of_shape(node: gs.Node, pad: Padder) -> Padded:
    lengths = _wanted(node.inputs[0], pad)
    return Padded.of(pad.copy(node, [pad.vector(*(each.room for each in lengths))])[0], lengths)


def _expand(node: gs.Node, pad: Padder) -> Padded:
    value, wanted = pad.value(node.inputs[0]), _wanted(node.inputs[1], pad)
    lengths = [pad.plain(1)] * (value.rank - len(wanted)) + wanted
    extra = len(lengths) - value.rank
    for axis, own in enumerate(pad.lengths(value)):
        is_padded = own.is_padded or lengths[extra + axis].is_padded
        lengths[extra + axis] = pad.broadcast(own, lengths[extra + axis])
        if is_padded and own.dim != 1:
            value = pad.fit(value, axis, lengths[extra + axis])
    rooms = pad.vector(*(length.room for length in lengths))
    return Padded.of(pad.op("Expand", value.tensor, rooms), lengths)


def _tile(node: gs.Node, pad: Padder) -> Padded:
    value = pad.value(node.inputs[0])
    for axis, repeats in enumerate(_wanted(node.inputs[1], pad)):
        if repeats.dim != 1:
            own = pad.length(value, axis)
            length = repeats if own.dim == 1 else pad.derived(pad.product, own, repeats)
            indices = pad.op("Mod", pad.arange(length.room), pad.op("Max", own.count, 1))
            value = pad.take(value, axis, indices, length)
    return value


def _one_hot(node: gs.Node, pad: Padder) -> Padded:
    value, depth = pad.value(node.inputs[0]), _wanted(node.inputs[1], pad)[0]
    axis = node.attrs.get("axis", -1) % (value.rank + 1)
    indices = pad.unsqueeze(pad.indices(value, depth.count), axis)
    is_hot = pad.op("Equal", indices, pad.positions(depth.room, axis, value.rank + 1))
    result = pad.op("Gather", node.inputs[2], pad.cast(is_hot, np.int64), axis=0)
    return Padded.of(result, {axis: depth} | {a + (a >= axis): n for a, n in value.axes.items()})


RULES: dict[str, PaddedRule] = {
    "NonZero": _nonzero,
    "Range": _range,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Tile": _tile,
    "OneHot": _one_hot,
}
