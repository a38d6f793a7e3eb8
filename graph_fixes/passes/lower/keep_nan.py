"""Lets NaN win a maximum or minimum, as it does in PyTorch.

    x.amax(1);  x.argmin(1);  torch.maximum(a, b)       # with NaN among the values

    before: ReduceMax, ReduceMin, ArgMax, ArgMin; Max or Min of two tensors; Clip
    after:  the same on values in which NaN is the extreme, and NaN again where there was one;
            a comparison and Where; Max and Min

TensorRT-RTX passes over NaN, and so hides that something went wrong earlier. Max and Min keep a
NaN in their first input, so they stay where the second is a constant. The Clip of a
convolution's result stays too, since the two fuse.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule

_ACTIVATION = (
    *query.UNARY,
    *"Add BatchNormalization Clip Concat MaxPool Mul Pad PRelu".split(),
    "Squeeze",
    "Unsqueeze",
)


@rule("ArgMax", "ArgMin", "Clip", "Max", "Min", "ReduceMax", "ReduceMin")
def keep_nan(node: gs.Node, edit: Rewriter) -> Replacement:
    first, is_largest = node.inputs[0], node.op.endswith("Max")
    if first.dtype is None or first.dtype not in query.FLOAT_TYPES:
        return None
    if node.op == "Clip":
        bounds = [query.operand(node, index) for index in (1, 2)]
        if any(bound is None for bound in bounds) or follows_a_convolution(first):
            return None
        return edit.op("Min", edit.op("Max", first, bounds[0]), bounds[1])
    if node.op in ("Max", "Min"):
        if len(node.inputs) != 2 or isinstance(node.inputs[1], gs.Constant):
            return None
        wins = edit.op("Greater" if is_largest else "Less", *node.inputs)
        return edit.op("Where", edit.op("Or", wins, edit.op("IsNaN", first)), *node.inputs)
    if has_nan_replaced(first) or _is_subtracted(node, edit):
        return None
    if node.op.startswith("Arg"):
        return edit.copy(node, [nan_as_extreme(first, edit, largest=is_largest)])
    is_nan, rest = edit.op("IsNaN", first), node.inputs[1:]
    (extreme,) = edit.copy(node, [edit.op("Where", is_nan, 0, first), *rest])
    found = edit.op("ReduceMax", edit.cast(is_nan, np.int32), *rest, **node.attrs)
    return edit.op("Where", edit.op("Greater", found, 0), np.nan, extreme)


def nan_as_extreme(values: gs.Tensor, edit: Rewriter, *, largest: bool) -> gs.Tensor:
    """NaN becomes infinity, and infinity steps aside to the last finite value."""
    sign = 1 if largest else -1
    finite = edit.op(
        "Min" if largest else "Max", values, sign * float(ml_dtypes.finfo(values.dtype).max)
    )
    return edit.op("Where", edit.op("IsNaN", values), sign * np.inf, finite)


def has_nan_replaced(values: gs.Tensor) -> bool:
    where = query.producer(values, "Where")
    filler = query.scalar(where.inputs[1]) if where else None
    return bool(where and filler is not None and query.producer(where.inputs[0], "IsNaN"))


def follows_a_convolution(values: gs.Tensor) -> bool:
    while node := query.producer(values, *_ACTIVATION):
        values = node.inputs[0]
    return query.producer(values, "Conv", "ConvTranspose") is not None


def _is_subtracted(node: gs.Node, edit: Rewriter) -> bool:
    """As in a softmax, where the NaN spreads by itself and TensorRT fuses the plain form."""
    source, result = node.inputs[0], node.outputs[0]
    return not edit.is_output(result) and all(
        reader.op == "Sub" and reader.inputs[0] is source and _feeds_exp(reader)
        for reader in result.outputs
    )


def _feeds_exp(difference: gs.Node) -> bool:
    return any(reader.op == "Exp" for reader in difference.outputs[0].outputs)
