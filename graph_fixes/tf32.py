"""TF32, which keeps 10 bits of a float32 product's operands: to imitate it, and to get round it.

A value is the sum of a high part, which TF32 holds exactly, and a low one. Three products of such
parts give float32's accuracy, and are spelled as one that is three times as deep.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.build import Builder
from graph_fixes.model import Model
from graph_fixes.passes.speed.open_attention import as_products, has_heads
from graph_fixes.passes.speed.recurrent_loop import as_loop
from graph_fixes.products import BILINEAR
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.target import Target
from graph_fixes.tf32_parts import parts, rounded

_COMPOSITE = ("Attention", "GRU", "LSTM", "RNN")


def rounds(node: gs.Node) -> bool:
    """Whether TensorRT may compute it in TF32, as even a depthwise convolution at some sizes."""
    if node.op not in (*BILINEAR, *_COMPOSITE) or not query.is_standard(node):
        return False
    return len(node.inputs) > 1 and node.inputs[0].dtype == np.float32


def imitate(model: Model, exact: Collection[str] = ()) -> None:
    """Rounds the operands of each product that is not named in `exact`."""

    @rule()
    def with_rounding(node: gs.Node, edit: Rewriter) -> Replacement:
        if not rounds(node) or node.name in exact:
            return None
        count = 3 if node.op in _COMPOSITE else 2
        operands = [rounded(tensor, edit) for tensor in node.inputs[:count]]
        return edit.copy(node, [*operands, *node.inputs[count:]])

    with_rounding.run(model, Target())
    model.remove_dead_nodes()


def split(model: Model, target: Target, names: Collection[str]) -> None:
    """Gives the named products float32's accuracy, as far as they can be spelled as such."""
    others = {node.name for node in model.nodes()} - set(names)

    @rule(*_COMPOSITE)
    def opened(node: gs.Node, edit: Rewriter) -> Replacement:
        if node.name in others:
            return None
        if node.op == "Attention":
            return as_products(node, edit) if has_heads(node) else None
        return as_loop(node, edit)

    @rule(*BILINEAR)
    def in_parts(node: gs.Node, edit: Rewriter) -> Replacement:
        is_pair = node.op != "Einsum" or len(node.inputs) == 2
        return _of_parts(node, edit) if node.name not in others and is_pair else None

    opened.run(model, target)
    in_parts.run(model, target)
    model.remove_dead_nodes()


def _of_parts(node: gs.Node, edit: Builder) -> gs.Tensor:
    first, second = (parts(tensor, edit) for tensor in node.inputs[:2])
    # The small terms first, which a large sum would round away one by one.
    lefts = first.low, first.finite_high, first.high
    rights = second.finite_high, second.low, second.high
    if (axes := _summed_axes(node)) is None:
        small = (edit.copy(node, pair)[0] for pair in zip(lefts[:2], rights[:2], strict=True))
        main = edit.copy(node, [first.high, second.high, *node.inputs[2:]])[0]
        return edit.op("Add", main, edit.op("Add", *small))
    groups = node.attrs.get("group", 1)
    left = _joined(lefts, axes[0], groups, edit)
    right = _joined(rights, axes[1], 1 if node.op == "Conv" else groups, edit)
    return edit.copy(node, [left, right, *node.inputs[2:]])[0]


def _summed_axes(node: gs.Node) -> tuple[int, int] | None:
    """Of each operand. None where three products do better than one."""
    if node.op == "Gemm":
        return 1 - node.attrs.get("transA", 0), node.attrs.get("transB", 0)
    if node.op == "MatMul" and (rank := query.rank(node.inputs[1])):
        return -1, max(rank - 2, 0)
    if node.op in ("Conv", "ConvTranspose") and query.rank(node.inputs[0]):
        is_known = query.is_static(node.inputs[0].shape[1:2]) and query.is_static(
            node.inputs[1].shape
        )
        is_depthwise = is_known and 1 < node.attrs.get("group", 1) == node.inputs[0].shape[1]
        return (1, int(node.op == "Conv")) if is_known and not is_depthwise else None
    return None


def _joined(tensors: Sequence[gs.Tensor], axis: int, groups: int, edit: Builder) -> gs.Tensor:
    """Each group's entries stay together."""
    order = None
    if groups > 1:
        places = np.arange(len(tensors) * tensors[0].shape[axis])
        order = places.reshape(len(tensors), groups, -1).swapaxes(0, 1).ravel()
    if all(isinstance(tensor, gs.Constant) for tensor in tensors):
        values = np.concatenate([tensor.values for tensor in tensors], axis)
        return edit.const(values if order is None else values.take(order, axis))
    whole = edit.op("Concat", *tensors, axis=axis)
    return whole if order is None else edit.op("Gather", whole, order, axis=axis)
