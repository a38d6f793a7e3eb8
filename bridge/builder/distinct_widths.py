"""Keeps short matrix products of different depths from having one width, on the parser's copy.

    y = self.narrow(a) + self.deep(b)       # Linear(16, 32) and Linear(32, 32)

For some dynamic numbers of rows, TensorRT-RTX 1.5 runs one product with the other's depth, and so
reads the wrong elements. Spare columns of zeros, which are cut off again, tell the two apart
where `distinct_rows` does not reach, as in a loop. docs/passes.md says what is known of the fault.
"""

from __future__ import annotations

import collections

import numpy as np
import onnx_ir as ir

from bridge.builder.spelling import Spelling

NAME = "distinct_widths"
_DEEPEST = 256
# Rows stay aligned for tensor cores.
_STEP = 8


def distinct_widths(model: ir.Model) -> None:
    by_width: dict[int, dict[int, list[ir.Node]]] = collections.defaultdict(dict)
    for node in model.graph.all_nodes():
        if sides := _depth_and_width(node):
            by_width[sides[1]].setdefault(sides[0], []).append(node)
    taken = set(by_width)
    for width, by_depth in by_width.items():
        short = [nodes for depth, nodes in by_depth.items() if depth <= _DEEPEST]
        # The commonest depth stays as it is.
        for nodes in sorted(short, key=len, reverse=True)[1:]:
            wider = width
            while wider in taken:
                wider += _STEP
            taken.add(wider)
            for node in nodes:
                _widen(node, width, wider - width)


def _depth_and_width(node: ir.Node) -> tuple[int, int] | None:
    """Of a product of a dynamic number of rows with a weight."""
    if node.domain or node.op_type not in ("MatMul", "Gemm"):
        return None
    rows, weight = node.inputs[:2]
    assert rows is not None and weight is not None
    if weight.const_value is None or (rows.shape is not None and rows.shape.is_static()):
        return None
    if not weight.const_value.dtype.is_floating_point() or weight.const_value.shape.rank() != 2:
        return None
    depth, width = weight.const_value.shape.numpy()
    return (width, depth) if node.attributes.get_int("transB") else (depth, width)


def _widen(node: ir.Node, width: int, spare: int) -> None:
    rows, weight, bias = [*node.inputs, None][:3]
    assert weight is not None and weight.const_value is not None
    new, dtype = Spelling(node), weight.const_value.dtype.numpy()
    shape = list(weight.const_value.shape.numpy())
    axis = 0 if node.attributes.get_int("transB") else 1
    shape[axis] = spare
    wider = new.op("Concat", weight, new.constant(np.zeros(shape), dtype), axis=axis)
    product = new.op(node.op_type, rows, wider, **node.attributes)
    result = new.op("Slice", product, *(new.constant([n]) for n in (0, width, -1)))
    if bias is not None:
        beta = new.constant(node.attributes.get_float("beta", 1.0), dtype)
        result = new.op("Add", result, new.op("Mul", bias, beta))
    new.finish(result)
