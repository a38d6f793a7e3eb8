"""Takes a batch norm into the convolution before it.

    y = self.bn(self.conv(x))

    before: Conv, BatchNormalization
    after:  Conv with scaled weights and a bias

TensorRT-RTX would scale every output on every call. Folded in float32, the norm also costs half
precision no rounding of its own.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.build import Builder
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("BatchNormalization")
def fold_batch_norm(node: gs.Node, edit: Rewriter) -> Replacement:
    conv = query.producer(node.inputs[0], "Conv")
    if conv is None or node.attrs.get("training_mode") or len(node.outputs) > 1:
        return None
    product, weight = node.inputs[0], conv.inputs[1]
    # A weight that other layers share must stay one weight.
    if len(product.outputs) > 1 or edit.is_output(product) or len(weight.outputs) > 1:
        return None
    numbers = [*node.inputs[1:], *query.operands(conv)[1:]]
    if not all(isinstance(t, gs.Constant) and t.dtype == np.float32 for t in numbers):
        return None
    scale, shift, mean, variance, kernel, *bias = (tensor.values for tensor in numbers)
    factor = scale / np.sqrt(variance + np.float32(node.attrs.get("epsilon", 1e-5)))
    kernel = kernel * factor.reshape(-1, *[1] * (kernel.ndim - 1))
    shift = shift + (sum(bias) - mean) * factor
    own = Builder(edit.model, conv)
    result = own.copy(conv, [conv.inputs[0], kernel, *([shift] if shift.any() else [])])
    edit.nodes += own.nodes
    return result
