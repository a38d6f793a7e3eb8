"""Keeps TensorRT from sampling a grid by the nearest pixel when asked to interpolate.

    warped = F.grid_sample(image, grid)

    before: GridSample with mode="linear"
    after:  GridSample with no mode, which means the same in ONNX

TensorRT-RTX knows the mode by its name before opset 20, "bilinear", and takes a name that it does
not know as "nearest". Its default is right.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("GridSample", fault=Fault.LINEAR_GRID_SAMPLE)
def grid_sample(node: gs.Node, edit: Rewriter) -> Replacement:
    if node.attrs.get("mode") != "linear":
        return None
    attrs = {key: value for key, value in node.attrs.items() if key != "mode"}
    return edit.op("GridSample", *node.inputs, **attrs)
