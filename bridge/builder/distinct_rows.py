"""Keeps matrix products that are alike from ever having as many rows, on the parser's copy.

    y = self.down(self.up(x))       # x: [batch, seq, 768]

TensorRT-RTX 1.5 remembers the products that it has prepared, and at some row counts takes one for
another that has or had as many rows. So each kind gets a few spare rows, which are cut off again:
of three kinds, the first always has 3n rows, the second 3n + 1, and the third 3n + 2. On a pinned
profile there are none, and the builder drops the rewrite. docs/passes.md says more of the fault.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from bridge.builder.spelling import Spelling

NAME = "distinct_rows"

# The inputs' shapes on one pinned profile.
Pin = Mapping[str, Sequence[int]]

# The depth and width of a product.
_Sides = tuple[int, int]
_Kind = frozenset[_Sides]

# Two products are confused at about one row count in (depths' difference x widths' difference).
_FAR_APART = 2**18


def distinct_rows(model: ir.Model, pins: Sequence[Pin] = ()) -> None:
    # TensorRT joins the products of one operand, so they keep one number of rows.
    siblings: dict[ir.Value | None, list[ir.Node]] = collections.defaultdict(list)
    for node in filter(_has_dynamic_rows, model.graph):
        siblings[node.inputs[0]].append(node)
    remainders = _remainders(list(dict.fromkeys(map(_kind, siblings.values()))))
    if not remainders or not _dynamic_inputs(model.graph):
        return
    unpinned, period = _unpinned(model.graph, pins), max(remainders.values()) + 1
    for nodes in siblings.values():
        if (kind := _kind(nodes)) in remainders:
            _lengthen(nodes, remainders[kind], period, unpinned)


def _kind(siblings: Sequence[ir.Node]) -> _Kind:
    """The sides that these products may run with, alone or joined."""
    sides = list(map(_depth_and_width, siblings))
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


def _dynamic_inputs(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if value.shape and not value.shape.is_static()]


def _unpinned(graph: ir.Graph, pins: Sequence[Pin]) -> ir.Value:
    """[0] where the inputs have the shapes of a pin, and [1] elsewhere."""
    new = Spelling(graph[0], "unpinned")
    inputs, result = _dynamic_inputs(graph), new.constant([1])
    for pin in pins:
        actual = new.op("Concat", *(new.op("Shape", value) for value in inputs), axis=0)
        wanted = new.constant([size for value in inputs for size in pin[value.name or ""]])
        distance = new.op("ReduceSum", new.op("Abs", new.op("Sub", actual, wanted)))
        result = new.op("Min", result, distance)
    new.insert()
    return result


def _lengthen(nodes: Sequence[ir.Node], remainder: int, period: int, unpinned: ir.Value) -> None:
    operand, (depth, _) = nodes[0].inputs[0], _depth_and_width(nodes[0])
    new = Spelling(nodes[0], "longer")
    flat = new.op("Reshape", operand, new.constant([-1, depth]))
    zero, one, last, step = (new.constant([n]) for n in (0, 1, -1, period))
    rows, leading = (
        new.op("Slice", new.op("Shape", value), zero, end)
        for value, end in ((flat, one), (operand, last))
    )
    steps = new.op("Div", new.op("Add", rows, new.constant([period - 1 - remainder])), step)
    enough = new.op("Add", new.op("Mul", steps, step), new.constant([remainder]))
    # Unless its bounds are plain to the builder, the engine allocates memory at every call.
    most = new.op("Mul", unpinned, new.constant([period - 1]))
    spare = new.op("Min", new.op("Max", new.op("Sub", enough, rows), zero), most)
    longer = new.op("Pad", flat, new.op("Mul", spare, new.constant([0, 0, 1, 0])))
    new.insert()
    for node in nodes:
        new, (_, weight, bias) = Spelling(node, "rows"), [*node.inputs, None][:3]
        product = new.op(node.op_type, longer, weight, **node.attributes)
        result = new.op("Slice", product, zero, rows, zero)
        if bias is not None:
            assert bias.dtype is not None
            beta = new.constant(node.attributes.get_float("beta", 1.0), bias.dtype.numpy())
            result = new.op("Add", result, new.op("Mul", bias, beta))
        shape = new.op("Concat", leading, new.constant(_depth_and_width(node)[1:]), axis=0)
        new.finish(new.reshape(result, shape))
