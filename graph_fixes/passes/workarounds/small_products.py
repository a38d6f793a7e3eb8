"""Spells small float32 matrix products as sums.

    moved = points @ pose       # [n, 4] by [4, 4]

    before: MatMul
    after:  Mul, ReduceSum

TensorRT-RTX rounds a product's operands to 10 bits (TF32), whatever its flags say. That moves a
point at coordinate 1000 by half a unit. Where a product is small, tensor cores gain nothing.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.passes.speed.wide_sums import WIDE_SUM
from graph_fixes.products import PRODUCTS, scaled, with_bias
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule

# Sums this short are as fast at any size: transforms of points and colours.
_SHORT_SUM = 4
# With fixed shapes, this many multiplications take no longer than launching a kernel.
_MOST_MULTIPLICATIONS = 2**17
# The builder fuses such sums into each other, and its time grows exponentially with their chain.
_LONGEST_CHAIN = 2
_SUM = "small_product"


@rule(fault=Fault.ALWAYS_TF32)
def small_products(node: gs.Node, edit: Rewriter) -> Replacement:
    if not edit.is_in_main_graph:
        return None
    depth = max((edit.memory.get(tensor.name, 0) for tensor in node.inputs), default=0)
    is_chosen = node.op in PRODUCTS and depth < _LONGEST_CHAIN and _is_small(node)
    for tensor in node.outputs:
        edit.memory[tensor.name] = depth + (is_chosen or query.has_tag(tensor, _SUM))
    if not is_chosen:
        return None
    a, b = (
        edit.transpose(tensor, [1, 0]) if node.attrs.get(flag) else tensor
        for tensor, flag in zip(node.inputs, ("transA", "transB"), strict=False)
    )
    terms = edit.op("Mul", edit.unsqueeze(a, -1), edit.unsqueeze(b, -3))
    total = edit.tagged(edit.reduce("ReduceSum", terms, [-2]), _SUM)
    return with_bias(scaled(total, node.attrs.get("alpha", 1.0), edit), node, edit)


def _is_small(node: gs.Node) -> bool:
    (a, b), result = node.inputs[:2], node.outputs[0]
    if a.dtype != np.float32 or any((query.rank(tensor) or 0) < 2 for tensor in (a, b, result)):
        return False
    is_cast = query.producer(b, "Cast") and isinstance(b.inputs[0].inputs[0], gs.Constant)
    if is_cast or query.has_tag(result, WIDE_SUM):
        return False  # TF32 holds half-precision operands exactly.
    length = a.shape[0 if node.attrs.get("transA") else -1]
    if not isinstance(length, int) or length == 0:
        return False
    count = math.prod(result.shape) if query.is_static(result.shape) else math.inf
    return length <= _SHORT_SUM or count * length <= _MOST_MULTIPLICATIONS
