"""RoiAlign's arithmetic: the bins of each box, and the samples in each bin."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import pixels
from graph_fixes.build import Builder


@dataclass(frozen=True)
class Side:
    """The boxes along one axis of the image, in pixels."""

    # Where each bin starts: [boxes, bins, 1].
    starts: gs.Tensor
    # A bin's length, and the image's. They broadcast against `starts`.
    step: gs.Tensor
    size: gs.Tensor


def is_aligned(node: gs.Node, opset: int) -> bool:
    default = "half_pixel" if opset >= 16 else "output_half_pixel"
    return node.attrs.get("coordinate_transformation_mode", default) == "half_pixel"


def scaled(node: gs.Node, boxes: gs.Tensor, edit: Builder) -> gs.Tensor:
    """In the image's own pixels, as [boxes, 4, 1]."""
    corners = edit.unsqueeze(edit.cast(boxes, np.float32), 2)
    return edit.op("Mul", corners, node.attrs.get("spatial_scale", 1.0))


def sides(node: gs.Node, corners: gs.Tensor, sizes: list[gs.Tensor], edit: Builder) -> list[Side]:
    """Along y, then x. The image's two `sizes` may differ from box to box."""
    aligned = is_aligned(node, edit.model.opset)
    if aligned:
        corners = edit.op("Sub", corners, 0.5)
    found = []
    for column, key, size in zip((1, 0), ("output_height", "output_width"), sizes, strict=True):
        start, end = (edit.slice(corners, 1, at, at + 1) for at in (column, column + 2))
        length, bins = edit.op("Sub", end, start), node.attrs.get(key, 1)
        step = edit.op("Div", length if aligned else edit.op("Max", length, 1), bins)
        offsets = edit.op("Mul", step, np.arange(bins, dtype=np.float32)[:, None])
        found.append(Side(edit.op("Add", start, offsets), step, size))
    return found


def sample_places(side: Side, numbers: gs.Tensor, count: gs.Tensor, edit: Builder) -> gs.Tensor:
    """Where a bin that has `count` samples has those of these `numbers`."""
    within = edit.op("Div", edit.op("Mul", edit.op("Add", numbers, 0.5), side.step), count)
    return edit.op("Add", side.starts, within)


def taps_at(places: gs.Tensor, size: gs.Tensor, edit: Builder) -> list[pixels.Tap]:
    """Up to a pixel outside the image, a sample reads the edge. Further out it is zero."""
    near = edit.op(
        "And", edit.op("GreaterOrEqual", places, -1), edit.op("LessOrEqual", places, size)
    )
    last = edit.op("Sub", size, 1)
    inside = edit.op("Where", near, edit.clamp(places, 0, last), 0)
    return [
        (edit.op("Min", pixel, last), edit.op("Where", near, share, 0))
        for pixel, share in pixels.neighbours(inside, edit)
    ]


def sampled(
    node: gs.Node, rows: gs.Tensor, first: gs.Tensor, along: list[Side], edit: Builder
) -> gs.Tensor:
    """With a fixed number of samples. Each box's image starts at row `first` [boxes, 1, 1]."""
    ratio, is_max = node.attrs["sampling_ratio"], node.attrs.get("mode") == "max"
    numbers, count = edit.const(range(ratio), np.float32), edit.const(ratio, np.float32)
    down, across = (
        taps_at(sample_places(side, numbers, count, edit), side.size, edit) for side in along
    )
    width = edit.cast(along[1].size, np.int32)
    down = [
        (edit.op("Add", edit.op("Mul", edit.cast(pixel, np.int32), width), first), share)
        for pixel, share in down
    ]
    across = [(edit.cast(pixel, np.int32), share) for pixel, share in across]
    if not is_max:
        across = [(pixel, edit.op("Div", share, ratio**2)) for pixel, share in across]
    # To [boxes, bins down, bins across, samples down, samples across].
    spread = [
        [(edit.unsqueeze(pixel, *axes), edit.unsqueeze(share, *axes)) for pixel, share in taps]
        for taps, axes in ((down, (2, 4)), (across, (1, 3)))
    ]
    corners = [pixels.joined(corner, edit) for corner in itertools.product(*spread)]
    return edit.transpose(pooled(rows, corners, is_max, edit), [0, 3, 1, 2])


def pooled(rows: gs.Tensor, corners: list[pixels.Tap], is_max: bool, edit: Builder) -> gs.Tensor:
    terms = [pixels.weighted(rows, corner, edit) for corner in corners]
    if is_max:
        return edit.reduce("ReduceMax", edit.op("Concat", *terms, axis=3), [3, 4])
    return edit.reduce("ReduceSum", pixels.combined("Add", terms, edit), [3, 4])
