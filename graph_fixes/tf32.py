"""TF32, which keeps 10 bits of a float32 product's operands: to imitate it, and to get round it.

A value is the sum of a high part, which TF32 holds exactly, and a low one. Three products of such
parts give float32's accuracy.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.build import Builder
from graph_fixes.model import Model
from graph_fixes.passes.speed.open_attention import as_products, has_heads
from graph_fixes.passes.speed.recurrent_loop import as_loop
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.target import Target
from graph_fixes.tf32_parts import parts, rounded

_BILINEAR = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_COMPOSITE = ("Attention", "GRU", "LSTM", "RNN")


def rounds(node: gs.Node) -> bool:
    """Whether TensorRT computes it in TF32. Depthwise convolutions use no tensor cores."""
    if node.op not in (*_BILINEAR, *_COMPOSITE) or not query.is_standard(node):
        return False
    if len(node.inputs) < 2 or node.inputs[0].dtype != np.float32:
        return False
    is_grouped = node.op == "Conv" and node.attrs.get("group", 1) > 1
    return not (is_grouped and query.rank(node.inputs[1]) and node.inputs[1].shape[1] == 1)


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

    @rule("Attention", "GRU", "LSTM")
    def opened(node: gs.Node, edit: Rewriter) -> Replacement:
        if node.name in others:
            return None
        if node.op == "Attention":
            return as_products(node, edit) if has_heads(node) else None
        return as_loop(node, edit)

    @rule(*_BILINEAR)
    def in_parts(node: gs.Node, edit: Rewriter) -> Replacement:
        is_pair = node.op != "Einsum" or len(node.inputs) == 2
        return _of_parts(node, edit) if node.name not in others and is_pair else None

    opened.run(model, target)
    in_parts.run(model, target)
    model.remove_dead_nodes()


def _of_parts(node: gs.Node, edit: Builder) -> gs.Tensor:
    first, second = (parts(tensor, edit) for tensor in node.inputs[:2])
    main = edit.copy(node, [first.high, second.high, *node.inputs[2:]])[0]
    pairs = [first.low, second.finite_high], [first.finite_high, second.low]
    return edit.op("Add", main, edit.op("Add", *(edit.copy(node, pair)[0] for pair in pairs)))
