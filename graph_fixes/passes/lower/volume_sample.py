"""Samples a grid of other than two dimensions with gathers.

    warped = F.grid_sample(volume, grid)        # [batch, channels, depth, height, width]

    before: GridSample on five axes
    after:  one GatherElements for each corner of the cell, weighted and summed

TensorRT samples images alone.
"""

from __future__ import annotations

import functools
import itertools

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("GridSample")
def volume_sample(node: gs.Node, edit: Rewriter) -> Replacement:
    volume, grid = node.inputs
    if query.rank(volume) in (None, 4) or grid.shape is None:
        return None
    if "cubic" in node.attrs.get("mode", ""):
        return edit.decline("its mode is cubic")
    rank, batch, points = len(volume.shape), edit.size(grid, 0), edit.volume(grid, 1, -1)
    flat = edit.reshape(
        edit.cast(volume, np.float32), edit.shape(volume, 0, 2), edit.volume(volume, 2)
    )
    places = edit.reshape(edit.cast(grid, np.float32), batch, 1, points, rank - 2)
    # The grid lists its coordinates from the last axis to the first.
    sides = [
        _neighbours(node, edit.op("Gather", places, rank - 1 - axis, axis=3), axis, edit)
        for axis in range(2, rank)
    ]
    shape, terms = edit.vector(edit.shape(volume, 0, 2), points), []
    for corner in itertools.product(*sides):
        offset, weight = (
            functools.reduce(functools.partial(edit.op, op), parts)
            for op, parts in zip(("Add", "Mul"), zip(*corner, strict=True), strict=True)
        )
        values = edit.op("GatherElements", flat, edit.op("Expand", offset, shape), axis=2)
        terms.append(edit.op("Mul", values, weight))
    total = functools.reduce(functools.partial(edit.op, "Add"), terms)
    result = edit.reshape(total, edit.shape(volume, 0, 2), edit.shape(grid, 1, -1))
    return edit.cast(result, volume.dtype)


def _neighbours(
    node: gs.Node, place: gs.Tensor, axis: int, edit: Rewriter
) -> list[tuple[gs.Tensor, gs.Tensor]]:
    """The flat offset and the weight of each pixel that `place` reads along one axis."""
    size = edit.cast(edit.size(node.inputs[0], axis), np.float32)
    last, padding = edit.op("Sub", size, 1), node.attrs.get("padding_mode", "zeros")
    span, start = (last, 0.0) if node.attrs.get("align_corners") else (size, -0.5)
    place = edit.op("Mul", edit.op("Mul", edit.op("Add", place, 1), 0.5), span)
    if padding == "reflection":
        period = edit.op("Mul", edit.op("Max", span, 1), 2)
        whole = edit.op("Mul", edit.op("Round", edit.op("Div", place, period)), period)
        place = edit.op("Abs", edit.op("Sub", place, whole))
    place = edit.op("Add", place, start)
    if padding != "zeros":
        place = edit.clamp(place, 0, last)
    is_nearest = node.attrs.get("mode") == "nearest"
    low = edit.op("Round" if is_nearest else "Floor", place)
    neighbours = []
    for pixel in [low] if is_nearest else [low, edit.op("Add", low, 1)]:
        inside = edit.clamp(pixel, 0, last)
        weight = edit.cast(edit.op("Equal", inside, pixel), np.float32)
        if not is_nearest:
            distance = edit.op("Abs", edit.op("Sub", place, pixel))
            weight = edit.op("Mul", weight, edit.op("Sub", 1, distance))
        stride = edit.volume(node.inputs[0], axis + 1)
        neighbours.append((edit.op("Mul", edit.cast(inside, np.int64), stride), weight))
    return neighbours
