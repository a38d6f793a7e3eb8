"""Leaves each recurrent layer as one node with plain weights and a free length.

    y, (h, c) = nn.LSTM(60, 128, bidirectional=True)(x)

    before: Slice and Concat chains that turn PyTorch's gates (i, f, g, o) into ONNX's (i, o, f, c),
            LSTM, Transpose, and a Reshape that may hold the example's length
    after:  LSTM with W, R and B as initializers, Transpose, Reshape to [0, 0, width]

TensorRT would otherwise carry the chains into the loop, and the frozen length fails at every other
size. GRU and RNN nodes get the same.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.evaluate import evaluate
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.sizes import sizes

RECURRENT = ("LSTM", "GRU", "RNN")
_WEIGHTS = (1, 2, 3)


@rule(*RECURRENT, "Reshape")
def lstm_weights(node: gs.Node, edit: Rewriter) -> Replacement:
    return _free_length(node, edit) if node.op == "Reshape" else _plain_weights(node, edit)


def _plain_weights(node: gs.Node, edit: Rewriter) -> Replacement:
    inputs = list(node.inputs)
    for index in _WEIGHTS:
        weight = query.operand(node, index)
        if isinstance(weight, gs.Variable):
            # A layer that is called twice keeps one copy of its weights.
            if weight.name not in edit.memory:
                values = evaluate(weight, edit.model.opset)
                edit.memory[weight.name] = weight if values is None else edit.const(values)
            inputs[index] = edit.memory[weight.name]
    if all(new is old for new, old in zip(inputs, node.inputs, strict=True)):
        return None
    return edit.copy(node, inputs)


def _free_length(reshape: gs.Node, edit: Rewriter) -> Replacement:
    """Match the Reshape that joins the directions: [a, b, directions, hidden] to [a, b, width]."""
    steps = reshape.inputs[0]
    transpose = query.producer(steps, "Transpose")
    if not transpose or not query.producer(transpose.inputs[0], *RECURRENT):
        return None
    wanted = sizes(reshape.inputs[1])
    if query.rank(steps) != 4 or not query.is_static(steps.shape[2:]) or len(wanted or ()) != 3:
        return None
    assert wanted is not None
    width = steps.shape[2] * steps.shape[3]
    order = transpose.attrs.get("perm", [])
    if wanted[2].number not in (width, -1) or order[2:] != [1, 3]:
        return None
    time = order.index(0)
    is_frozen = (wanted[time].number or 0) > 0 and not isinstance(steps.shape[time], int)
    # With the batch kept too, the Reshape runs at the frozen length alone: nothing else changes.
    keeps_batch = query.same_dim(wanted[1 - time].dim, steps.shape[1 - time])
    if not is_frozen or not keeps_batch or wanted[2].number != width:
        return None
    _forget_shapes_from(reshape.outputs[0])
    return edit.op("Reshape", steps, [0, 0, width])


def _forget_shapes_from(tensor: gs.Tensor) -> None:
    """The frozen length was inferred into every later shape."""
    pending, seen = [tensor], set()
    while pending:
        current = pending.pop()
        if current.name not in seen and not current.is_empty():
            seen.add(current.name)
            current.shape = None if current.shape is None else [None] * len(current.shape)
            pending += [result for reader in current.outputs for result in reader.outputs]
