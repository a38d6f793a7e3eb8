"""Splits queries, keys and values into heads together.

    q, k, v = (layer(x).view(batch, seq, heads, 64).transpose(1, 2) for layer in layers)

    before: three projections of x (or three parts of one), each with a copy into heads
    after:  one projection, one Reshape to [batch, seq, 3 * heads, 64], one Transpose, one Split

TensorRT then copies the heads in one kernel and not in three, which counts at small sizes.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.products import has_own_matrix, joined_weight
from graph_fixes.rewrite import Replacement, Rewriter, rule

_TO_HEADS = [0, 2, 1, 3]


@rule("Attention")
def packed_heads(node: gs.Node, edit: Rewriter) -> Replacement:
    heads = node.inputs[:3]
    shape = heads[0].shape
    if not all(query.same_shape(tensor.shape, shape) for tensor in heads) or len(shape) != 4:
        return None
    if not query.is_static(shape[1::2]):
        return None
    joined = _unbound_from(heads)
    if joined is None:
        flat = [source for source in map(_before_heads, heads) if source is not None]
        wanted = [shape[0], shape[2], shape[1] * shape[3]]
        if len(flat) != 3 or not all(query.same_shape(tensor.shape, wanted) for tensor in flat):
            return None
        joined = _sliced_from(flat) or _projected_together(flat, edit)
    if joined is None:
        return None
    # Not a new axis of 3, which TensorRT would take apart into three products again.
    together = edit.op("Reshape", joined, [0, 0, 3 * shape[1], shape[3]])
    parts = edit.ops("Split", 3, edit.transpose(together, _TO_HEADS), [shape[1]] * 3, axis=1)
    return edit.copy(node, [*parts, *node.inputs[3:]])


def _unbound_from(heads: list[gs.Tensor]) -> gs.Tensor | None:
    """The [batch, seq, 3 * width] tensor of `qkv.reshape(...).permute(2, 0, 3, 1, 4).unbind(0)`."""
    stacks = [_entry_of(tensor, index) for index, tensor in enumerate(heads)]
    transpose = query.producer(stacks[0], "Transpose")
    if transpose is None or any(stack is not stacks[0] for stack in stacks):
        return None
    reshape = query.producer(transpose.inputs[0], "Reshape")
    if reshape is None or transpose.attrs.get("perm") != [2, 0, 3, 1, 4]:
        return None
    batch, count, seq, width = heads[0].shape
    whole = reshape.inputs[0]
    return whole if query.same_shape(whole.shape, [batch, seq, 3 * count * width]) else None


def _entry_of(tensor: gs.Tensor, index: int) -> gs.Tensor | None:
    """The stack, if `tensor` is `stack[index]`."""
    if gather := query.producer(tensor, "Gather"):
        is_entry = gather.attrs.get("axis", 0) == 0 and query.scalar(gather.inputs[1]) == index
        return gather.inputs[0] if is_entry else None
    squeeze = query.producer(tensor, "Squeeze")
    cut = squeeze and query.producer(squeeze.inputs[0], "Slice")
    if not (squeeze and cut) or query.integers(query.operand(squeeze, 1)) != [0]:
        return None
    bounds = [query.integers(query.operand(cut, position)) for position in (1, 2, 3)]
    return cut.inputs[0] if bounds == [[index], [index + 1], [0]] else None


def _before_heads(tensor: gs.Tensor) -> gs.Tensor | None:
    """The [batch, seq, width] tensor, if nothing else reads it on its way here."""
    transpose = query.producer(tensor, "Transpose")
    if transpose is None or transpose.attrs.get("perm") != _TO_HEADS:
        return None
    reshape = query.producer(transpose.inputs[0], "Reshape")
    steps = [tensor, transpose.inputs[0], *(reshape.inputs[:1] if reshape else ())]
    return steps[2] if reshape and all(len(step.outputs) == 1 for step in steps) else None


def _sliced_from(flat: list[gs.Tensor]) -> gs.Tensor | None:
    cuts = [cut for cut in (query.producer(tensor, "Slice") for tensor in flat) if cut]
    if len(cuts) != 3:
        return None
    whole, width = cuts[0].inputs[0], flat[0].shape[2]
    for index, cut in enumerate(cuts):
        start, axes = query.integers(cut.inputs[1]), query.integers(query.operand(cut, 3))
        is_dense = query.operand(cut, 4) is None or query.integers(cut.inputs[4]) == [1]
        if (
            cut.inputs[0] is not whole
            or start != [index * width]
            or axes not in ([2], [-1])
            or not is_dense
        ):
            return None
    return whole if whole.shape is not None and whole.shape[2] == 3 * width else None


def _projected_together(flat: list[gs.Tensor], edit: Rewriter) -> gs.Tensor | None:
    products, biases = [], []
    for tensor in flat:
        add = query.producer(tensor, "Add")
        product = query.producer(add.inputs[0] if add else tensor, "MatMul")
        if product is None or len(product.outputs[0].outputs) != 1:
            return None
        width = tensor.shape[2]
        bias = query.constant(add.inputs[1]) if add else np.zeros(width, tensor.dtype)
        if not has_own_matrix(product) or bias is None or bias.shape != (width,):
            return None
        products.append(product)
        biases.append(bias)
    source = products[0].inputs[0]
    if any(product.inputs[0] is not source for product in products):
        return None
    joined = edit.op("MatMul", source, joined_weight(products))
    return edit.op("Add", joined, np.concatenate(biases)) if any(map(np.any, biases)) else joined
