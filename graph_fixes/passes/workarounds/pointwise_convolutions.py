"""Keeps 1 x 1 convolutions of a dynamic size from becoming matrix products.

    y = F.relu(nn.Conv2d(1024, 256, 1)(x))

    before: Conv
    after:  Conv with a dilation, which means nothing to a single tap

TensorRT-RTX turns the wider ones into products, and with dynamic sizes then adds the bias and the
activation in a kernel of their own. It leaves a dilated one alone.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule

# Input channels x output channels. Narrower ones stay convolutions anyway.
_NARROWEST = 2**17
_DILATIONS = [2, 2]


@rule("Conv", fault=Fault.UNFUSED_POINTWISE)
def pointwise_convolutions(node: gs.Node, edit: Rewriter) -> Replacement:
    image, weight = (tensor.shape for tensor in node.inputs[:2])
    if image is None or query.is_static(image) or not query.is_static(weight):
        return None
    filters, channels, *taps = weight
    is_plain = node.attrs.get("group", 1) == 1 and node.attrs.get("auto_pad", "NOTSET") == "NOTSET"
    is_wide = taps == [1, 1] and filters * channels >= _NARROWEST
    if not is_plain or not is_wide or node.attrs.get("dilations") == _DILATIONS:
        return None
    return edit.op("Conv", *node.inputs, **{**node.attrs, "dilations": _DILATIONS})
