"""Does arithmetic on booleans in int32.

    mask.any(1);  a + b;  torch.where(pick, a, b);  mask.argmax()       # all on bool

    before: ReduceMax, Add, Where, ArgMax and the like, on bool
    after:  Cast to int32, the operator, Cast back; Where becomes And, Or and Not

TensorRT has only logic and data movement for booleans, and onnxruntime has no Where for them.
And and Or with a constant go too, since they crash the builder of TensorRT-RTX 1.6.
"""

from __future__ import annotations

import itertools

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
_COUNTING = "ArgMax ArgMin Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual".split()
_KEEPING = "Abs Clip CumSum Einsum MatMul Max MaxPool Min Pow Relu Sign Sub Sum TopK".split()


@rule("And", "Or", "Where", *_LOGIC, *_COUNTING, *_KEEPING, *query.REDUCTIONS)
def boolean_math(node: gs.Node, edit: Rewriter) -> Replacement:
    values = node.inputs[1:] if node.op == "Where" else node.inputs[:1]
    if any(tensor.dtype != np.bool_ for tensor in values):
        return None
    if node.op == "Where":
        return _choice(node, edit)
    if node.op in ("And", "Or"):
        return _without_constant(node, edit)
    if node.op in _LOGIC:
        return edit.op(_LOGIC[node.op], *node.inputs)
    inputs = [edit.cast(t, np.int32) if t.dtype == np.bool_ else t for t in node.inputs]
    first, *others = edit.copy(node, inputs)
    if node.op == "ReduceMax":  # Of no elements it is the lowest integer, which must be false.
        return edit.op("Greater", first, 0)
    return [first if node.op in _COUNTING else edit.cast(first, np.bool_), *others]


def _choice(node: gs.Node, edit: Rewriter) -> gs.Tensor:
    condition, chosen, other = node.inputs
    opposite = edit.op("Not", condition)
    for (when, side), (unless, fixed) in itertools.permutations(
        [(condition, chosen), (opposite, other)]
    ):
        value = query.scalar(fixed)
        if value is None or len(fixed.shape) > (query.rank(condition) or 0):
            continue
        if (second := query.scalar(side)) is not None and second != value and not side.shape:
            return unless if value else when
        return edit.op("Or", unless, side) if value else edit.op("And", when, side)
    return edit.op("Or", edit.op("And", condition, chosen), edit.op("And", opposite, other))


def _without_constant(node: gs.Node, edit: Rewriter) -> Replacement:
    for values, fixed in itertools.permutations(node.inputs):
        value = query.scalar(fixed)
        if value is not None and len(fixed.shape) <= (query.rank(values) or 0):
            is_neutral = bool(value) == (node.op == "And")
            return values if is_neutral else edit.full(edit.shape(values), value, np.bool_)
    return None
