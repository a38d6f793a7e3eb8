"""Gives matrix products of different sizes different numbers of rows, on the parser's copy.

    y = self.down(self.up(x))       # x: [batch, seq, 768]

At each change of shape TensorRT-RTX 1.5 prepares its products anew, and at some row counts it takes
one for another that has as many rows. So products that are alike get different numbers of spare
rows, which are cut off again. On a pinned profile there are none, and the builder drops the
rewrite. docs/passes.md says what is known of the fault.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from bridge.build.spelling import Spelling

NAME = "distinct_rows"

# The inputs' shapes on one pinned profile.
Pin = Mapping[str, Sequence[int]]

# The depth and width of a product.
_Sides = tuple[int, int]

# Two products are confused at about one row count in (depths' difference x widths' difference).
_FAR_APART = 2**18
_ALLOWZERO_OPSET = 14


def distinct_rows(model: ir.Model, pins: Sequence[Pin] = ()) -> None:
    # TensorRT joins the products of one operand, so they keep one number of rows.
    siblings: dict[ir.Value | None, list[ir.Node]] = collections.defaultdict(list)
    for node in filter(_has_dynamic_rows, model.graph):
        siblings[node.inputs[0]].append(node)
    spares = _spare_rows(collections.Counter(map(_kind, siblings.values())))
    if not any(spares.values()):
        return
    unpinned = _unpinned(model.graph, pins)
    for nodes in siblings.values():
        if spare := spares[_kind(nodes)]:
            _lengthen(nodes, spare, unpinned, model.opset_imports[""])


def _kind(siblings: Sequence[ir.Node]) -> frozenset[_Sides]:
    """The sides that these products may run with, alone or joined."""
    sides = list(map(_depth_and_width, siblings))
    return frozenset([*sides, (sides[0][0], sum(width for _, width in sides))])


def _spare_rows(counts: Mapping[frozenset[_Sides], int]) -> dict[frozenset[_Sides], int]:
    """Spare rows cost a copy and undo fusions, so the commonest and largest kinds get none."""
    spares: dict[frozenset[_Sides], int] = {}
    for kind in sorted(counts, key=lambda k: (counts[k], max(map(math.prod, k))), reverse=True):
        taken = {spare for other, spare in spares.items() if _are_alike(kind, other)}
        spares[kind] = next(spare for spare in itertools.count() if spare not in taken)
    return spares


def _are_alike(first: frozenset[_Sides], second: frozenset[_Sides]) -> bool:
    return any(
        max(abs(a[0] - b[0]), 1) * max(abs(a[1] - b[1]), 1) < _FAR_APART
        for a, b in itertools.product(first, second)
    )


def _has_dynamic_rows(node: ir.Node) -> bool:
    if node.domain or node.op_type not in ("MatMul", "Gemm") or node.attributes.get_int("transA"):
        return False
    rows, weight = node.inputs[:2]
    assert rows is not None and weight is not None
    if weight.shape is None or weight.shape.rank() != 2 or not weight.shape.is_static():
        return False
    # Quantized operands must reach their product as they are.
    if any(before.op_type == "DequantizeLinear" for before in node.predecessors()):
        return False
    is_float = weight.dtype is not None and weight.dtype.is_floating_point()
    is_fixed = rows.shape is not None and all(isinstance(dim, int) for dim in rows.shape[:-1])
    return is_float and not is_fixed and 0 not in weight.shape.numpy()


def _depth_and_width(node: ir.Node) -> _Sides:
    weight = node.inputs[1]
    assert weight is not None and weight.shape is not None
    depth, width = weight.shape.numpy()
    return (width, depth) if node.attributes.get_int("transB") else (depth, width)


def _unpinned(graph: ir.Graph, pins: Sequence[Pin]) -> ir.Value:
    """[0] where the inputs have the shapes of a pin, and [1] elsewhere."""
    new = Spelling(graph[0], "unpinned")
    inputs = [value for value in graph.inputs if value.shape and not value.shape.is_static()]
    result = new.constant([1])
    for pin in pins:
        actual = new.op("Concat", *(new.op("Shape", value) for value in inputs), axis=0)
        wanted = new.constant([size for value in inputs for size in pin[value.name or ""]])
        distance = new.op("ReduceSum", new.op("Abs", new.op("Sub", actual, wanted)))
        result = new.op("Min", result, distance)
    new.insert()
    return result


def _lengthen(nodes: Sequence[ir.Node], spare: int, unpinned: ir.Value, opset: int) -> None:
    operand, (depth, _) = nodes[0].inputs[0], _depth_and_width(nodes[0])
    new = Spelling(nodes[0], "longer")
    flat = new.op("Reshape", operand, new.constant([-1, depth]))
    longer = new.op("Pad", flat, new.op("Mul", unpinned, new.constant([0, 0, spare, 0])))
    zero, one, last = (new.constant([n]) for n in (0, 1, -1))
    rows, leading = (
        new.op("Slice", new.op("Shape", value), zero, end)
        for value, end in ((flat, one), (operand, last))
    )
    new.insert()
    keeps_zero = {"allowzero": 1} if opset >= _ALLOWZERO_OPSET else {}
    for node in nodes:
        new, (_, weight, bias) = Spelling(node, "rows"), [*node.inputs, None][:3]
        product = new.op(node.op_type, longer, weight, **node.attributes)
        result = new.op("Slice", product, zero, rows, zero)
        if bias is not None:
            assert bias.dtype is not None
            beta = new.constant(node.attributes.get_float("beta", 1.0), bias.dtype.numpy())
            result = new.op("Add", result, new.op("Mul", bias, beta))
        shape = new.op("Concat", leading, new.constant(_depth_and_width(node)[1:]), axis=0)
        new.finish(new.op("Reshape", result, shape, **keeps_zero))
