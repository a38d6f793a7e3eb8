"""Finds the nodes whose result has a size that depends on the values of the inputs."""

from __future__ import annotations

from collections.abc import Container, Iterator

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.model import Model

ALWAYS = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
# The inputs whose values decide the shape of the result.
_SIZING = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}


def is_source(node: gs.Node, from_data: Container[str]) -> bool:
    """`from_data` holds the names of the tensors whose values no shape tells."""
    if not query.is_standard(node) or query.is_marker(node):
        return False
    sizing = (query.operand(node, index) for index in _SIZING.get(node.op, ()))
    return node.op in ALWAYS or any(t is not None and t.name in from_data for t in sizing)


def reads_data(node: gs.Node, from_data: Container[str]) -> bool:
    if node.op in query.READS_NO_VALUES:
        return False
    # TensorRT computes shapes with short vectors of a fixed length alone.
    if node.op in query.RANDOM or (
        node.op == "Range" and not query.is_static(node.outputs[0].shape)
    ):
        return True
    return any(t.name in from_data for t in (*query.operands(node), *query.captured(node)))


def sources(model: Model) -> list[gs.Node]:
    """In order, with those of a subgraph before its node."""
    return list(_sources(model.graph, {tensor.name for tensor in model.graph.inputs}))


def _sources(graph: gs.Graph, from_data: set[str]) -> Iterator[gs.Node]:
    for node in graph.nodes:
        for inner in (value for value in node.attrs.values() if isinstance(value, gs.Graph)):
            yield from _sources(inner, from_data)
        if is_source(node, from_data):
            yield node
        if reads_data(node, from_data):
            from_data.update(tensor.name for tensor in node.outputs if not tensor.is_empty())
