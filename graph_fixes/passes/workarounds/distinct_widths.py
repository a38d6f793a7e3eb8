"""Keeps short matrix products of different depths from having one width.

    y = self.narrow(a) + self.deep(b)       # Linear(16, 32) and Linear(32, 32)

    before: MatMul
    after:  MatMul with spare columns of zeros, Slice

For some dynamic numbers of rows, TensorRT-RTX runs one product with the other's depth, and so reads
the wrong elements. This tells the two apart where `distinct_rows` does not reach, as in a loop.
"""

from __future__ import annotations

import collections

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes.model import Model
from graph_fixes.products import PRODUCTS, depth_and_width, has_dynamic_rows, with_bias
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Changes, Pass, Replacement, Rewriter, rule
from graph_fixes.target import Target

_DEEPEST = 256
# Rows stay aligned for tensor cores.
_STEP = 8


def _run(model: Model, target: Target) -> Changes:
    spare_columns = _spare_columns(model)

    @rule(*PRODUCTS)
    def widen(node: gs.Node, edit: Rewriter) -> Replacement:
        if node.name not in spare_columns:
            return None
        rows, weight = node.inputs[:2]
        shape, axis = list(weight.shape), 0 if node.attrs.get("transB") else 1
        shape[axis] = spare_columns[node.name]
        wider = edit.op("Concat", weight, np.zeros(shape, weight.dtype), axis=axis)
        product = edit.op(node.op, rows, wider, **node.attrs)
        return with_bias(edit.slice(product, -1, 0, weight.shape[axis]), node, edit)

    return widen.run(model, target) if spare_columns else []


distinct_widths = Pass("distinct_widths", _run, Fault.CONFUSED_PRODUCTS)


def _spare_columns(model: Model) -> dict[str, int]:
    """By node name."""
    by_width: dict[int, dict[int, list[str]]] = collections.defaultdict(dict)
    for node in filter(has_dynamic_rows, model.nodes()):
        if isinstance(node.inputs[1], gs.Constant):
            depth, width = depth_and_width(node)
            by_width[width].setdefault(depth, []).append(node.name)
    taken, spare = set(by_width), {}
    for width, by_depth in by_width.items():
        short = [names for depth, names in by_depth.items() if depth <= _DEEPEST]
        # The commonest depth stays as it is.
        for names in sorted(short, key=len, reverse=True)[1:]:
            wider = width
            while wider in taken:
                wider += _STEP
            taken.add(wider)
            spare.update(dict.fromkeys(names, wider - width))
    return spare
