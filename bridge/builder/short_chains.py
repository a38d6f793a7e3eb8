"""Keeps chains of tiny matrix products short, on the parser's copy of the graph.

    for _ in range(16):
        x = x @ x       # 4 x 4 or smaller

The builder fuses such products into one kernel, and its time doubles with each of them whose
operands both come from the chain. A scan over an axis of one changes no value, and ends the kernel.
"""

from __future__ import annotations

import onnx_ir as ir

from bridge.builder.spelling import Spelling

# Up to this length of its sums, the builder takes a product for elementwise work.
_SHORT_SUM = 4
_MOST_DOUBLINGS = 4


def short_chains(model: ir.Model) -> None:
    doublings: dict[ir.Node | None, int] = {}
    for node in list(model.graph):
        before = [doublings.get(value.producer(), 0) for value in node.inputs if value is not None]
        doublings[node] = max(before, default=0)
        if not _is_tiny_product(node):
            continue
        if min(before) < _MOST_DOUBLINGS:
            doublings[node] = max(*before, min(before) + 1)
            continue
        new = Spelling(node)
        apart = {value: _behind_a_scan(value, new) for value in dict.fromkeys(node.inputs)}
        result = new.op("MatMul", *(apart[value] for value in node.inputs))
        new.finish(result)
        doublings[result.producer()] = 1


def _is_tiny_product(node: ir.Node) -> bool:
    if node.domain or node.op_type != "MatMul":
        return False
    left = node.inputs[0]
    if not (left and left.shape and left.dtype and left.dtype.is_floating_point()):
        return False
    return isinstance(left.shape[-1], int) and left.shape[-1] <= _SHORT_SUM


def _behind_a_scan(value: ir.Value | None, new: Spelling) -> ir.Value:
    last = new.constant([-1])
    return new.op(
        "Squeeze", new.op("CumSum", new.op("Unsqueeze", value, last), new.constant(-1)), last
    )
