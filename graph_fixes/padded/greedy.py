"""Greedy suppression of overlapping boxes, as a loop that settles a block of boxes in each step.

A step takes the best boxes that are still open. Among them, "keep what no kept box before it
overlaps" is applied a few times, starting from all. Its results lie above and below the true one in
turn, so up to the first place where the last two differ they are the true one. The boxes kept there
then close all that they overlap. Each step settles at least one box, and mostly its whole block.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.build import Builder

# The score of a box that is settled, or takes no part.
CLOSED = -np.inf
# A longer chain of boxes, of which each overlaps the next, takes another step.
_ROUNDS = 8


@dataclass(frozen=True)
class Boxes:
    """Each tensor is [images, 1, boxes]."""

    # Along x and along y.
    lows: tuple[gs.Tensor, ...]
    highs: tuple[gs.Tensor, ...]
    # A box suppresses those of its own group alone.
    groups: gs.Tensor | None = None

    def columns(self) -> list[gs.Tensor]:
        return [*self.lows, *self.highs, *([] if self.groups is None else [self.groups])]

    def like(self, columns: list[gs.Tensor]) -> Boxes:
        groups = None if self.groups is None else columns[4]
        return replace(self, lows=tuple(columns[:2]), highs=tuple(columns[2:4]), groups=groups)


@dataclass(frozen=True)
class Terms:
    threshold: gs.Tensor
    # How many boxes to keep at most, and a bound of that which follows from shapes.
    limit: gs.Tensor
    room: gs.Tensor
    block: int


def suppressed(
    boxes: Boxes, scores: gs.Tensor, terms: Terms, edit: Builder
) -> tuple[gs.Tensor, gs.Tensor]:
    """For scores [images, classes, boxes]: the positions kept, best first, and their counts.

    They are [images, classes, room] and [images, classes, 1].
    """
    rows = edit.shape(scores, 0, 2)

    def extended(tensor: gs.Tensor, value: float) -> gs.Tensor:
        spare = edit.full(edit.vector(edit.shape(tensor, 0, 2), terms.block), value, tensor.dtype)
        return edit.op("Concat", tensor, spare, axis=2)

    boxes = boxes.like([extended(column, 0) for column in boxes.columns()])
    first = [
        extended(scores, CLOSED),
        edit.full(edit.vector(rows, edit.op("Add", terms.room, terms.block)), 0, np.int32),
        edit.full(edit.vector(rows, 1), 0, np.int32),
    ]
    positions = edit.cast(edit.arange(edit.size(first[0], 2)), np.int32)
    limit, spare = (edit.cast(size, np.int32) for size in (terms.limit, terms.room))

    def variable(dtype: np.typing.DTypeLike, shape: list[int | str]) -> gs.Variable:
        return gs.Variable(edit.model.fresh_name("state"), np.dtype(dtype), list(shape))

    body, states = Builder(edit.model, edit.anchor), [variable(t.dtype, t.shape) for t in first]
    results = _step(boxes, states, positions, spare, replace(terms, limit=limit), body)
    inputs = [variable(np.int64, []), variable(np.bool_, []), *states]
    graph = gs.Graph(body.nodes, inputs, results, name=edit.model.fresh_name("step"))
    last = edit.ops("Loop", len(first), None, np.array(True), *first, body=graph)
    for before, after, result in zip(first, results[1:], last, strict=True):
        result.dtype, result.shape, after.shape = before.dtype, list(before.shape), before.shape[:]
    edit.tagged(last[0], query.SUPPRESSION)
    return edit.cast(edit.slice(last[1], 2, 0, terms.room), np.int64), edit.cast(last[2], np.int64)


def _step(
    boxes: Boxes,
    states: list[gs.Variable],
    positions: gs.Tensor,
    spare: gs.Tensor,
    terms: Terms,
    body: Builder,
) -> list[gs.Tensor]:
    scores, order, count = states
    best, chosen = body.ops("TopK", 2, scores, [terms.block], axis=2)
    chosen = body.cast(chosen, np.int32)
    block = boxes.like([_picked(column, chosen, body) for column in boxes.columns()])
    is_kept, is_settled = _settle(block, body.op("Greater", best, CLOSED), terms, body)

    ranks = body.op("CumSum", body.cast(is_kept, np.int32), 2)
    places = body.op("Where", is_kept, body.op("Add", ranks, body.op("Sub", count, 1)), spare)
    order = body.op("ScatterElements", order, places, chosen, axis=2)
    found = body.slice(ranks, 2, terms.block - 1, terms.block)
    count = body.op("Min", body.op("Add", count, found), terms.limit)

    settled = body.unsqueeze(body.op("Where", is_settled, chosen, -1), 2)
    is_own = body.op("Equal", body.unsqueeze(positions, 1), settled)
    is_hit = body.op("And", _overlaps(boxes, block, terms, body), body.unsqueeze(is_kept, 2))
    scores = body.op("Where", _any(body.op("Or", is_hit, is_own), [3], body), CLOSED, scores)
    is_open = body.op("Greater", scores, CLOSED)
    is_wanted = body.op("And", is_open, body.op("Less", count, terms.limit))
    return [_any(is_wanted, [0, 1, 2], body), scores, order, count]


def _settle(
    block: Boxes, is_open: gs.Tensor, terms: Terms, body: Builder
) -> tuple[gs.Tensor, gs.Tensor]:
    """Which boxes of a sorted block are kept, and of which that is known."""
    own = np.arange(terms.block, dtype=np.int32)
    before = body.op("Greater", own[:, None], own)
    threatens = body.op("And", _overlaps(block, block, terms, body), before)
    earlier = is_kept = is_open
    for _ in range(_ROUNDS):
        is_hit = _any(body.op("And", threatens, body.unsqueeze(is_kept, 2)), [3], body)
        earlier, is_kept = is_kept, body.op("And", is_open, body.op("Not", is_hit))
    doubts = body.op("Where", body.op("Xor", is_kept, earlier), own, np.int32(terms.block))
    is_settled = body.op("LessOrEqual", own, body.reduce("ReduceMin", doubts, [2], keepdims=True))
    return body.op("And", is_kept, is_settled), is_settled


def _picked(column: gs.Tensor, chosen: gs.Tensor, body: Builder) -> gs.Tensor:
    """Every class of an image picks from the same boxes."""
    flat = body.reshape(chosen, body.size(chosen, 0), 1, body.volume(chosen, 1))
    picked = body.reshape(body.op("GatherElements", column, flat, axis=2), body.shape(chosen))
    picked.shape = list(chosen.shape)
    return picked


def _any(mask: gs.Tensor, axes: list[int], body: Builder) -> gs.Tensor:
    return body.op("Greater", body.reduce("ReduceMax", body.cast(mask, np.int32), axes), 0)


def _overlaps(rows: Boxes, columns: Boxes, terms: Terms, body: Builder) -> gs.Tensor:
    """For each pair. The order of the arithmetic is torchvision's and onnxruntime's."""
    one = rows.like([body.unsqueeze(column, 3) for column in rows.columns()])
    other = columns.like([body.unsqueeze(column, 2) for column in columns.columns()])
    sides = []
    for lows, highs in zip(
        zip(one.lows, other.lows, strict=True),
        zip(one.highs, other.highs, strict=True),
        strict=True,
    ):
        low = body.op("Where", body.op("Greater", *lows), *lows)
        high = body.op("Where", body.op("Less", *highs), *highs)
        sides.append(body.op("Max", body.op("Sub", high, low), 0))
    shared = body.op("Mul", *sides)
    union = body.op("Sub", body.op("Add", _area(one, body), _area(other, body)), shared)
    overlaps = body.op("Greater", body.op("Div", shared, union), terms.threshold)
    if one.groups is None:
        return overlaps
    return body.op("And", overlaps, body.op("Equal", one.groups, other.groups))


def _area(boxes: Boxes, body: Builder) -> gs.Tensor:
    pairs = zip(boxes.highs, boxes.lows, strict=True)
    return body.op("Mul", *(body.op("Sub", high, low) for high, low in pairs))
