"""Computing nodes whose inputs are constants, with ONNX's reference operators."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs
from onnx.reference import ReferenceEvaluator

from graph_fixes import query

# Folding these would undo the model's quantization.
_NEVER = query.RANDOM | {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}


def evaluate_node(
    node: gs.Node, inputs: Mapping[str, np.ndarray], opset: int
) -> list[np.ndarray] | None:
    """The node's outputs, or None where they cannot or must not be computed ahead."""
    if node.op in _NEVER or query.has_subgraphs(node) or any(t.dtype is None for t in node.outputs):
        return None
    try:
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(query.node_proto(node), opsets={"": opset})
            results = evaluator.run(None, dict(inputs))
        return [np.asarray(r, t.dtype) for r, t in zip(results, node.outputs, strict=True)]
    except Exception:  # The reference lacks some operators and types; the node then simply stays.
        return None


def evaluate(tensor: gs.Tensor, opset: int) -> np.ndarray | None:
    """The value of a tensor that is computed from constants alone."""
    known: dict[str, np.ndarray] = {}
    pending = [tensor]
    while pending:
        current = pending[-1]
        if isinstance(current, gs.Constant):
            known[current.name] = current.values
        if current.name in known:
            pending.pop()
            continue
        node = query.producer(current)
        if node is None:
            return None
        inputs = query.operands(node)
        if missing := [t for t in inputs if t.name not in known]:
            pending += missing
            continue
        results = evaluate_node(node, {t.name: known[t.name] for t in inputs}, opset)
        if results is None:
            return None
        known.update(zip((t.name for t in node.outputs), results, strict=True))
    return known[tensor.name]
