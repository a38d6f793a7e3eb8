"""Spells a deformable convolution as gathers and one matrix product.

    y = torchvision.ops.deform_conv2d(x, offset, weight, bias, mask=mask)

    before: DeformConv
    after:  a Gather for each corner of the cell that a tap falls in, weighted and summed; MatMul

TensorRT has it as a plugin alone, and TensorRT-RTX takes no plugins.
"""

from __future__ import annotations

import itertools
import math

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import pixels, query
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("DeformConv")
def deform_conv(node: gs.Node, edit: Rewriter) -> Replacement:
    x, weight, offset = node.inputs[:3]
    if x.shape is None or offset.shape is None or not query.is_static(weight.shape):
        return edit.decline("the shape of its kernel is not fixed")
    (filters, depth, *kernel), rank = weight.shape, len(x.shape) - 2
    groups, fields = node.attrs.get("group", 1), node.attrs.get("offset_group", 1)
    batch, points, taps = edit.size(offset, 0), edit.volume(offset, 2), math.prod(kernel)

    def by_point(tensor: gs.Tensor, count: int) -> gs.Tensor:
        """[count, batch, points, taps, fields]"""
        tensor = edit.reshape(edit.cast(tensor, np.float32), batch, fields, taps, count, points)
        return edit.transpose(tensor, [3, 0, 4, 2, 1])

    shifts = by_point(offset, rank)
    sides = [
        _side(node, edit.op("Gather", shifts, axis, axis=0), axis, edit) for axis in range(rank)
    ]
    # The channels that share their offsets are one row.
    rows = pixels.table(x, edit)
    rows = edit.reshape(rows, edit.product(edit.size(rows, 0), fields), depth * groups // fields)
    images = edit.op("Mul", edit.positions(batch, 0, 4), edit.product(edit.volume(x, 2), fields))
    first = edit.cast(edit.op("Add", images, np.arange(fields, dtype=np.int64)), np.int32)
    mask = query.operand(node, 4)
    scale = edit.const(1, np.float32) if mask is None else edit.squeeze(by_point(mask, 1), 0)
    corners = (
        pixels.joined([*corner, (first, scale)], edit) for corner in itertools.product(*sides)
    )
    samples = pixels.combined("Add", [pixels.weighted(rows, tap, edit) for tap in corners], edit)

    count = edit.product(batch, points)
    samples = edit.transpose(edit.reshape(samples, count, taps, groups, depth), [2, 0, 1, 3])
    matrix = edit.transpose(
        edit.reshape(weight, groups, filters // groups, depth, taps), [0, 3, 2, 1]
    )
    product = edit.op(
        "MatMul",
        edit.reshape(samples, groups, count, taps * depth),
        edit.reshape(matrix, groups, taps * depth, filters // groups),
    )
    y = edit.reshape(edit.transpose(product, [1, 0, 2]), batch, edit.shape(offset, 2), filters)
    if (bias := query.operand(node, 3)) is not None:
        y = edit.op("Add", y, bias)
    return edit.transpose(y, [0, rank + 1, *range(1, rank + 1)])


def _side(node: gs.Node, shifts: gs.Tensor, axis: int, edit: Rewriter) -> list[pixels.Tap]:
    """The two pixels that each tap reads along one axis. Those outside the image count as zero."""
    x, weight, offset = node.inputs[:3]
    stride, dilation, before = (
        node.attrs[key][axis] if key in node.attrs else default
        for key, default in (("strides", 1), ("dilations", 1), ("pads", 0))
    )
    steps = edit.positions(edit.size(offset, axis + 2), axis, len(x.shape) - 2)
    steps = edit.reshape(
        edit.op("Expand", steps, edit.shape(offset, 2)), edit.volume(offset, 2), 1, 1
    )
    taps = np.indices(weight.shape[2:], np.int64)[axis].reshape(-1, 1) * dilation - before
    starts = edit.cast(edit.op("Add", edit.op("Mul", steps, stride), taps), np.float32)
    size = pixels.extent(x, axis + 2, edit)
    apart = edit.product(edit.volume(x, axis + 3), node.attrs.get("offset_group", 1))
    side = []
    for pixel, share in pixels.neighbours(edit.op("Add", starts, shifts), edit):
        inside = edit.op("And", edit.op("GreaterOrEqual", pixel, 0), edit.op("Less", pixel, size))
        row = edit.cast(edit.op("Where", inside, pixel, 0), np.int32)
        side.append(
            (edit.op("Mul", row, edit.cast(apart, np.int32)), edit.op("Where", inside, share, 0))
        )
    return side
