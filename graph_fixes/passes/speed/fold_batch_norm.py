"""Takes a batch norm into the convolution before it.

    y = self.bn(self.conv(x))
    y = self.conv(x) * scale + shift        # a frozen norm, as detectors have

    before: Conv, then BatchNormalization, or Mul and Add with a constant for each channel
    after:  Conv with scaled weights and a bias

TensorRT-RTX would scale every output on every call. Folded in float32, the norm also costs half
precision no rounding of its own.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import quantized, query
from graph_fixes.build import Builder
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("BatchNormalization", "Add")
def fold_batch_norm(node: gs.Node, edit: Rewriter) -> Replacement:
    scaling = query.producer(node.inputs[0], "Mul") if node.op == "Add" else node
    conv = query.producer(scaling.inputs[0], "Conv") if scaling else None
    if not scaling or not conv or node.attrs.get("training_mode") or len(node.outputs) > 1:
        return None
    if conv.name.startswith(quantized.ON_LEVELS):
        return None
    between, weight = (node.inputs[0], scaling.inputs[0]), conv.inputs[1]
    # A weight that other layers share must stay one weight.
    if any(len(t.outputs) > 1 or edit.is_output(t) for t in (*between, weight)):
        return None
    own = [*scaling.inputs[1:], *(node.inputs[1:] if node is not scaling else ())]
    numbers = [*own, *query.operands(conv)[1:]]
    if not all(isinstance(t, gs.Constant) and t.dtype == np.float32 for t in numbers):
        return None
    kernel, *bias = (tensor.values for tensor in numbers[len(own) :])
    if node is scaling:
        scale, shift, mean, variance = (tensor.values for tensor in own)
        factor = scale / np.sqrt(variance + np.float32(node.attrs.get("epsilon", 1e-5)))
    elif all(_is_by_channel(tensor.values, kernel) for tensor in own):
        (factor, shift), mean = (tensor.values.reshape(-1) for tensor in own), 0
    else:
        return None
    kernel = kernel * factor.reshape(-1, *[1] * (kernel.ndim - 1))
    shift = shift + (sum(bias) - mean) * factor
    like_conv = Builder(edit.model, conv)
    result = like_conv.copy(conv, [conv.inputs[0], kernel, *([shift] if shift.any() else [])])
    edit.nodes += like_conv.nodes
    return result


def _is_by_channel(values: np.ndarray, kernel: np.ndarray) -> bool:
    wanted = (len(kernel), *[1] * (kernel.ndim - 2))
    return values.shape in (wanted, (1, *wanted))
