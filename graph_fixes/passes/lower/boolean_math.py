"""Does arithmetic on booleans in int32.

    mask.any(1);  a + b;  torch.where(pick, a, b);  mask.argmax()       # all on bool

    before: ReduceMax, Add, Where, ArgMax and the like, on bool
    after:  Cast to int32, the operator, Cast back; Where becomes And, Or and Not

TensorRT has only logic and data movement for booleans, and onnxruntime has no Where for them.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule

_LOGIC = {
    "Add": "Or",
    "BitwiseAnd": "And",
    "BitwiseNot": "Not",
    "BitwiseOr": "Or",
    "BitwiseXor": "Xor",
    "Mul": "And",
}
_COUNTING = ("ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_KEEPING = "Abs Clip CumSum Einsum MatMul Max MaxPool Min Pow Relu Sign Sub Sum TopK".split()


@rule("Where", *_LOGIC, *_COUNTING, *_KEEPING, *query.REDUCTIONS)
def boolean_math(node: gs.Node, edit: Rewriter) -> Replacement:
    values = node.inputs[1:] if node.op == "Where" else node.inputs[:1]
    if any(tensor.dtype != np.bool_ for tensor in values):
        return None
    if node.op == "Where":
        condition, chosen, other = node.inputs
        otherwise = edit.op("And", edit.op("Not", condition), other)
        return edit.op("Or", edit.op("And", condition, chosen), otherwise)
    if node.op in _LOGIC:
        return edit.op(_LOGIC[node.op], *node.inputs)
    inputs = [edit.cast(t, np.int32) if t.dtype == np.bool_ else t for t in node.inputs]
    first, *others = edit.copy(node, inputs)
    if node.op == "ReduceMax":  # Of no elements it is the lowest integer, which must be false.
        return edit.op("Greater", first, 0)
    return [first if node.op in _COUNTING else edit.cast(first, np.bool_), *others]
