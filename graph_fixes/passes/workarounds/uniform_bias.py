"""Takes one number that is added to a 1-D convolution into its bias.

    y = self.conv1d(x) + 1          # or + torch.zeros_like(...), as in WaveNet with no speaker

    before: Conv, then Add or Sub of a constant that is the same everywhere
    after:  Conv with that number in its own bias

TensorRT-RTX makes a bias of three axes from it, on which its builder fails.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("Add", "Sub", fault=Fault.UNIFORM_BIAS)
def uniform_bias(node: gs.Node, edit: Rewriter) -> Replacement:
    for own, other in [node.inputs, node.inputs[::-1]][: 1 + (node.op == "Add")]:
        conv, number = query.producer(own, "Conv"), _number(other)
        kernel = conv.inputs[1].shape if conv else None
        if not conv or number is None or not query.is_static(kernel) or len(kernel or ()) != 3:
            continue
        bias = edit.const(
            [number if node.op == "Add" else -number] * conv.inputs[1].shape[0], own.dtype
        )
        if (given := query.operand(conv, 2)) is not None:
            values = query.constant(given)
            bias = edit.op("Add", given, bias) if values is None else values + bias.values
        (result,) = edit.copy(conv, [*conv.inputs[:2], bias])
        is_whole = query.same_shape(own.shape, node.outputs[0].shape)
        return result if is_whole else edit.op("Expand", result, edit.shape(other))
    return None


def _number(tensor: gs.Tensor) -> float | None:
    """That fills the tensor."""
    while move := query.producer(tensor, "Cast", "Expand"):
        if move.inputs[0].dtype not in query.FLOAT_TYPES:
            return None
        tensor = move.inputs[0]
    if fill := query.producer(tensor, "ConstantOfShape"):
        return query.scalar(fill.attrs["value"]) if "value" in fill.attrs else 0
    return query.scalar(tensor)
