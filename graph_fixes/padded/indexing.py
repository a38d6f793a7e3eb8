"""Gathers, whose padding reads entry 0, and scatters, whose padding writes to a spare entry."""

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


def _count(value: Padded, axis: int) -> gs.Tensor | None:
    return value.axes[axis].count if axis in value.axes else None


def _source(data: Padded, axis: int, pad: Padder) -> gs.Tensor:
    """An axis that may be empty gets an entry for the padding to read."""
    span = pad.target.bounds(data.tensor.shape[axis])
    return pad.with_spare(data.tensor, axis) if span and span[0] == 0 else data.tensor


def _gather(node: gs.Node, pad: Padder) -> Padded:
    data, indices = map(pad.value, node.inputs)
    axis = node.attrs.get("axis", 0) % data.rank
    source = _source(data, axis, pad)
    size = _count(data, axis) if source is data.tensor else pad.length(data, axis).count
    result = pad.op("Gather", source, pad.indices(indices, size), axis=axis)
    kept = {a + (indices.rank - 1) * (a > axis): n for a, n in data.axes.items() if a != axis}
    return Padded(result, kept | {axis + a: length for a, length in indices.axes.items()})


def _gather_elements(node: gs.Node, pad: Padder) -> Padded:
    data, indices = map(pad.value, node.inputs)
    axis = node.attrs.get("axis", 0) % data.rank
    for other in {*data.axes, *indices.axes} - {axis}:
        data = pad.fit(data, other, pad.length(indices, other))
    safe = pad.indices(indices, _count(data, axis))
    return Padded(pad.op("GatherElements", data.tensor, safe, axis=axis), indices.axes)


def _depth(indices: Padded) -> int:
    depth = indices.tensor.shape[indices.rank - 1]
    if not isinstance(depth, int) or indices.rank - 1 in indices.axes:
        raise Unbounded("the number of axes that it indexes is not fixed")
    return depth


def _coordinates(data: Padded, indices: Padded, pad: Padder) -> gs.Tensor:
    lengths = pad.lengths(data)[: _depth(indices)]
    is_padded = any(length.is_padded for length in lengths)
    return pad.indices(indices, pad.vector(*(n.count for n in lengths)) if is_padded else None)


def _gather_nd(node: gs.Node, pad: Padder) -> Padded:
    data, indices = map(pad.value, node.inputs)
    if node.attrs.get("batch_dims"):
        raise Unbounded("it has batch_dims")
    depth = _depth(indices)
    kept = {a - depth + indices.rank - 1: n for a, n in data.axes.items() if a >= depth}
    result = pad.op("GatherND", data.tensor, _coordinates(data, indices, pad))
    return Padded(result, {**indices.axes, **kept})


def _scatter_nd(node: gs.Node, pad: Padder) -> Padded:
    data, indices, updates = map(pad.value, node.inputs)
    depth = _depth(indices)
    for axis, length in enumerate(pad.lengths(indices)[:-1] + pad.lengths(data)[depth:]):
        if length.is_padded or axis in updates.axes:
            updates = pad.fit(updates, axis, length)
    places = _coordinates(data, indices, pad)
    if (real := pad.real(indices)) is None:
        return Padded(pad.copy(node, [data.tensor, places, updates.tensor])[0], data.axes)
    room = pad.size(data.tensor, 0)
    places = pad.wrapped(places, pad.shape(data.tensor, 0, depth))
    places = pad.op("Where", real, places, pad.vector(room, *[0] * (depth - 1)))
    (result,) = pad.copy(node, [pad.with_spare(data.tensor, 0), places, updates.tensor])
    return Padded(pad.slice(result, 0, 0, room), data.axes)


def _scatter_elements(node: gs.Node, pad: Padder) -> Padded:
    data, indices, updates = map(pad.value, node.inputs)
    axis = node.attrs.get("axis", 0) % data.rank
    for other in set(indices.axes) - {axis}:
        own, holder = indices.axes[other], pad.length(data, other)
        if own is not holder:
            indices = pad.fit(indices, other, Length(own.count, holder.room))
    for other in {*indices.axes, *updates.axes}:
        updates = pad.fit(updates, other, pad.length(indices, other))
    places = pad.indices(indices, pad.length(data, axis).count)
    if (real := pad.real(indices)) is None:
        return Padded(pad.copy(node, [data.tensor, places, updates.tensor])[0], data.axes)
    room = pad.size(data.tensor, axis)
    places = pad.op("Where", real, places, room)
    (result,) = pad.copy(node, [pad.with_spare(data.tensor, axis), places, updates.tensor])
    return Padded(pad.slice(result, axis, 0, room), data.axes)


def _top_k(node: gs.Node, pad: Padder) -> list[Padded]:
    value, wanted = pad.value(node.inputs[0]), amounts.elements(node.inputs[1])[0]
    axis, largest = node.attrs.get("axis", -1) % value.rank, node.attrs.get("largest", 1)
    own, length = pad.length(value, axis), amounts.known_length(wanted, pad)
    require_in_order(own)
    if length is None or (length.is_padded and length is not own):
        most = amounts.most_of(wanted, pad)
        room = own.room if most is None else pad.op("Min", own.room, most)
        length = amounts.bounded(amounts.count_of(wanted, pad), room, pad)
    # The sort is stable, so the padding stays behind its equals. NaN sorts after infinity.
    last = query.extreme(value.tensor.dtype, largest=not largest)
    keys = pad.filled(value, np.nan if last == np.inf and pad.sorts_nan_last else last, [axis])
    results = pad.copy(node, [keys, length.room])
    return [Padded.of(result, {**value.axes, axis: length}) for result in results]


RULES: dict[str, PaddedRule] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "ScatterElements": _scatter_elements,
    "TopK": _top_k,
}
