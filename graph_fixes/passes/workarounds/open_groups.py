"""Spells out a group norm whose channels do not come last in memory.

    y = self.norm(x)        # x is an input, or comes from no convolution

    before: Reshape to groups, InstanceNormalization
    after:  Reshape to groups, and the mean and the variance in float32

TensorRT-RTX has a kernel for it that it builds for RTX cards alone, so the plan does not load on
Hopper. After a convolution it takes another kernel, which loads anywhere.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.products import AS_PRODUCT
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule

_KEEP_LAYOUT = query.ELEMENTWISE | {"AveragePool", "Concat", "MaxPool", "Pad", "Resize"}


@rule(fault=Fault.MISSING_GROUP_NORM)
def open_groups(node: gs.Node, edit: Rewriter) -> Replacement:
    # It has the tensors that lie as a convolution writes them.
    is_last = any(tensor.name in edit.memory for tensor in node.inputs)
    if _writes_channels_last(node) or (is_last and node.op in _KEEP_LAYOUT):
        edit.memory[node.outputs[0].name] = True
    if node.op != "InstanceNormalization" or query.rank(node.inputs[0]) != 3:
        return None
    reshape = query.producer(node.inputs[0], "Reshape")
    if reshape is None or reshape.inputs[0].name in edit.memory:
        return None
    groups, scale, bias = (edit.cast(tensor, np.float32) for tensor in node.inputs)
    centred = edit.op("Sub", groups, _mean(groups, edit))
    variance = _mean(edit.op("Mul", centred, centred), edit)
    spread = edit.op("Sqrt", edit.op("Add", variance, node.attrs.get("epsilon", 1e-5)))
    scaled = edit.op("Mul", edit.op("Div", centred, spread), edit.unsqueeze(scale, 1))
    return edit.cast(edit.op("Add", scaled, edit.unsqueeze(bias, 1)), node.inputs[0].dtype)


def _writes_channels_last(node: gs.Node) -> bool:
    """A convolution does, also where a pass has spelled it as a product."""
    is_spelled = node.op == "Transpose" and query.has_tag(node.outputs[0], AS_PRODUCT)
    return is_spelled or node.op in ("Conv", "ConvTranspose")


def _mean(groups: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    return edit.reduce("ReduceMean", groups, [2], keepdims=True)
