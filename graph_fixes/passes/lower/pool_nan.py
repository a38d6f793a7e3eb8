"""Lets NaN win a max pooling, and keeps a window of minus infinity at minus infinity.

    y = F.max_pool1d(x, 2)      # x holds NaN

    before: MaxPool, GlobalMaxPool
    after:  the same on the values, and again on a code that says which of the two a window holds

Runtimes pass over NaN, and start from the lowest finite value. The pooling of a convolution's
activations stays as it is, since there a second one would slow every common image network.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.passes.lower.keep_nan import follows_a_convolution, has_nan_replaced
from graph_fixes.rewrite import Replacement, Rewriter, rule

_NAN_CODE = 2


@rule("GlobalMaxPool", "MaxPool")
def pool_nan(node: gs.Node, edit: Rewriter) -> Replacement:
    source = node.inputs[0]
    if source.dtype is None or source.dtype not in query.FLOAT_TYPES:
        return None
    if any(map(edit.is_used, node.outputs[1:])) or has_nan_replaced(source):
        return None
    if follows_a_convolution(source):
        return None
    is_nan = edit.op("IsNaN", source)
    is_number = edit.cast(edit.op("Greater", source, -np.inf), source.dtype)
    largest, code = (
        edit.op(node.op, edit.op("Where", is_nan, *choices), **node.attrs)
        for choices in ((0, source), (_NAN_CODE, is_number))
    )
    result = edit.op("Where", edit.op("Less", code, 1), -np.inf, largest)
    return edit.op("Where", edit.op("Equal", code, _NAN_CODE), np.nan, result)
