"""Spells a float16 convolution of one tap as a matrix product, where its pixels become tokens.

    tokens = self.proj_in(x).permute(0, 2, 3, 1).flatten(1, 2)      # as in a diffusion model

    before: Conv, Transpose
    after:  Transpose, MatMul

TensorRT-RTX otherwise keeps the tokens with their channels first, and each norm after it reads
across them. A bucket goes without: it would hold the weights itself.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.products import is_plain_convolution
from graph_fixes.rewrite import Replacement, Rewriter, rule

_CHANNELS_LAST = [0, 2, 3, 1]


@rule("Transpose")
def token_convolution(node: gs.Node, edit: Rewriter) -> Replacement:
    conv, shape = query.producer(node.inputs[0], "Conv"), node.outputs[0].shape
    if not (edit.target.quirks.fuses_plain_forms and edit.target.pinned_shapes and conv):
        return None
    weight, is_alone = query.constant(conv.inputs[1]), len(conv.outputs[0].outputs) == 1
    if node.attrs.get("perm") != _CHANNELS_LAST or not is_alone or not query.is_static(shape):
        return None
    if weight is None or weight.dtype != np.float16 or not _takes_each_pixel_alone(conv):
        return None
    if 0 in shape or not any(map(_leads_to_a_norm, node.outputs[0].outputs)):
        return None
    pixels = edit.transpose(conv.inputs[0], _CHANNELS_LAST)
    tokens = edit.op(
        "MatMul", edit.reshape(pixels, shape[0], -1, weight.shape[1]), weight[..., 0, 0].T
    )
    if (bias := query.operand(conv, 2)) is not None:
        tokens = edit.op("Add", tokens, bias)
    return edit.reshape(tokens, *shape)


def _takes_each_pixel_alone(conv: gs.Node) -> bool:
    is_dense = not any(conv.attrs.get("pads", ())) and set(conv.attrs.get("strides", [1])) == {1}
    return is_dense and is_plain_convolution(conv) and tuple(conv.inputs[1].shape[2:]) == (1, 1)


def _leads_to_a_norm(node: gs.Node) -> bool:
    readers = node.outputs[0].outputs if node.op == "Reshape" else [node]
    return any(reader.op == "LayerNormalization" for reader in readers)
