"""Keeps 1 x 1 convolutions of a dynamic size from becoming matrix products, on the parser's copy.

TensorRT-RTX 1.5 turns the wider ones into products, and with dynamic sizes then adds the bias and
the activation in a kernel of their own. A dilation means nothing to a single tap, and prevents it.
"""

from __future__ import annotations

import onnx_ir as ir

NAME = "pointwise_convolutions"
# Input channels x output channels. Narrower ones stay convolutions anyway.
_NARROWEST = 2**17


def pointwise_convolutions(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if node.domain == "" and node.op_type == "Conv" and _is_wide_and_dynamic(node):
            node.attributes.add(ir.AttrInt64s("dilations", [2, 2]))


def _is_wide_and_dynamic(node: ir.Node) -> bool:
    image, weight = (value.shape if value else None for value in node.inputs[:2])
    if image is None or image.is_static() or weight is None or not weight.is_static():
        return False
    filters, channels, *taps = weight.numpy()
    if node.attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
        return False
    is_plain = node.attributes.get_int("group", 1) == 1 and taps == [1, 1]
    return is_plain and filters * channels >= _NARROWEST
