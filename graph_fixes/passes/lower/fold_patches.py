"""Sums patches back into an image with a transposed convolution.

    image = F.fold(patches, (8, 10), 3, padding=1, stride=2)

    before: Col2Im
    after:  ConvTranspose, on each channel alone, with a kernel that puts each entry in its place

TensorRT has no Col2Im.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("Col2Im")
def fold_patches(node: gs.Node, edit: Rewriter) -> Replacement:
    patches, image, kernel = node.inputs[0], node.inputs[1], query.integers(node.inputs[2])
    if kernel is None or len(kernel) > 3 or patches.dtype is None:
        return edit.decline("its patches have more than three axes, or no fixed size")
    count, entries = len(kernel), math.prod(kernel)
    strides, dilations = (node.attrs.get(key, [1] * count) for key in ("strides", "dilations"))
    pads = node.attrs.get("pads", [0] * 2 * count)
    reach = np.multiply(dilations, np.subtract(kernel, 1)) + 1
    slack = edit.op("Add", image, np.add(pads[:count], pads[count:]) - reach)
    steps = edit.op("Add", edit.op("Div", slack, strides), 1)
    channels = edit.op("Div", edit.size(patches, 1), entries)
    grid = edit.reshape(patches, edit.product(edit.size(patches, 0), channels), entries, steps)
    places = edit.const(np.eye(entries).reshape(entries, 1, *kernel), patches.dtype)
    summed = edit.op("ConvTranspose", grid, places, strides=strides, dilations=dilations)
    # The last patch may end before the image does.
    summed = edit.op("Pad", summed, [0] * (count + 4) + strides)
    ends = edit.op("Add", image, pads[:count])
    cut = edit.op("Slice", summed, pads[:count], ends, list(range(2, count + 2)))
    return edit.reshape(cut, edit.size(patches, 0), channels, image)
