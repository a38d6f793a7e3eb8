"""Spells `c - a @ b` as `c + -(a @ b)`, on the parser's copy of the graph.

TensorRT-RTX 1.5 fuses the subtraction into the product. Beside an `a @ b - c` of the same dynamic
sizes it seems to run one as the other: a product of complex numbers, which has both, flips a sign.
"""

from __future__ import annotations

import onnx_ir as ir

from bridge.builder.spelling import Spelling

NAME = "subtracted_products"


def subtracted_products(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if node.domain == "" and node.op_type == "Sub" and _is_dynamic_product(node.inputs[1]):
            new = Spelling(node)
            new.finish(new.op("Add", node.inputs[0], new.op("Neg", node.inputs[1])))


def _is_dynamic_product(value: ir.Value | None) -> bool:
    if value is None or (node := value.producer()) is None:
        return False
    is_fixed = value.shape is not None and value.shape.is_static()
    return node.op_type in ("Einsum", "Gemm", "MatMul") and not is_fixed
