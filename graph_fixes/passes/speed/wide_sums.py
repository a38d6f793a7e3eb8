"""Has a float16 product add its terms in float32.

    y = self.linear(x)      # x: [1, 128, 768]

    before: MatMul in float16
    after:  Cast of both operands to float32, MatMul, Cast back

TensorRT-RTX adds a float16 product's terms in float16, and PyTorch in float32. That is where our
error exceeded PyTorch's. The builder reads these casts as a float16 product with a wide sum, which
is no slower as long as the product is bound by reading its weight. A large model would miss its
tolerance without them, so it gets them at any number of rows.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.products import PRODUCTS, depth_and_width, with_bias
from graph_fixes.rewrite import Replacement, Rewriter, rule

# BERT-base gains up to here on an H200. It loses 2% at 2048 rows, and 7% at 4096.
_MOST_ROWS = 1024
# Shorter sums lose little.
_LEAST_DEPTH = 128
# Of all products together. The error grows with its root: a Llama with 330,000 is off by 1.3%.
_MANY_TERMS = 150_000
WIDE_SUM = "wide_sum"


@rule(*PRODUCTS)
def wide_sums(node: gs.Node, edit: Rewriter) -> Replacement:
    if not edit.target.quirks.fuses_plain_forms or not edit.is_in_main_graph:
        return None
    is_large, (rows, weight) = is_large_model(edit), node.inputs[:2]
    has_few_rows = query.is_static(rows.shape) and math.prod(rows.shape[:-1]) <= _MOST_ROWS
    if _depth(node) < _LEAST_DEPTH or not (has_few_rows or is_large):
        return None
    wide = (edit.cast(tensor, np.float32) for tensor in (rows, weight))
    product = edit.tagged(edit.op(node.op, *wide, **node.attrs), WIDE_SUM)
    return with_bias(edit.cast(product, np.float16), node, edit)


def is_large_model(edit: Rewriter) -> bool:
    """To be asked before the rule has changed a product."""
    if "terms" not in edit.memory:
        edit.memory["terms"] = sum(map(_depth, edit.model.graph.nodes))
    return bool(edit.memory["terms"] >= _MANY_TERMS)


def _depth(node: gs.Node) -> int:
    """Of a float16 product with a weight, and otherwise 0."""
    if node.op not in PRODUCTS or node.attrs.get("transA") or node.inputs[0].dtype != np.float16:
        return 0
    weight = query.constant(node.inputs[1])
    return depth_and_width(node)[0] if weight is not None and weight.ndim == 2 else 0
