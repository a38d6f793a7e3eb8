"""Rounds the operands of a float32 convolution of few channels, or of groups, to TF32.

    y = self.stem(image)        # 3 channels

    before: Conv
    after:  Conv of both operands, rounded to 10 bits

TensorRT-RTX's kernels for these cut the other bits off. That makes every result 0.07% too small, an
error 2.6 times that of rounding, which later layers do not average out.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.tf32_parts import rounded

_CHANNELS = (2, 3)
_ROUNDED = "rounded_conv"


@rule("Conv", fault=Fault.TRUNCATED_OPERANDS)
def rounded_operands(node: gs.Node, edit: Rewriter) -> Replacement:
    weights = query.constant(node.inputs[1])
    if weights is None or weights.dtype != np.float32 or query.has_tag(node.outputs[0], _ROUNDED):
        return None
    has_groups = node.attrs.get("group", 1) > 1 and weights.shape[1] > 1
    if weights.ndim != 4 or not (has_groups or weights.shape[1] in _CHANNELS):
        return None
    operands = [rounded(tensor, edit) for tensor in node.inputs[:2]]
    return edit.tagged(edit.copy(node, [*operands, *node.inputs[2:]])[0], _ROUNDED)
