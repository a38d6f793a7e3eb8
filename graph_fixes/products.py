"""Products with a weight, seen alike."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import pages, query
from graph_fixes.build import Builder

PRODUCTS = ("MatMul", "Gemm")
BILINEAR = (*PRODUCTS, "Conv", "ConvTranspose", "Einsum")
# The orders that move an image's channels there.
CHANNELS_LAST, CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
AS_PRODUCT = "as_product"


def has_dynamic_rows(node: gs.Node) -> bool:
    """Whether it multiplies a varying number of rows by a floating-point matrix of fixed size."""
    if node.op not in PRODUCTS or not query.is_standard(node) or node.attrs.get("transA"):
        return False
    rows, weight = node.inputs[:2]
    is_matrix = query.is_static(weight.shape) and len(weight.shape) == 2 and 0 not in weight.shape
    is_fixed = rows.shape is not None and query.is_static(rows.shape[:-1])
    return is_matrix and weight.dtype in query.FLOAT_TYPES and not is_fixed


def is_plain_convolution(node: gs.Node) -> bool:
    """With no groups or dilation, and its padding spelled out."""
    return (
        node.attrs.get("group", 1) == 1
        and node.attrs.get("dilations", [1, 1]) == [1, 1]
        and node.attrs.get("auto_pad", "NOTSET") == "NOTSET"
    )


def has_own_matrix(node: gs.Node) -> bool:
    """A weight that other layers share must stay one weight."""
    weight = query.constant(node.inputs[1])
    return weight is not None and weight.ndim == 2 and len(node.inputs[1].outputs) == 1


def joined_weight(products: Sequence[gs.Node]) -> np.ndarray:
    """Side by side. They are joined by rows, since they are mostly transposed views."""
    return pages.joined([product.inputs[1].values.T for product in products]).T


def depth_and_width(node: gs.Node) -> tuple[int, int]:
    depth, width = node.inputs[1].shape
    return (width, depth) if node.attrs.get("transB") else (depth, width)


def with_bias(result: gs.Tensor, node: gs.Node, edit: Builder) -> gs.Tensor:
    """`result`, plus what a Gemm adds to its product."""
    if (bias := query.operand(node, 2)) is None:
        return result
    return edit.op("Add", result, scaled(bias, node.attrs.get("beta", 1.0), edit))


def as_image(pixels: gs.Tensor, edit: Builder) -> gs.Tensor:
    """The result of a convolution that is spelled as a product, from its channels last."""
    return edit.tagged(edit.transpose(pixels, CHANNELS_FIRST), AS_PRODUCT)


def sum_of_parts(products: gs.Tensor, edit: Builder) -> gs.Tensor:
    """Over the first axis, in float32. Unlike a reduction, this fuses with what follows."""
    count = products.shape[0]
    parts = edit.ops("Split", count, products, [1] * count, axis=0)
    wide = (edit.cast(part, np.float32) for part in parts)
    return functools.reduce(functools.partial(edit.op, "Add"), wide)


def scaled(tensor: gs.Tensor, factor: float, edit: Builder) -> gs.Tensor:
    return tensor if factor == 1 else edit.op("Mul", tensor, factor)
