"""Keeps chains of tiny matrix products short.

    for _ in range(16):
        x = x @ x       # 4 x 4 or smaller

    before: MatMul, sixteen times
    after:  a CumSum over a new axis of one before every fourth

The builder fuses such products into one kernel, and its time doubles with each of them whose
operands both come from the chain. The scan changes no value, and ends the kernel.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.build import Builder
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule

# Up to this length of its sums, the builder takes a product for elementwise work.
SHORT_SUM = 4
_MOST_DOUBLINGS = 4


@rule(fault=Fault.DOUBLING_PRODUCTS)
def short_chains(node: gs.Node, edit: Rewriter) -> Replacement:
    doublings = edit.memory
    before = [doublings.get(tensor.name, 0) for tensor in query.operands(node)]
    count, result = 0 if node.op == "CumSum" else max(before, default=0), None
    if _is_tiny_product(node) and min(before) < _MOST_DOUBLINGS:
        count = max(count, min(before) + 1)
    elif _is_tiny_product(node):
        operands = {tensor.name: tensor for tensor in node.inputs}
        apart = {name: behind_a_scan(tensor, edit) for name, tensor in operands.items()}
        count, result = 1, edit.op("MatMul", *(apart[tensor.name] for tensor in node.inputs))
    doublings.update({tensor.name: count for tensor in node.outputs})
    return result


def _is_tiny_product(node: gs.Node) -> bool:
    if node.op != "MatMul" or node.inputs[0].dtype not in query.FLOAT_TYPES:
        return False
    length = (node.inputs[0].shape or [None])[-1]
    return isinstance(length, int) and length <= SHORT_SUM


def behind_a_scan(tensor: gs.Tensor, edit: Builder) -> gs.Tensor:
    return edit.squeeze(edit.op("CumSum", edit.unsqueeze(tensor, -1), -1), -1)
