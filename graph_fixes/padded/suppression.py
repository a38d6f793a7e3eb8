"""NonMaxSuppression, as room for the boxes that it may keep and a count of those that it does."""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import bounds, query
from graph_fixes.padded import amounts, demand, greedy, sources
from graph_fixes.padded.padder import Length, Padded, PaddedRule, Padder, require_in_order

# Boxes that a step settles. A step compares each of them with every box.
_BLOCKS = (64, 128, 256, 512, 1024)
_MOST_PAIRS = 2**26
_LOWEST = float(np.finfo(np.float32).min)


def _non_max_suppression(node: gs.Node, pad: Padder) -> Padded:
    given, groups = _grouped(node.inputs[0])
    values = [pad.value(given), pad.value(node.inputs[1])]
    labels = ["bnk", "bcn"]
    if groups is not None:
        values, labels = [*values, pad.value(groups)], ["nk", "bcn", "n"]
    (corners, scores, *rest), _ = pad.join(values, labels)
    require_in_order(*scores.axes.values())
    if groups is None:
        boxes = _boxes(corners.tensor, None, node, pad)
    else:
        column = pad.unsqueeze(rest[0].tensor, 0, 1)
        boxes = _boxes(pad.unsqueeze(corners.tensor, 0), column, node, pad)
    terms = _terms(node, scores, pad)
    order, counts = greedy.suppressed(boxes, _keys(node, scores, pad), terms, pad)
    if list(scores.tensor.shape[:2]) == [1, 1]:
        rows = pad.op("Mul", pad.reshape(order, terms.room, 1), np.array([0, 0, 1], np.int64))
        return Padded(rows, {0: Length(pad.reshape(counts, 1), terms.room)})
    places = sources.nonzero(Padded(pad.op("Less", pad.arange(terms.room), counts)), pad)
    rows = pad.transpose(places.tensor, [1, 0])
    kept = pad.unsqueeze(pad.op("GatherND", order, rows), 1)
    return Padded(pad.op("Concat", pad.slice(rows, 1, 0, 2), kept, axis=1), {0: places.axes[1]})


def _boxes(
    corners: gs.Tensor, groups: gs.Tensor | None, node: gs.Node, pad: Padder
) -> greedy.Boxes:
    corners = pad.transpose(pad.cast(corners, np.float32), [0, 2, 1])
    first, second = ([pad.slice(corners, 1, i, i + 1) for i in pair] for pair in ((0, 1), (2, 3)))
    lows, highs = [], []
    for one, other in zip(first, second, strict=True):
        if node.attrs.get("center_point_box"):
            half = pad.op("Max", pad.op("Mul", other, 0.5), 0)
            one, other = pad.op("Sub", one, half), pad.op("Add", one, half)
        lows.append(pad.op("Min", one, other))
        highs.append(pad.op("Max", one, other))
    return greedy.Boxes(tuple(lows), tuple(highs), groups)


def _keys(node: gs.Node, scores: Padded, pad: Padder) -> gs.Tensor:
    """A real score lies above that of a closed box, and NaN comes first, as in a sort."""
    plain = pad.cast(scores.tensor, np.float32)
    keys = pad.op("Where", pad.op("IsNaN", plain), np.inf, pad.op("Max", plain, _LOWEST))
    if query.operand(node, 4) is not None:
        is_above = pad.op("Greater", plain, _setting(node.inputs[4], pad))
        keys = pad.op("Where", is_above, keys, greedy.CLOSED)
    return pad.filled(Padded(keys, scores.axes), greedy.CLOSED)


def _setting(given: gs.Tensor | None, pad: Padder) -> gs.Tensor:
    return pad.const(0, np.float32) if given is None else pad.cast(given, np.float32)


def _terms(node: gs.Node, scores: Padded, pad: Padder) -> greedy.Terms:
    room, given = pad.size(scores.tensor, 2), query.operand(node, 2)
    most = min(demand.rows_read(node.outputs[0], pad.model), _number(given))
    if most < math.inf:
        room = pad.op("Min", room, int(most))
    limit = room
    if given is not None and query.scalar(given) is None:
        limit = pad.clamp(amounts.count_of(amounts.elements(given)[0], pad), 0, room)
    longest, volume = (
        bound or 1 << 16
        for bound in (
            bounds.longest(scores.tensor, 2, pad.target),
            bounds.most_elements(scores.tensor, pad.target),
        )
    )
    # Not all of a block are kept, so it is worth taking more than are wanted.
    wanted = min(longest, 2 * most, _MOST_PAIRS // (2 * volume))
    block = next((block for block in _BLOCKS if block >= wanted), _BLOCKS[-1])
    return greedy.Terms(_setting(query.operand(node, 3), pad), limit, room, block)


def _number(limit: gs.Tensor | None) -> float:
    """ONNX keeps no box unless it is given a limit."""
    number = 0 if limit is None else query.scalar(limit)
    return math.inf if number is None or number >= 2**31 else max(number, 0)


def _grouped(boxes: gs.Tensor) -> tuple[gs.Tensor, gs.Tensor | None]:
    """Boxes [count, 4] and their groups, where each group was moved clear of the others.

    That is `boxes + groups[:, None] * (4 * max(abs(boxes), 1))`, whose sum would round the boxes.
    """
    batched = query.producer(boxes, "Unsqueeze")
    moved = query.producer(batched.inputs[0], "Add") if batched else None
    offsets = query.producer(moved.inputs[1], "Mul") if moved else None
    if not moved or not offsets or query.rank(moved.inputs[0]) != 2:
        return boxes, None
    plain, column = moved.inputs[0], query.producer(offsets.inputs[0], "Unsqueeze")
    cast = query.producer(column.inputs[0], "Cast") if column else None
    is_whole = cast is not None and cast.inputs[0].dtype == np.int64
    if (
        cast
        and is_whole
        and offsets.inputs[0].shape[1:] == [1]
        and _clears(offsets.inputs[1], plain)
    ):
        return plain, cast.inputs[0]
    return boxes, None


def _clears(distance: gs.Tensor, boxes: gs.Tensor) -> bool:
    scaled = query.producer(distance, "Mul")
    if not scaled or (query.scalar(scaled.inputs[1]) or 0) < 2 or query.rank(distance) != 0:
        return False
    node = query.producer(scaled.inputs[0], "ReduceMax")
    for op in ("Concat", "Reshape", "Abs"):
        node = query.producer(node.inputs[0], op) if node else None
    return node is not None and node.inputs[0] is boxes


RULES: dict[str, PaddedRule] = {"NonMaxSuppression": _non_max_suppression}
