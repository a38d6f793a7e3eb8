"""Spells RoiAlign with gathers, or with two matrix products.

    pooled = torchvision.ops.roi_align(features, boxes, 7, sampling_ratio=2)

    before: RoiAlign
    after:  a Gather for each corner of a sample's cell, weighted and reduced. Where the number of
            samples follows from each box's size: the weight of every pixel in every bin, which is
            a product of one for its row and one for its column

TensorRT has it as a plugin alone, and TensorRT-RTX takes no plugins.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import pixels, regions
from graph_fixes.rewrite import Replacement, Rewriter, rule

# Several samples in a bin lie over half a pixel apart. So four at most read one pixel, and these
# many from the last one before them include them all.
_CANDIDATES = 6


@rule("RoiAlign")
def roi_align(node: gs.Node, edit: Rewriter) -> Replacement:
    images, boxes, owners = node.inputs
    if any(tensor.shape is None or tensor.dtype is None for tensor in node.inputs):
        return edit.decline("the shapes of its inputs are not known")
    sizes = [pixels.extent(images, axis, edit) for axis in (2, 3)]
    along = regions.sides(node, regions.scaled(node, boxes, edit), sizes, edit)
    if node.attrs.get("sampling_ratio", 0) > 0:
        first = edit.op("Mul", edit.cast(owners, np.int64), edit.volume(images, 2))
        first = edit.unsqueeze(edit.cast(first, np.int32), 1, 2)
        return regions.sampled(node, pixels.table(images, edit), first, along, edit)
    pool = _largest if node.attrs.get("mode") == "max" else _mean
    return pool(images, edit.cast(owners, np.int64), along, edit)


def _count(side: regions.Side, edit: Rewriter) -> gs.Tensor:
    return edit.op("Ceil", side.step)


def _shares(side: regions.Side, length: gs.Tensor, edit: Rewriter) -> tuple[gs.Tensor, gs.Tensor]:
    """Whether a sample reads a pixel, and with what weight: [candidates, boxes, bins, pixels]."""
    own, count = edit.cast(edit.arange(length), np.float32), _count(side, edit)
    many = edit.op("Greater", count, 1)
    apart = edit.op("Where", many, edit.op("Div", side.step, count), 1)
    before = edit.op("Div", edit.op("Sub", edit.op("Sub", own, 1), side.starts), apart)
    first = edit.op("Max", edit.op("Floor", edit.op("Sub", before, 0.5)), 0)
    later = np.arange(_CANDIDATES, dtype=np.float32).reshape(-1, 1, 1, 1)
    numbers = edit.op("Add", edit.op("Where", many, first, 0), later)
    places, exists = (
        regions.sample_places(side, numbers, count, edit),
        edit.op("Less", numbers, count),
    )
    (low, below), (high, above) = regions.taps_at(places, side.size, edit)
    is_low = edit.op("Equal", low, own)
    reads = edit.op("And", exists, edit.op("Or", is_low, edit.op("Equal", high, own)))
    return reads, edit.op("Where", is_low, below, above)


def _weights(side: regions.Side, length: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    total = edit.reduce("ReduceSum", edit.op("Where", *_shares(side, length, edit), 0), [0])
    return edit.op("Div", total, edit.op("Max", _count(side, edit), 1))


def _mean(
    images: gs.Tensor, owners: gs.Tensor, along: list[regions.Side], edit: Rewriter
) -> gs.Tensor:
    batch, channels, height, width = (edit.size(images, axis) for axis in range(4))
    down, across = (_weights(*pair, edit) for pair in zip(along, (height, width), strict=True))
    boxes, bins, rows = edit.size(down, 0), edit.size(down, 1), edit.product(batch, height)
    # The images stand one below the other, and a box has no weight in the others' rows.
    is_own = edit.op("Equal", edit.unsqueeze(owners, 1, 2, 3), edit.positions(batch, 2, 4))
    down = edit.reshape(edit.op("Where", is_own, edit.unsqueeze(down, 2), 0), boxes, bins, rows)
    stacked = edit.reshape(
        edit.transpose(images, [0, 2, 1, 3]), rows, edit.product(channels, width)
    )
    strips = edit.op("MatMul", edit.cast(down, images.dtype), stacked)
    strips = edit.reshape(strips, boxes, edit.product(bins, channels), width)
    pooled = edit.op("MatMul", strips, edit.transpose(edit.cast(across, images.dtype), [0, 2, 1]))
    pooled = edit.reshape(pooled, boxes, bins, channels, edit.size(across, 1))
    return edit.transpose(pooled, [0, 2, 1, 3])


def _largest(
    images: gs.Tensor, owners: gs.Tensor, along: list[regions.Side], edit: Rewriter
) -> gs.Tensor:
    """ONNX takes the largest of the weighted corners, which can be done axis by axis."""
    values = edit.cast(edit.op("Gather", images, owners, axis=0), np.float32)
    for side, axis in zip(along[::-1], (3, 2), strict=True):
        values = _largest_along_last(values, side, edit.size(images, axis), edit)
        values = edit.transpose(values, [0, 1, 3, 2])
    sampled = [edit.op("Greater", _count(side, edit), 0) for side in along]
    values = edit.op("Where", edit.unsqueeze(edit.op("And", *sampled), 1), values, 0)
    return edit.cast(values, images.dtype)


def _largest_along_last(
    values: gs.Tensor, side: regions.Side, length: gs.Tensor, edit: Rewriter
) -> gs.Tensor:
    shares, count = _shares(side, length, edit), _count(side, edit)
    most, least = (
        edit.reduce(op, edit.op("Where", *shares, unread), [0])
        for op, unread in (("ReduceMax", -1), ("ReduceMin", 1))
    )
    values, most, least = (
        edit.unsqueeze(values, 3),
        edit.unsqueeze(most, 1, 2),
        edit.unsqueeze(least, 1, 2),
    )
    terms = edit.op("Mul", values, edit.op("Where", edit.op("Less", values, 0), least, most))
    best = edit.reduce("ReduceMax", edit.op("Where", edit.op("Less", most, 0), -np.inf, terms), [4])
    # A sample at or past an edge has a corner of weight zero.
    numbers = edit.const(0, np.float32), edit.op("Sub", count, 1)
    first, last = (regions.sample_places(side, number, count, edit) for number in numbers)
    past = edit.op("GreaterOrEqual", last, edit.op("Sub", side.size, 1))
    at_edge = edit.op("Or", edit.op("LessOrEqual", first, 0), past)
    at_edge = edit.unsqueeze(edit.transpose(at_edge, [0, 2, 1]), 1)
    return edit.op("Where", at_edge, edit.op("Max", best, 0), best)
