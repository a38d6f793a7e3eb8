"""Removes nodes that change nothing.

    y = x.clone().float().contiguous()

    before: Identity, Cast to the same type, Reshape, Expand or Tile to the same shape, CastLike,
            Mul or Div by 1
    after:  x itself; CastLike becomes Cast

Exporters leave many of these, and they hide the patterns that the other passes look for. TensorRT
leaves the result of a scalar's Tile unwritten.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.passes.lower.narrow_types import WIDER
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule(*"Identity Dropout Cast CastLike Reshape Expand Tile Transpose Concat Conv Div Mul".split())
def no_ops(node: gs.Node, edit: Rewriter) -> Replacement:
    source, result = node.inputs[0], node.outputs[0]
    if node.op == "Identity":
        return None if edit.is_output(result) else source
    if node.op == "CastLike":
        dtype = node.inputs[1].dtype
        return (
            None
            if dtype is None
            else edit.op("Cast", source, to=query.onnx_type(dtype), **node.attrs)
        )
    if node.op == "Cast":
        return _cast(node, edit)
    if node.op == "Dropout":
        is_off = query.operand(node, 2) is None or query.scalar(node.inputs[2]) == 0
        return source if is_off and not any(map(edit.is_used, node.outputs[1:])) else None
    if node.op == "Transpose":
        return _transpose(node, edit)
    if node.op == "Conv":
        # How torch spells "no bias". A wide one is too large to fold into a constant.
        bias = query.operand(node, 2)
        values = query.constant(
            wide.inputs[0] if (wide := query.producer(bias, "Expand")) else bias
        )
        is_zero = values is not None and not values.any()
        return edit.copy(node, node.inputs[:2]) if is_zero else None
    if node.op in ("Div", "Mul") and not _is_one(node.inputs[1]):
        return None
    if node.op == "Concat":
        return source if len(node.inputs) == 1 else None
    return source if query.same_shape(source.shape, result.shape) else None


def _is_one(tensor: gs.Tensor) -> bool:
    return tensor.dtype in query.FLOAT_TYPES and query.scalar(tensor) == 1


def _cast(node: gs.Node, edit: Rewriter) -> Replacement:
    source = node.inputs[0]
    if source.dtype is None:
        return None
    if query.onnx_type(source.dtype) == node.attrs["to"]:
        return source
    earlier = query.producer(source, "Cast")
    if earlier is None or not _is_exact(earlier.inputs[0].dtype, source.dtype):
        return None
    # `narrow_types` reaches a narrow type by way of its wide one, and that step must stay.
    if node.outputs[0].dtype in WIDER:
        return None
    return edit.op("Cast", earlier.inputs[0], **node.attrs)


def _is_exact(narrow: np.dtype | None, wide: np.dtype) -> bool:
    if narrow is not None and narrow in query.HALF_TYPES:
        return wide in (np.float32, np.float64)
    if narrow is None or narrow.kind not in "biuf" or wide.kind != narrow.kind:
        return False
    return narrow.itemsize < wide.itemsize


def _transpose(node: gs.Node, edit: Rewriter) -> Replacement:
    order = node.attrs.get("perm")
    if not isinstance(order, list):
        return None
    if order == sorted(order):
        return node.inputs[0]
    earlier = query.producer(node.inputs[0], "Transpose")
    if earlier and "perm" in earlier.attrs:
        return edit.transpose(earlier.inputs[0], [earlier.attrs["perm"][axis] for axis in order])
    return None
