"""Spells a deep float16 convolution of a very small image as a matrix product.

    y = self.conv(x)        # x: [2, 1280, 8, 8], as at the bottom of a diffusion model

    before: Conv
    after:  Pad, a Slice for each tap, Concat, a MatMul of all taps at once, and their sum

TensorRT-RTX shares a convolution out by its results, which leaves most of the GPU idle here. The
taps make nine times as many. A bucket goes without: it would hold the weights itself.
"""

from __future__ import annotations

import itertools
import math

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.products import CHANNELS_LAST, as_image, is_plain_convolution, sum_of_parts
from graph_fixes.rewrite import Replacement, Rewriter, rule

# On an H200 it takes a quarter of the time at 128 pixels, and as long at 512.
_MOST_PIXELS, _LEAST_DEPTH = 128, 8192


@rule("Conv")
def few_pixels(node: gs.Node, edit: Rewriter) -> Replacement:
    image, weight, shape = node.inputs[0], query.constant(node.inputs[1]), node.outputs[0].shape
    if not (edit.target.quirks.fuses_plain_forms and edit.target.pinned_shapes):
        return None
    if weight is None or weight.dtype != np.float16 or weight.ndim != 4:
        return None
    if not is_plain_convolution(node):
        return None
    if not query.is_static(shape) or math.prod(weight.shape[1:]) < _LEAST_DEPTH:
        return None
    batch, filters, *sides = shape
    if not 0 < (pixels := batch * math.prod(sides)) <= _MOST_PIXELS:
        return None
    pads, strides = node.attrs.get("pads", [0] * 4), node.attrs.get("strides", [1, 1])
    padded = edit.op(
        "Pad", edit.transpose(image, CHANNELS_LAST), [0, *pads[:2], 0, 0, *pads[2:], 0]
    )
    reach = (np.array(sides) - 1) * strides + 1
    taps = [
        edit.op("Slice", padded, tap, reach + tap, [1, 2], strides)
        for tap in itertools.product(*map(range, weight.shape[2:]))
    ]
    rows = edit.reshape(edit.op("Concat", *taps, axis=0), len(taps), pixels, -1)
    matrices = weight.transpose(2, 3, 1, 0).reshape(len(taps), -1, filters)
    result = edit.cast(sum_of_parts(edit.op("MatMul", rows, matrices), edit), np.float16)
    if (bias := query.operand(node, 2)) is not None:
        result = edit.op("Add", result, bias)
    return as_image(edit.reshape(result, batch, *sides, filters), edit)
