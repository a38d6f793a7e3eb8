"""Has a float16 product of few rows add its terms in float32.

    y = self.linear(x)      # x: [1, 128, 768]

    before: MatMul in float16
    after:  Cast of both operands to float32, MatMul, Cast back

TensorRT-RTX adds a float16 product's terms in float16, and PyTorch in float32. That is where our
error exceeded PyTorch's. The builder reads these casts as a float16 product with a wide sum, which
is no slower as long as the product is bound by reading its weight.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.products import PRODUCTS, with_bias
from graph_fixes.rewrite import Replacement, Rewriter, rule

# BERT-base gains up to here on an H200. It loses 2% at 2048 rows, and 7% at 4096.
_MOST_ROWS = 1024
# Shorter sums lose little.
_LEAST_DEPTH = 128
WIDE_SUM = "wide_sum"


@rule(*PRODUCTS)
def wide_sums(node: gs.Node, edit: Rewriter) -> Replacement:
    rows, weight = node.inputs[:2]
    if not edit.target.quirks.fuses_plain_forms or not edit.is_in_main_graph:
        return None
    if rows.dtype != np.float16 or query.constant(weight) is None or len(weight.shape) != 2:
        return None
    if not query.is_static(rows.shape) or node.attrs.get("transA"):
        return None
    if math.prod(rows.shape[:-1]) > _MOST_ROWS or rows.shape[-1] < _LEAST_DEPTH:
        return None
    wide = (edit.cast(tensor, np.float32) for tensor in (rows, weight))
    product = edit.tagged(edit.op(node.op, *wide, **node.attrs), WIDE_SUM)
    return with_bias(edit.cast(product, np.float16), node, edit)
