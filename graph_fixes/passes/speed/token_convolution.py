"""Spells a float16 convolution of one tap as a matrix product, where its pixels are tokens.

    tokens = self.proj_in(x).permute(0, 2, 3, 1).flatten(1, 2)      # as in a diffusion model
    y = self.proj_out(tokens.unflatten(1, sides).permute(0, 3, 1, 2))

    before: Conv, Transpose; or Transpose, Conv
    after:  MatMul, with the channels last

TensorRT-RTX otherwise keeps the tokens with their channels first, and each norm between the two
reads across them. A bucket goes without: it would hold the weights itself.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.products import CHANNELS_FIRST, CHANNELS_LAST, as_image, is_plain_convolution
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("Conv", "Transpose")
def token_convolution(node: gs.Node, edit: Rewriter) -> Replacement:
    if not (edit.target.quirks.fuses_plain_forms and edit.target.pinned_shapes):
        return None
    before = query.producer(node.inputs[0], "Conv", "Transpose")
    if before is None or len(before.outputs[0].outputs) != 1:
        return None
    if _mixes_channels(before) and node.attrs.get("perm") == CHANNELS_LAST and _is_normed(node):
        return _product(before, edit.transpose(before.inputs[0], CHANNELS_LAST), edit)
    is_of_tokens = before.attrs.get("perm") == CHANNELS_FIRST and _were_tokens(before.inputs[0])
    if is_of_tokens and _mixes_channels(node):
        return as_image(_product(node, before.inputs[0], edit), edit)
    return None


def _product(conv: gs.Node, pixels: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    (batch, filters, *sides), matrix = conv.outputs[0].shape, conv.inputs[1].values[..., 0, 0].T
    tokens = edit.op("MatMul", edit.reshape(pixels, batch, -1, len(matrix)), matrix)
    if (bias := query.operand(conv, 2)) is not None:
        tokens = edit.op("Add", tokens, bias)
    return edit.reshape(tokens, batch, *sides, filters)


def _mixes_channels(node: gs.Node) -> bool:
    """Whether it is a float16 convolution of fixed shapes that takes each pixel alone."""
    weight, shape = query.constant(query.operand(node, 1)), node.outputs[0].shape
    if node.op != "Conv" or weight is None or not query.is_static(shape) or 0 in shape:
        return False
    is_dense = not any(node.attrs.get("pads", ())) and set(node.attrs.get("strides", [1])) == {1}
    is_one_tap = weight.shape[2:] == (1, 1) and is_plain_convolution(node)
    return is_dense and is_one_tap and weight.dtype == np.float16


def _is_normed(node: gs.Node) -> bool:
    readers = node.outputs[0].outputs
    further = (own for each in readers if each.op == "Reshape" for own in each.outputs[0].outputs)
    return any(reader.op == "LayerNormalization" for reader in (*readers, *further))


def _were_tokens(pixels: gs.Tensor) -> bool:
    reshape = query.producer(pixels, "Reshape")
    return reshape is not None and query.rank(reshape.inputs[0]) == 3
