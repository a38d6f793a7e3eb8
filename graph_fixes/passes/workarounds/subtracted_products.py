"""Spells `c - a @ b` as `c + -(a @ b)`.

    real, imaginary = a @ c - b @ d, ...       # a product of complex numbers

    before: MatMul, Sub
    after:  MatMul, Neg, Add

TensorRT-RTX fuses the subtraction into the product. Beside an `a @ b - c` of the same dynamic sizes
it seems to run one as the other, and so flips a sign.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("Sub", fault=Fault.CONFUSED_SUBTRACTION)
def subtracted_products(node: gs.Node, edit: Rewriter) -> Replacement:
    first, product = node.inputs
    if not query.producer(product, "Einsum", "Gemm", "MatMul") or query.is_static(product.shape):
        return None
    return edit.op("Add", first, edit.op("Neg", product))
