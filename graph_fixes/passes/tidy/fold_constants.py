"""Computes ahead what does not depend on the inputs.

    y = x.view(x.size(0), x.size(1) // 2, 2) @ self.weight.T       # size(1) is fixed

    before: Shape, Gather and Div for the size; Transpose of the weight
    after:  two constants

TensorRT wants constants where exporters leave arithmetic. Folding never makes the model much
larger: a weight that other nodes read stays one weight, and a scalar is not expanded into a table.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.evaluate import evaluate_node
from graph_fixes.infer import infer, is_described
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.sizes import sizes

# Elements that a fold may add to the model.
_ALLOWANCE = 1024


@rule()
def fold_constants(node: gs.Node, edit: Rewriter) -> Replacement:
    # In the same walk, so that a chain of shapes and constants resolves in one round.
    if not all(map(is_described, node.outputs)):
        infer(node, edit.model)
    if node.op == "Identity":
        return None
    inputs = query.operands(node)
    if all(isinstance(tensor, gs.Constant) for tensor in inputs):
        return _folded(node, inputs, edit)
    result = node.outputs[0]
    if node.op == "Size" and query.is_static(inputs[0].shape):
        return edit.const(math.prod(inputs[0].shape), np.int64)
    if len(node.outputs) == 1 and (known := sizes(result)) is not None:
        numbers = [size.number for size in known if size.number is not None]
        if len(numbers) == len(known):
            return edit.const(np.reshape(numbers, result.shape), result.dtype)
    return None


def _folded(node: gs.Node, inputs: list[gs.Tensor], edit: Rewriter) -> Replacement:
    freed = sum(t.values.size for t in inputs if all(reader is node for reader in t.outputs))
    known = (math.prod(t.shape) for t in node.outputs if query.is_static(t.shape))
    if sum(known) > freed + _ALLOWANCE:
        return None
    results = evaluate_node(node, {t.name: t.values for t in inputs}, edit.model.opset)
    if results is None or sum(result.size for result in results) > freed + _ALLOWANCE:
        return None
    return [edit.const(result) for result in results]
