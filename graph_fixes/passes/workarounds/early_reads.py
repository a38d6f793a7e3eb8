"""Keeps a float32 convolution from taking in the result of the product just before it.

    y = F.relu(self.branch(x) + self.shortcut(x))

    before: Conv, Conv, Add
    after:  each result goes through a Where that changes nothing, which no Conv is fused with

TensorRT-RTX starts a convolution while the kernel before it still writes. It waits for that kernel
before it reads its image, but not before it reads what is added to its result.
"""

from __future__ import annotations

from collections.abc import Container

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.model import Model
from graph_fixes.products import BILINEAR
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Changes, Pass, Replacement, Rewriter, rule
from graph_fixes.target import Target

# These may take no kernel of their own.
_VIEWS = frozenset("Concat Expand Flatten Reshape Slice Split Squeeze Transpose Unsqueeze".split())
_APART = "apart"


def _run(model: Model, target: Target) -> Changes:
    racing = _racing_operands(model)

    @rule()
    def set_apart(node: gs.Node, edit: Rewriter) -> Replacement:
        return with_apart(node, names, edit) if (names := racing.get(node.name)) else None

    return set_apart.run(model, target) if racing else []


early_reads = Pass("early_reads", _run, Fault.EARLY_READS)


def _racing_operands(model: Model) -> dict[str, set[str]]:
    """By node."""
    # For a tensor, the product whose kernel may be the one that writes it.
    writers: dict[str, gs.Node] = {}
    places: dict[str, int] = {}
    racing = {}
    for place, node in enumerate(model.nodes()):
        places |= {tensor.name: place for tensor in node.outputs}
        read = {t.name: writers[t.name] for t in node.inputs if t.name in writers}
        writer = max(read.values(), key=lambda own: places[own.outputs[0].name], default=None)
        if node.op in BILINEAR:
            writer = node
            if _is_float32_convolution(node) and (bias := query.operand(node, 2)) is not None:
                racing[node.name] = {bias.name} & read.keys()
        elif node.op not in query.ELEMENTWISE | _VIEWS or query.has_tag(node.outputs[0], _APART):
            writer = None
        elif writer and node.op not in _VIEWS and any(map(_is_float32_convolution, read.values())):
            others = (name for name, own in read.items() if own is not writer)
            if not all(_is_settled(name, writer, places) for name in others):
                floats = {t.name for t in node.inputs if t.dtype in query.FLOAT_TYPES}
                racing[node.name], writer = floats & read.keys(), None
        if writer:
            writers |= {tensor.name: writer for tensor in node.outputs}
    return racing


def _is_float32_convolution(node: gs.Node) -> bool:
    return node.op in ("Conv", "ConvTranspose") and node.outputs[0].dtype == np.float32


def _is_settled(name: str, product: gs.Node, places: dict[str, int]) -> bool:
    """Whether another product must run between the two, as in a residual block."""
    pending, seen = [(product.inputs[0], False)], set()
    while pending:
        tensor, is_behind = pending.pop()
        if tensor.name == name and is_behind:
            return True
        if places.get(tensor.name, -1) > places[name] and (tensor.name, is_behind) not in seen:
            seen.add((tensor.name, is_behind))
            if (maker := tensor.inputs[0]).op not in query.READS_NO_VALUES:
                pending += [(own, is_behind or maker.op in BILINEAR) for own in maker.inputs]
    return False


def with_apart(node: gs.Node, names: Container[str], edit: Rewriter) -> list[gs.Tensor]:
    """The named operands come through operators that no product's kernel takes in."""

    def apart(tensor: gs.Tensor) -> gs.Tensor:
        return edit.tagged(edit.op("Where", edit.op("IsNaN", tensor), np.nan, tensor), _APART)

    return edit.copy(node, [apart(t) if t.name in names else t for t in node.inputs])
