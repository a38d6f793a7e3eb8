"""Reading images between their pixels, with gathers.

An image becomes a table with a row for each pixel, so that a gather reads whole runs of channels.
Places stay in float32, where a half-precision GridSample would round them to a tenth of a pixel.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes.build import Builder

# Rows of a table, and the weight of each.
Tap = tuple[gs.Tensor, gs.Tensor]


def table(images: gs.Tensor, edit: Builder) -> gs.Tensor:
    """[batch, channels, *sizes] as [pixels, channels]."""
    moved = edit.transpose(images, [0, *range(2, len(images.shape)), 1])
    return edit.reshape(moved, edit.volume(moved, 0, -1), edit.size(images, 1))


def neighbours(places: gs.Tensor, edit: Builder) -> list[Tap]:
    """The pixels below and above each place, as floats, with their weights."""
    low = edit.op("Floor", places)
    share = edit.op("Sub", places, low)
    return [(low, edit.op("Sub", 1, share)), (edit.op("Add", low, 1), share)]


def joined(taps: Sequence[Tap], edit: Builder) -> Tap:
    """One tap from one along each axis, whose rows are already multiplied by its stride."""
    rows, weights = zip(*taps, strict=True)
    return combined("Add", rows, edit), combined("Mul", weights, edit)


def weighted(rows: gs.Tensor, tap: Tap, edit: Builder) -> gs.Tensor:
    """With the channels as one more axis."""
    weights = edit.unsqueeze(edit.cast(tap[1], rows.dtype), -1)
    return edit.op("Mul", edit.op("Gather", rows, tap[0], axis=0), weights)


def combined(op: str, tensors: Sequence[gs.Tensor], edit: Builder) -> gs.Tensor:
    return functools.reduce(functools.partial(edit.op, op), tensors)


def extent(images: gs.Tensor, axis: int, edit: Builder) -> gs.Tensor:
    return edit.cast(edit.size(images, axis), np.float32)
