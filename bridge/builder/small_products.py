"""Spells small float32 matrix products as sums, on the parser's copy of the graph.

TensorRT-RTX rounds a product's operands to 10 bits (TF32), whatever its flags say. That moves a
point at coordinate 1000 by half a unit. Where a product is small, tensor cores gain nothing.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from bridge.builder.spelling import Spelling

# Sums this short are as fast at any size: transforms of points and colours.
_SHORT_SUM = 4
# With fixed shapes, this many multiplications take no longer than launching a kernel.
_MOST_MULTIPLICATIONS = 2**17
# The builder fuses such sums into each other, and its time grows exponentially with their chain.
_LONGEST_CHAIN = 2


def spell_out_small_products(model: ir.Model) -> None:
    chosen, depths = [], dict[ir.Node, int]()
    for node in model.graph:
        depths[node] = max((depths.get(before, 0) for before in node.predecessors()), default=0)
        is_product = node.domain == "" and node.op_type in ("MatMul", "Gemm")
        if is_product and depths[node] < _LONGEST_CHAIN and _is_small(node):
            chosen.append(node)
            depths[node] += 1
    for node in chosen:
        _replace(node)


def _is_small(node: ir.Node) -> bool:
    a, b, result = *node.inputs[:2], node.outputs[0]
    if not (a and b and a.shape and b.shape) or a.dtype != ir.DataType.FLOAT:
        return False
    if a.shape.rank() < 2 or b.shape.rank() < 2 or result.shape is None:
        return False
    length = a.shape[0 if node.attributes.get_int("transA") else -1]
    if not isinstance(length, int) or length == 0:
        return False
    count = math.prod(result.shape.numpy()) if result.shape.is_static() else math.inf
    return length <= _SHORT_SUM or count * length <= _MOST_MULTIPLICATIONS


def _replace(node: ir.Node) -> None:
    new = Spelling(node)

    def scaled(value: ir.Value, factor: str) -> ir.Value:
        number = node.attributes.get_float(factor, 1.0)
        return value if number == 1 else new.op("Mul", value, new.constant(number, "float32"))

    a, b = (
        new.op("Transpose", value, perm=[1, 0]) if node.attributes.get_int(flag) else value
        for value, flag in zip(node.inputs, ("transA", "transB"), strict=False)
    )
    columns, rows = (new.op("Unsqueeze", v, new.constant([i])) for v, i in ((a, -1), (b, -3)))
    terms = new.op("Mul", columns, rows)
    result = scaled(new.op("ReduceSum", terms, new.constant([-2]), keepdims=0), "alpha")
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        result = new.op("Add", result, scaled(node.inputs[2], "beta"))
    new.finish(result)
