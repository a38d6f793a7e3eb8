"""The nodes that compute boxes and places in an image. At 1024, float16 steps by a whole pixel."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from bridge.precision.convert import data_nodes
from graph_fixes import Model, query

_LAYERS = frozenset(
    "Attention Conv ConvTranspose Einsum Gemm GRU GridSample LSTM MatMul RNN".split()
)


def geometry(model: Model) -> list[gs.Node]:
    """From the layers that predict them to suppression or interpolation, and what follows alone."""
    ends = [
        node for node in model.nodes() if query.is_suppression(node) or _is_between_pixels(node)
    ]
    if not ends:
        return []
    found = {node.name: node for node in ends}
    for loop in filter(query.has_subgraphs, ends):
        found |= {node.name: node for node in loop.attrs["body"].nodes}
    # A loop's body knows what it reads from outside by name alone.
    makers = {tensor.name: node for node in model.nodes() for tensor in node.outputs}
    places: set[str] = set()
    pending = [tensor for node in ends for tensor in (*node.inputs, *query.captured(node))]
    while pending:
        tensor = pending.pop()
        if tensor.dtype in query.FLOAT_TYPES and tensor.name not in places:
            places.add(tensor.name)
            if (node := makers.get(tensor.name)) and node.op not in _LAYERS:
                found[node.name] = node
                pending += node.inputs
    data = data_nodes(model)
    given = {tensor.name for graph in model.graphs() for tensor in graph.inputs}
    for node in model.nodes():
        read = {
            t.name
            for t in node.inputs
            if t.dtype in query.FLOAT_TYPES
            and (t.name in given or (t.name in makers and makers[t.name].name in data))
        }
        if node.name in found or (read and read <= places and node.op not in _LAYERS):
            found[node.name] = node
            places.update(tensor.name for tensor in node.outputs)
    return list(found.values())


def _is_between_pixels(node: gs.Node) -> bool:
    """`place - floor(place)`, which weighs the two neighbours."""
    whole = query.producer(node.inputs[1], "Floor") if node.op == "Sub" else None
    return whole is not None and whole.inputs[0] is node.inputs[0]
