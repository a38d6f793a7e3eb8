"""Adds spare rows to a ScatterND that has more updates than places, on the parser's copy.

    seen[:, rows[:, None], columns] = 1       # the indices repeat

TensorRT-RTX 1.5 starts as many threads as the result has elements, and drops the updates that are
left over. Where there are enough places no row is added, and on a pinned profile nothing remains.
"""

from __future__ import annotations

import functools
import math

import numpy as np
import onnx_ir as ir

from bridge.builder.spelling import Spelling

NAME = "crowded_scatter"


def crowded_scatter(model: ir.Model) -> None:
    for node in list(model.graph):
        if node.domain == "" and node.op_type == "ScatterND" and _may_be_crowded(node):
            _replace(node)


def _may_be_crowded(node: ir.Node) -> bool:
    data, indices = (value.shape if value else None for value in node.inputs[:2])
    if data is None or indices is None or not isinstance(depth := indices[-1], int):
        return False
    places = list(data[:depth])
    entries = []
    for dim in indices[:-1]:
        if dim in places and (isinstance(dim, int) or dim.value is not None):
            places.remove(dim)
        else:
            entries.append(dim)
    numbers = [[dim for dim in dims if isinstance(dim, int)] for dims in (entries, places)]
    return len(numbers[0]) < len(entries) or math.prod(numbers[0]) > math.prod(numbers[1])


def _replace(node: ir.Node) -> None:
    data, indices, updates = node.inputs
    assert data and data.shape is not None and indices and indices.shape is not None
    new, rank, depth = Spelling(node), data.shape.rank(), indices.shape[-1]
    assert isinstance(depth, int)
    zero, one = new.constant([0]), new.constant([1])

    def volume(value: ir.Value, axes: range) -> ir.Value:
        sizes = (new.op("Gather", new.op("Shape", value), new.constant([axis])) for axis in axes)
        return functools.reduce(lambda a, b: new.op("Mul", a, b), sizes, one)

    shape, rows = new.op("Shape", data), volume(data, range(1))
    in_a_row = new.op("Max", volume(data, range(1, depth)), one)
    entries = volume(indices, range(indices.shape.rank() - 1))
    needed = new.op("Div", new.op("Sub", new.op("Add", entries, in_a_row), one), in_a_row)
    spare = new.op("Max", new.op("Sub", needed, rows), zero)
    pads = new.op("Mul", spare, new.constant(np.arange(2 * rank) == rank))
    # A negative index counts from the real end.
    from_end = new.op("Add", indices, new.op("Slice", shape, zero, new.constant([depth])))
    wrapped = new.op("Where", new.op("Less", indices, new.constant(0)), from_end, indices)
    result = new.op("ScatterND", new.op("Pad", data, pads), wrapped, updates, **node.attributes)
    new.finish(new.reshape(new.op("Slice", result, zero, rows, zero), shape))
