"""Moves the stride of an image's first convolution into its channels.

    nn.Conv2d(3, 64, 7, stride=2, padding=3);  nn.Conv2d(3, 768, 16, stride=16)

    before: Conv over 3 channels, with a stride
    after:  space to depth, then a 4 x 4 Conv over 16 channels; or a 1 x 1 Conv over 768

Tensor cores want channels in multiples of 8. With 3, TensorRT falls back on a kernel that takes a
fifth of ResNet-50's whole time, and a tenth of ViT's.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.products import is_plain_convolution
from graph_fixes.rewrite import Replacement, Rewriter, rule

_MOST_CHANNELS = 4
_ALIGNMENT = 8


@rule("Conv")
def thin_convolution(node: gs.Node, edit: Rewriter) -> Replacement:
    image, weight, result = node.inputs[0], query.constant(node.inputs[1]), node.outputs[0]
    if weight is None or weight.ndim != 4 or not _is_plain(node):
        return None
    if image.shape is None or result.shape is None:
        return None
    if not query.is_static([*image.shape[1:], *result.shape[2:]]):
        return None
    channels, height, width = image.shape[1:]
    stride = node.attrs["strides"][0]
    if channels > _MOST_CHANNELS or height % stride or width % stride:
        return None
    rows, columns = height // stride, width // stride
    before = node.attrs.get("pads", [0] * 4)[:2]
    kernel = _blocked(weight, stride, before)
    starts = [math.ceil(pad / stride) for pad in before]
    axes = zip(result.shape[2:], (rows, columns), starts, kernel.shape[2:], strict=True)
    ends = [wanted - size - start + taps - 1 for wanted, size, start, taps in axes]
    if min(ends) < 0:
        return None
    blocks = edit.op("Reshape", image, [0, channels, rows, stride, columns, stride])
    blocks = edit.transpose(blocks, [0, 1, 3, 5, 2, 4])
    blocks = edit.op("Reshape", blocks, [0, kernel.shape[1], rows, columns])
    if spare := -kernel.shape[1] % _ALIGNMENT:
        blocks = edit.op("Pad", blocks, [0, 0, 0, 0, 0, spare, 0, 0])
        kernel = np.pad(kernel, [(0, 0), (0, spare), (0, 0), (0, 0)])
    return edit.op("Conv", blocks, kernel, *node.inputs[2:], pads=[*starts, *ends])


def _is_plain(node: gs.Node) -> bool:
    strides = node.attrs.get("strides", [1, 1])
    return strides[0] == strides[1] > 1 and is_plain_convolution(node)


def _blocked(weight: np.ndarray, stride: int, before: list[int]) -> np.ndarray:
    """The kernel, padded with zeros to whole blocks, with each block's taps as channels."""
    fronts = [-pad % stride for pad in before]
    sizes = zip(fronts, weight.shape[2:], strict=True)
    weight = np.pad(weight, [(0, 0), (0, 0), *((f, -(f + taps) % stride) for f, taps in sizes)])
    filters, channels, height, width = weight.shape
    rows, columns = height // stride, width // stride
    blocks = weight.reshape(filters, channels, rows, stride, columns, stride)
    return blocks.transpose(0, 1, 3, 5, 2, 4).reshape(filters, -1, rows, columns)
