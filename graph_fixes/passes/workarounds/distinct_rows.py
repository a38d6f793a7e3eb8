"""Keeps matrix products that are alike from ever having as many rows.

    y = self.down(self.up(x))       # x: [batch, seq, 768]

    before: MatMul
    after:  Reshape to rows, Pad, MatMul, Slice, Reshape

TensorRT-RTX remembers the products that it has prepared, and at some row counts takes one for
another that has or had as many rows. So each kind gets a few spare rows, which are cut off again:
of three kinds, the first always has 3n rows, the second 3n + 1, and the third 3n + 2. On a pinned
profile there are none, and the builder drops the rewrite.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.passes.speed.wide_sums import WIDE_SUM
from graph_fixes.products import PRODUCTS, depth_and_width, has_dynamic_rows, with_bias
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule

# The depth and width of a product.
_Sides = tuple[int, int]
_Kind = frozenset[_Sides]

# Two products are confused at about one row count in (depths' difference x widths' difference).
_FAR_APART = 2**18
_LONGER = "spare_rows"


@rule(*PRODUCTS, fault=Fault.CONFUSED_PRODUCTS)
def distinct_rows(node: gs.Node, edit: Rewriter) -> Replacement:
    if not edit.is_in_main_graph:
        return None
    if "remainders" not in edit.memory:
        edit.memory["remainders"] = _remainders_by_node(edit.model.graph)
    remainders = edit.memory["remainders"]
    if node.name not in remainders:
        return None
    operand, (depth, width) = node.inputs[0], depth_and_width(node)
    if (key := ("longer", operand.name)) not in edit.memory:
        period = max(remainders.values()) + 1
        edit.memory[key] = _longer(operand, depth, remainders[node.name], period, edit)
    longer, rows = edit.memory[key]
    product = edit.op(node.op, longer, node.inputs[1], **node.attrs)
    result = with_bias(edit.slice(product, 0, 0, rows), node, edit)
    return edit.reshape(result, edit.shape(operand, 0, -1), width)


def _remainders_by_node(graph: gs.Graph) -> dict[str, int]:
    if not _dynamic_inputs(graph):
        return {}
    # TensorRT joins the products of one operand, so they keep one number of rows.
    siblings: dict[str, list[gs.Node]] = collections.defaultdict(list)
    for node in filter(has_dynamic_rows, graph.nodes):
        # Quantized operands must reach their product as they are.
        is_quantized = any(query.producer(tensor, "DequantizeLinear") for tensor in node.inputs)
        # A pad between the casts of a wide sum would make the builder store float32 weights.
        is_done = query.has_tag(node.inputs[0], _LONGER) or query.has_tag(node.outputs[0], WIDE_SUM)
        if not is_quantized and not is_done:
            siblings[node.inputs[0].name].append(node)
    remainders = _remainders(list(dict.fromkeys(map(_kind, siblings.values()))))
    return {
        node.name: remainders[kind]
        for nodes in siblings.values()
        if (kind := _kind(nodes)) in remainders
        for node in nodes
    }


def _kind(siblings: Sequence[gs.Node]) -> _Kind:
    """The sides that these products may run with, alone or joined."""
    sides = list(map(depth_and_width, siblings))
    return frozenset([*sides, (sides[0][0], sum(width for _, width in sides))])


def _remainders(kinds: Sequence[_Kind]) -> dict[_Kind, int]:
    """Different ones for kinds that are alike. A kind that is like no other needs none."""
    remainders: dict[_Kind, int] = {}
    for kind in kinds:
        if alike := [other for other in kinds if other != kind and _are_alike(kind, other)]:
            taken = set(map(remainders.get, alike))
            remainders[kind] = next(n for n in itertools.count() if n not in taken)
    return remainders


def _are_alike(first: _Kind, second: _Kind) -> bool:
    return any(
        max(abs(a[0] - b[0]), 1) * max(abs(a[1] - b[1]), 1) < _FAR_APART
        for a, b in itertools.product(first, second)
    )


def _dynamic_inputs(graph: gs.Graph) -> list[gs.Tensor]:
    return [tensor for tensor in graph.inputs if tensor.shape and not query.is_static(tensor.shape)]


def _unpinned(edit: Rewriter) -> gs.Tensor:
    """[0] where the inputs have the shapes of a pinned profile, and [1] elsewhere."""
    if "unpinned" not in edit.memory:
        inputs, result = _dynamic_inputs(edit.model.graph), edit.vector(1)
        for pin in edit.target.pinned_shapes:
            actual = edit.vector(*map(edit.shape, inputs))
            wanted = [size for tensor in inputs for size in pin[tensor.name]]
            distance = edit.op("ReduceSum", edit.op("Abs", edit.op("Sub", actual, wanted)))
            result = edit.op("Min", result, distance)
        edit.memory["unpinned"] = result
    return edit.memory["unpinned"]


def _longer(
    operand: gs.Tensor, depth: int, remainder: int, period: int, edit: Rewriter
) -> tuple[gs.Tensor, gs.Tensor]:
    """The operand as a matrix with spare rows, and how many rows are real."""
    flat = edit.reshape(operand, -1, depth)
    rows = edit.size(flat, 0)
    steps = edit.op("Div", edit.op("Add", rows, period - 1 - remainder), period)
    enough = edit.op("Add", edit.op("Mul", steps, period), remainder)
    # Unless its bounds are plain to the builder, the engine allocates memory at every call.
    most = edit.op("Mul", _unpinned(edit), period - 1)
    spare = edit.op("Min", edit.op("Max", edit.op("Sub", enough, rows), 0), most)
    return edit.tagged(edit.op("Pad", flat, edit.op("Mul", spare, [0, 0, 1, 0])), _LONGER), rows
